"""Measures of how close an estimate is to the truth. All work under `jit` and `vmap`.

A metric is NaN where the estimator or the truth does not define what it reads.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxrank.core.generators import Truth
from jaxrank.core.kendall import compute_kendall_tau
from jaxrank.core.misfits import ABSENT, MODEL
from jaxrank.core.ranks import compute_ranks
from jaxrank.errors import DataError
from jaxrank.types import Array, Estimate


class Metric(Protocol):
    """A function of one trial. A sweep reports its mean and Monte Carlo standard error."""

    def __call__(self, truth: Truth, estimate: Estimate, /) -> ArrayLike:
        """Return a number or a boolean of shape ()."""


def compute_tau(truth: Truth, estimate: Estimate) -> jax.Array:
    """Return Kendall's τ-b of the estimated and true scores, or 0 if either is constant."""
    is_constant = (jnp.ptp(truth.score) == 0) | (jnp.ptp(estimate.score) == 0)
    return jnp.where(is_constant, 0, compute_kendall_tau(truth.score, estimate.score))


def compute_rmse(truth: Truth, estimate: Estimate) -> jax.Array:
    """Return the root mean square error of the scores, after subtracting the mean error."""
    return jnp.std(estimate.score - truth.score)


def compute_coverage(truth: Truth, estimate: Estimate) -> jax.Array:
    """Return the fraction of the judged items whose interval holds their true rank among them."""
    is_judged = estimate.judgements > 0
    first, last = _find_rank_range(truth.score, is_judged)
    covered_count = (
        jnp.minimum(estimate.rank_high, last) - jnp.maximum(estimate.rank_low, first) + 1
    )
    # An item whose true score is tied has each of the tied ranks with equal probability.
    return jnp.mean(jnp.maximum(covered_count, 0) / (last - first + 1), where=is_judged)


def compute_width(truth: Truth, estimate: Estimate) -> jax.Array:
    """Return the mean number of ranks in a judged item's interval."""
    return jnp.mean(estimate.rank_high - estimate.rank_low + 1, where=estimate.judgements > 0)


def compute_detection(truth: Truth, estimate: Estimate) -> jax.Array:
    """Return the probability that a bad grader's reliability is below a good grader's: the AUC.

    A bad grader has any kind but "model" and "absent". Equal reliabilities count as half.
    """
    kind = jnp.asarray(truth.kind)
    is_good, is_active = kind == MODEL, kind != ABSENT
    is_bad = is_active & ~is_good
    first, last = _find_rank_range(estimate.reliability, is_active)
    bad_count, good_count = is_bad.sum(dtype=float), is_good.sum(dtype=float)
    area = (jnp.mean((first + last) / 2, where=is_bad) - (bad_count + 1) / 2) / good_count
    return jnp.where(jnp.any(jnp.isnan(estimate.reliability), where=is_active), jnp.nan, area)


@dataclass(frozen=True)
class TopPrecision:
    """The fraction of the estimated top items that are in the true top. Ties are split evenly.

    Args:
        top: a number of items, or a fraction of the class below 1.

    Raises:
        DataError: if `top` is neither.
    """

    top: float = 0.1

    def __post_init__(self) -> None:
        _validate_cutoffs([self.top])

    def __call__(self, truth: Truth, estimate: Estimate) -> jax.Array:
        """Return the precision, which equals the recall."""
        overlap = _compute_band_overlap(truth.score, estimate.score, [self.top])
        return overlap[0] / _count_top_items(self.top, len(truth.score))


@dataclass(frozen=True)
class Misclassification:
    """The fraction of items on the wrong side of a cutoff. Ties are split evenly.

    Args:
        top: the number of items above the cutoff, or their fraction of the class. A sequence of
            these gives grade boundaries, and an item then counts if its grade is wrong.

    Raises:
        DataError: if a cutoff is neither a whole number nor a fraction.
    """

    top: float | Sequence[float] = 0.1

    def __post_init__(self) -> None:
        object.__setattr__(self, "top", _validate_cutoffs(np.ravel(self.top).tolist()))

    def __call__(self, truth: Truth, estimate: Estimate) -> jax.Array:
        """Return the fraction of all items."""
        overlap = _compute_band_overlap(truth.score, estimate.score, np.ravel(self.top).tolist())
        return 1 - overlap.sum() / len(truth.score)


@dataclass(frozen=True)
class Bias:
    """A learned parameter minus its true value, so that the mean over trials is its bias.

    Args:
        name: a key of `estimate.params`, such as "prior_sd".
        true_value: by default `truth.params[name]`.
    """

    name: str = "prior_sd"
    true_value: float | None = None

    def __call__(self, truth: Truth, estimate: Estimate) -> jax.Array:
        """Return the error, or raise `DataError` if the true value is unknown."""
        true_params = truth.params or {}
        true_value = true_params.get(self.name) if self.true_value is None else self.true_value
        if true_value is None:
            raise DataError(
                f"the truth has no parameter {self.name!r}, only {list(true_params)}: "
                f"use Bias({self.name!r}, true_value=...)"
            )
        return jnp.asarray(estimate.params.get(self.name, jnp.nan) - true_value)


def _validate_cutoffs(cutoffs: Sequence[float]) -> tuple[float, ...]:
    is_numeric = len(cutoffs) and all(isinstance(x, int | float | np.number) for x in cutoffs)
    if not (is_numeric and all(0 < x < 1 or (x >= 1 and x % 1 == 0) for x in cutoffs)):
        raise DataError(f"top must be a number of items or a fraction below 1, not {cutoffs}")
    return tuple(cutoffs)


def _count_top_items(top: float, item_count: int) -> int:
    if top > item_count:
        raise DataError(f"top={top:g} exceeds the {item_count} items of the class")
    return int(top) if top >= 1 else max(int(top * item_count + 0.5), 1)


def _compute_band_overlap(first: Array, second: Array, cutoffs: Sequence[float]) -> jax.Array:
    """Return the expected number of items that both scores put in each band, from the top."""
    item_count = len(first)
    bounds = np.array([0, *sorted(_count_top_items(x, item_count) for x in cutoffs), item_count])

    def compute_membership(score: Array) -> jax.Array:
        best, worst = _find_rank_range(score, jnp.ones(item_count, bool))
        tied_count = worst - best + 1
        return jnp.diff(jnp.clip((bounds[:, None] - best + 1) / tied_count, 0, 1), axis=0)

    return jnp.sum(compute_membership(first) * compute_membership(second), axis=1)


def _find_rank_range(score: Array, is_counted: Array) -> tuple[jax.Array, jax.Array]:
    """Return the best and the worst rank that each counted item shares with its ties."""
    rank = compute_ranks(score, is_counted)[0]
    return rank, rank + jnp.bincount(rank, length=len(rank) + 1)[rank] - 1


METRICS: dict[str, Metric] = {
    "tau": compute_tau,
    "rmse": compute_rmse,
    "coverage": compute_coverage,
    "width": compute_width,
    "top_precision": TopPrecision(),
    "misclassification": Misclassification(),
    "prior_sd_bias": Bias(),
    "detection": compute_detection,
}
"""The metrics that a sweep accepts by name."""
