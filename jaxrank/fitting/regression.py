"""The covariates, the position effect and the anchors of one fit, validated and packed."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from jaxrank.data import Pool
from jaxrank.data.comparisons import LOSER_FIRST, WINNER_FIRST
from jaxrank.data.covariates import POSITION, Columns, select_covariates
from jaxrank.data.item_covariates import Anchors, encode_anchors, encode_item_covariates
from jaxrank.data.judgements import get_covariate_names
from jaxrank.data.labels import format_count, format_labels
from jaxrank.data.packing import pad_rows
from jaxrank.errors import DataError
from jaxrank.fitting.distributed import ProcessGroup
from jaxrank.inference.regression import can_fit_regression
from jaxrank.models import MODELS, Model
from jaxrank.types import Dataset

_SIDE_SIGN = np.zeros(3, np.float32)
_SIDE_SIGN[[WINNER_FIRST, LOSER_FIRST]] = 1, -1


@dataclass(frozen=True)
class Regression:
    """What a fit estimates or fixes besides the scores.

    Attributes:
        judgement_names: the judgements' covariates, of which the position is the last.
        names: the coefficients, in the order of `Summary.coefficients`.
        item_matrix: (n_items, D), or None.
        anchor: (n_items,), NaN for a free item; or None.
    """

    judgement_names: tuple[str, ...]
    names: tuple[str, ...]
    has_position: bool
    item_matrix: np.ndarray | None
    anchor: np.ndarray | None
    notes: tuple[str, ...]

    @classmethod
    def create(
        cls,
        model: Model,
        method: object,
        pool: Pool,
        processes: ProcessGroup,
        item_covariates: Columns | None,
        anchors: Anchors | None,
        position_effect: bool | None,
    ) -> Self:
        """Raise DataError if the fit cannot use what it was given."""
        judgement_names = get_covariate_names(pool.parts)
        reads_covariates = "covariates" in model.optional_columns
        requested = {
            "covariates": bool(judgement_names) and not reads_covariates,
            "item_covariates": item_covariates is not None,
            "anchors": anchors is not None,
            "position_effect": bool(position_effect),
        }
        is_supported = can_fit_regression(model, method)
        if not is_supported and any(requested.values()):
            arguments = " or ".join(name for name, is_given in requested.items() if is_given)
            raise DataError(_describe_unsupported(model, method, arguments))
        if position_effect and reads_covariates:
            raise DataError(
                f"{type(model).__name__} reads the covariates itself: omit position_effect"
            )

        first_wins, second_wins = np.sum(processes.all_gather(_count_wins_by_side(pool)), axis=0)
        # If one side always won, the columns record the result and not what was shown.
        is_estimable = bool(first_wins and second_wins)
        if position_effect and pool.parts and not is_estimable:
            raise DataError("position_effect needs winner_first, and a win by each side")
        if position_effect is None:
            # A maximum-likelihood fit is asked for to match one without a position effect.
            is_default = is_supported and not (model.has_flat_prior or reads_covariates)
            position_effect = is_default and is_estimable and POSITION not in judgement_names
        notes = []
        if is_estimable:
            notes.append(_describe_sides(first_wins, second_wins, position_effect))
        judgement_names += (POSITION,) * position_effect

        columns = {}
        if item_covariates is not None:
            columns = encode_item_covariates(item_covariates, pool.items)
        names = (*(() if reads_covariates else judgement_names), *columns)
        if len(set(names)) < len(names):
            raise DataError(f"the coefficients need distinct names, not {list(names)}")
        item_matrix = np.stack(list(columns.values()), axis=1) if columns else None
        anchor = None
        if anchors is not None:
            anchor = encode_anchors(anchors, pool.items)
            notes.append(_describe_anchors(anchor, len(anchors), pool))
        processes.require_same(coefficients=names, item_covariates=item_matrix, anchors=anchor)
        return cls(judgement_names, names, position_effect, item_matrix, anchor, tuple(notes))

    def align_covariates(self, pool: Pool) -> Pool:
        """Return `pool` with `judgement_names` as the covariates, and without the sides."""
        names, pairs, rankings = self.judgement_names, pool.comparisons, pool.rankings
        if pairs is not None and (names or pairs.side is not None):
            matrix = select_covariates(pairs.covariates, pairs.covariate_names, names, len(pairs))
            if self.has_position and matrix is not None and pairs.side is not None:
                matrix[:, -1] = _SIDE_SIGN[pairs.side]
            pairs = pairs._replace(covariates=matrix, covariate_names=names, side=None)
        if rankings is not None and rankings.covariates is not None:
            arguments = rankings.covariate_names, names, len(rankings.item)
            matrix = select_covariates(rankings.covariates, *arguments)
            rankings = rankings._replace(covariates=matrix, covariate_names=names)
        return replace(pool, comparisons=pairs, rankings=rankings)

    def add_item_terms(self, dataset: Dataset) -> Dataset:
        """Return `dataset` with the item covariates and the anchors."""
        matrix, anchor, size = self.item_matrix, self.anchor, dataset.n_items
        return replace(
            dataset,
            item_covariates=None if matrix is None else pad_rows(matrix, size),
            anchor=None if anchor is None else pad_rows(anchor, size, np.nan),
        )


def _count_wins_by_side(pool: Pool) -> list[float]:
    pairs = pool.comparisons
    if pairs is None or pairs.side is None:
        return [0, 0]
    side = pairs.side if pairs.tie is None else pairs.side * ~pairs.tie
    if pairs.weight is None:
        return [int(np.count_nonzero(side == x)) for x in (WINNER_FIRST, LOSER_FIRST)]
    return np.bincount(side, pairs.weight, 3)[[WINNER_FIRST, LOSER_FIRST]].tolist()


def _describe_sides(first_wins: float, second_wins: float, is_fitted: bool) -> str:
    total = first_wins + second_wins
    count = format_count(round(total), "decided comparison")
    treatment = "are corrected" if is_fitted else "are not corrected"
    return (
        f"The item shown first (on the left) won {first_wins / total:.0%} of {count}. "
        f"The scores {treatment} for this position effect."
    )


def _describe_anchors(anchor: np.ndarray, given_count: int, pool: Pool) -> str:
    used_count = int(np.count_nonzero(~np.isnan(anchor) & (pool.item_counts > 0)))
    if pool.parts and not used_count:
        raise DataError(
            f"no anchor is in a judgement, so none can fix the scale: the items are "
            f"{format_labels(pool.items)}"
        )
    note = f"The fixed scores of {format_count(used_count, 'anchor')} set the scale."
    unused = format_count(given_count - used_count, "anchor")
    return note if used_count == given_count else f"{note} No judgement has the other {unused}."


def _describe_unsupported(model: Model, method: object, arguments: str) -> str:
    name = type(model).__name__
    if model.fits_regression:
        subject = f'{name} by "{type(method).__name__.lower()}"'
        return f'{subject} takes no {arguments}: use method="{model.choose_method()}"'
    names = ", ".join(kind.__name__ for kind in MODELS.values() if kind().fits_regression)
    return f"{name} takes no {arguments}: use one of {names}"
