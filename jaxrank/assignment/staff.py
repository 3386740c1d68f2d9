"""Selection of the items that staff should grade."""

__lazy_modules__ = ["jaxrank.results.fit", "scipy.special"]

import numpy as np
from scipy.special import ndtr

from jaxrank.errors import DataError
from jaxrank.results.fit import Fit

_TAIL_FRACTION = 0.04
_STAFF_VARIANCE_RATIO = 0.25  # a staff judgement's variance over the median posterior variance


def pieces_to_mark(fit: Fit, count: int = 5) -> np.ndarray:
    """Select items whose staff marks would calibrate the marking scale.

    They are evenly spaced in rank, and exclude the 4% at each end, where noise dominates.

    Args:
        fit: a fit of the peer judgements.
        count: the number of items.

    Returns:
        The item labels, with shape (count,), best first.

    Raises:
        DataError: `count` is below 2, or above the number of judged items.
    """
    judged = fit.order[: np.count_nonzero(fit.judged)]
    if not 2 <= count <= len(judged):
        raise DataError(f"count must be from 2 to the {len(judged):,} judged items, not {count}")
    margin = min(int(_TAIL_FRACTION * len(judged)), (len(judged) - count) // 2)
    positions = np.linspace(margin, len(judged) - 1 - margin, count).round().astype(int)
    return fit.items[judged[positions]]


def pieces_for_staff(fit: Fit, count: int = 5) -> np.ndarray:
    """Select the items whose grading by staff most reduces the total variance of the ranks.

    If the fit has a covariance, each choice is conditioned on the earlier ones, so the choices
    cover weakly connected groups of items.

    Args:
        fit: a fit with uncertainty.
        count: the maximum number of items.

    Returns:
        The item labels, with shape (min(count, n_items),), most informative first.

    Raises:
        DataError: `count` is negative, or the fit has no finite sds.
    """
    if count < 0:
        raise DataError(f"count must be at least 0, not {count}")
    if not fit.has_uncertainty or not np.isfinite(fit.sd[fit.judged]).all():
        raise DataError(f"{type(fit.model).__name__} gives no finite sds: fit BayesRank or BTL")
    score = np.where(fit.judged, fit.score - fit.score[fit.judged].mean(), 0)
    class_sd = np.sqrt(np.mean((score**2 + fit.sd**2)[fit.judged]))
    sd = np.where(np.isfinite(fit.sd), np.maximum(fit.sd, 1e-6 * class_sd), class_sd)
    # A rank's derivative with respect to the score is proportional to the density of scores.
    weight = ((ndtr((score + sd) / class_sd) - ndtr((score - sd) / class_sd)) / sd) ** 2
    noise_variance = _STAFF_VARIANCE_RATIO * np.median(sd**2)
    if fit.spread is None or fit.spread.covariance is None:
        gain = weight * sd**4 / (sd**2 + noise_variance)
        return fit.items[np.argsort(-gain, kind="stable")[:count]]

    covariance = np.array(fit.spread.covariance, np.float64)
    np.fill_diagonal(covariance, sd**2)
    selected: list[int] = []
    for _ in range(min(count, len(sd))):
        variance = covariance.diagonal() + noise_variance
        gain = weight @ covariance**2 / variance
        gain[selected] = -np.inf
        selected.append(best := gain.argmax())
        covariance -= np.outer(covariance[best], covariance[best]) / variance[best]
    return fit.items[selected]
