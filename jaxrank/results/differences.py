"""The variance of the difference between two scores, and its summary by item."""

__lazy_modules__ = ["scipy.optimize"]

import numpy as np
from scipy.optimize import Bounds, minimize

from jaxrank.numerics.covariance import MAX_DENSE_NODE_COUNT
from jaxrank.types import Array, ScoreUncertainty

_MIN_VARIANCE = 1e-30


def compute_difference_variance(
    uncertainty: ScoreUncertainty, first: np.ndarray, second: np.ndarray
) -> np.ndarray:
    """Return the variance for item indices of one shape, with any correlation that is known."""
    sd, draws, covariance, scale_sd, anchored_sd, _ = uncertainty
    variance: np.ndarray = np.asarray(sd[first] ** 2 + sd[second] ** 2)
    if draws is not None:
        standardized = _standardize(draws)
        correlation = sum(draw[first] * draw[second] for draw in standardized) / len(draws)
        variance -= 2 * sd[first] * sd[second] * correlation
    elif covariance is not None:
        marginal = covariance[first, first] + covariance[second, second]
        variance = np.where(np.isinf(variance), np.inf, marginal - 2 * covariance[first, second])
        variance += 0 if scale_sd is None else (scale_sd[first] - scale_sd[second]) ** 2
    elif scale_sd is not None:
        variance -= 2 * scale_sd[first] * scale_sd[second]
    if anchored_sd is not None:
        has_anchor = (anchored_sd[first] == 0) | (anchored_sd[second] == 0)
        variance = np.where(has_anchor, (anchored_sd[first] + anchored_sd[second]) ** 2, variance)
    return np.where(first == second, 0, np.maximum(variance, 0))


def compute_quasi_sd(uncertainty: ScoreUncertainty, is_judged: np.ndarray) -> np.ndarray:
    """Return Firth and de Menezes' quasi standard errors, or NaN for an unjudged item.

    The quasi-variances q minimize the squared error in log(q[i] + q[j]) as the log variance of
    the difference between i and j, over all pairs.
    """
    quasi_sd, index = np.where(is_judged, uncertainty.sd, np.nan), np.flatnonzero(is_judged)
    if not 1 < len(index) <= MAX_DENSE_NODE_COUNT or np.isnan(quasi_sd[index]).any():
        return quasi_sd
    if (draws := uncertainty.draws) is not None:  # one product is faster than a pass per draw
        scaled = uncertainty.sd * _standardize(draws)
        uncertainty = ScoreUncertainty(uncertainty.sd, None, scaled.T @ scaled / len(draws))
    variance = compute_difference_variance(uncertainty, *np.meshgrid(index, index))
    is_used, unit = variance > 0, np.maximum(variance.mean(1) / 2, _MIN_VARIANCE)

    def compute_loss(relative: np.ndarray) -> tuple[float, np.ndarray]:
        total = np.add.outer(unit * relative, unit * relative) + _MIN_VARIANCE
        error = np.log(total / np.where(is_used, variance, total))
        return np.square(error).sum() / len(index), 4 * unit * (error / total).mean(1)

    bounds, start = Bounds(0, np.inf), np.ones(len(index))
    solution = minimize(compute_loss, start, method="L-BFGS-B", jac=True, bounds=bounds, tol=1e-12)
    quasi_sd[index] = np.sqrt(unit * solution.x)
    return quasi_sd


def _standardize(draws: Array) -> Array:
    return (draws - draws.mean(0)) / np.maximum(draws.std(0), 1e-30)
