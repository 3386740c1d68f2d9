"""Judgements on several criteria, as one set of judgements per criterion."""

from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from jaxrank.data.judgements import Judgements
from jaxrank.data.labels import format_labels
from jaxrank.errors import DataError

type CriterionWeights = Mapping[Hashable, float]


def has_criteria(data: object) -> bool:
    """Return whether `data`, or any judgements in a list of them, has a criterion column."""
    parts = data if isinstance(data, Sequence) else [data]
    return any(isinstance(part, Judgements) and part.criterion is not None for part in parts)


def split_criteria(data: Judgements | Sequence[Judgements]) -> dict[Hashable, list[Judgements]]:
    """Return the parts of each criterion. Raises DataError if only some have a criterion."""
    result: dict[Hashable, list[Judgements]] = {}
    parts = data if isinstance(data, Sequence) else [data]
    rosters = [part for part in parts if isinstance(part, Judgements) and not len(part)]
    for part in (part for part in parts if part not in rosters):
        if getattr(part, "criterion", None) is None:
            raise DataError("only some of the judgements have a criterion: give it for all or none")
        for label, own in part.split_criteria().items():
            result.setdefault(label, []).append(own)
    return {label: own + rosters for label, own in result.items()}


def encode_weights(weights: CriterionWeights | None, labels: Sequence[Hashable]) -> np.ndarray:
    """Return the weight of each of `labels`, by default 1. Raises DataError if one is invalid."""
    if weights is None:
        return np.ones(len(labels))
    weights = dict(weights) if hasattr(weights, "keys") else {}
    if set(weights) != set(labels):
        names = format_labels(np.fromiter(labels, object), len(labels))
        raise DataError(f"criterion_weights must map each criterion to its weight: {names}")
    values = np.array([weights[label] for label in labels])
    if values.dtype.kind not in "iuf" or not (np.isfinite(values) & (values >= 0)).all():
        raise DataError(f"criterion_weights must be finite numbers of at least 0, not {weights}")
    if not values.any():
        raise DataError("criterion_weights are all 0: at least one criterion must count")
    return values.astype(float)
