"""Each item's mark on the staff's scale, given the posterior of the calibration's parameters."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp

from jaxrank.core.calibration.inputs import PeerEstimates, StaffMarks
from jaxrank.core.calibration.posterior import StaffPosterior
from jaxrank.core.calibration.prior import Parameters
from jaxrank.numerics.reductions import sum_by_index, sum_rows
from jaxrank.types import Array


class Prediction(NamedTuple):
    """Results in the staff's marks. A marked item has the mean of its marks.

    Attributes:
        mark: (items,).
        mark_sd: (items,).
        relative_sd: (items,), without the uncertainty of the scale, which changes no rank.
        relative_covariance: (items, items), the same, if the peers' estimates have a covariance.
        level: the mark of an item of average value to peers, in a typical section.
    """

    mark: Array
    mark_sd: Array
    relative_sd: Array
    relative_covariance: Array | None
    level: Array


class _Regression(NamedTuple):
    """The regression of the unmarked items' errors on the errors of the marked items.

    Attributes:
        whiten: multiplies by the precision matrix of the marked items.
        propagate: multiplies by the covariance of all items with the marked ones.
        variance: (items,), what remains.
        covariance: (items, items), what remains, or None.
    """

    whiten: Callable[[Array], Array]
    propagate: Callable[[Array], Array]
    variance: Array
    covariance: Array | None


def predict_marks(peers: PeerEstimates, staff: StaffMarks, posterior: StaffPosterior) -> Prediction:
    """Condition on the marks, with the level integrated out and the slope's uncertainty added."""
    parameters, item_count = posterior.parameters, len(peers.value)
    item, value = jnp.asarray(staff.marked_item), jnp.asarray(peers.value)
    slope, residual_sd, noise_sd, _ = parameters
    mark_count = staff.sum_by_item(jnp.ones_like(staff.value))
    inlier_probability = 1 - posterior.outlier_probability
    inlier_count = staff.sum_by_item(inlier_probability)
    divisor = jnp.maximum(inlier_count, 1e-30)
    unbiased = staff.value - posterior.bias[staff.grader] - posterior.level
    deviation = staff.sum_by_item(inlier_probability * unbiased) / divisor
    deviation -= slope * value[item]

    # A probable outlier counts in proportion to the probability that it is correct.
    error_variance = slope**2 * (peers.variance - peers.compute_shared_variance()) + residual_sd**2
    precision = inlier_count / (error_variance[item] + noise_sd**2)
    other_precision = jnp.maximum(sum_rows(precision) - precision, 0) + posterior.level_precision
    predictive_variance = error_variance[item] + 1 / other_precision
    outlier_fraction = jnp.maximum(1 - inlier_count, 0)
    noise_variance = (noise_sd**2 + outlier_fraction * predictive_variance) / divisor
    create_regression = _regress_on_sections if peers.covariance is None else _regress_on_covariance
    whiten, propagate, variance, covariance = create_regression(
        peers, item, parameters, noise_variance
    )

    level_weight = jnp.asarray(whiten(jnp.ones_like(deviation)))
    level_variance = 1 / (sum_rows(level_weight) + posterior.level_precision)
    level_gain = propagate(level_weight)

    def regress(values: Array) -> tuple[Array, Array]:
        """Return the level and each item's value that these values of the marked items imply."""
        level = level_variance * sum_rows(jnp.multiply(level_weight, values))
        return level, level + propagate(whiten(values - level))

    level, correction = regress(deviation)
    level_slope, value_correction = regress(value[item])
    mark = posterior.level + slope * value + correction

    def spread_to_items(values: Array) -> Array:
        return sum_by_index(item, values, item_count)

    count = spread_to_items(mark_count)
    is_marked, safe_count = count > 0, jnp.maximum(count, 1)
    mark = jnp.where(is_marked, spread_to_items(staff.sum_by_item(staff.value)) / safe_count, mark)
    # An unmarked item's interval is for as many staff marks as a marked item has on average.
    typical_count = sum_rows(mark_count) / jnp.count_nonzero(mark_count)
    own_variance = noise_sd**2 / jnp.where(is_marked, count, typical_count)
    variance = jnp.where(is_marked, 0, jnp.maximum(variance, 0)) + own_variance

    # The errors of the level and the slope: their effects on the marks, and on the whole line.
    sds = jnp.stack([jnp.sqrt(level_variance), posterior.slope_sd])
    on_marks = jnp.stack([1 - level_gain, value - value_correction], axis=1)
    on_marks = jnp.where(is_marked[:, None], 0, on_marks * sds)
    on_line = jnp.stack([jnp.ones_like(mark), value - level_slope], axis=1) * sds
    relative = on_marks - on_line
    relative -= jnp.mean(relative, axis=0, where=peers.is_judged[:, None])
    if covariance is not None:
        covariance = jnp.where(is_marked[:, None] | is_marked, 0, covariance)
        covariance = jnp.fill_diagonal(covariance, variance, inplace=False) + relative @ relative.T
    mark_sd, relative_sd = (jnp.sqrt(variance + jnp.square(x).sum(1)) for x in (on_marks, relative))
    return Prediction(mark, mark_sd, relative_sd, covariance, level + posterior.level)


def _regress_on_covariance(
    peers: PeerEstimates, item: Array, parameters: Parameters, noise_variance: Array
) -> _Regression:
    assert peers.covariance is not None
    slope, residual_sd, _, section_sd = parameters
    is_same_section = (peers.section[:, None] == peers.section) & (peers.section >= 0)
    covariance = slope**2 * peers.covariance + section_sd**2 * is_same_section
    cross = covariance[:, item]
    marked_covariance = cross[item] + jnp.diag(residual_sd**2 + noise_variance)
    # Padding and outliers have huge variances, so the matrix is inverted as a correlation matrix.
    inverse_sd = marked_covariance.diagonal() ** -0.5
    scaling = jnp.outer(inverse_sd, inverse_sd)
    precision = scaling * jnp.linalg.inv(scaling * marked_covariance)
    covariance -= cross @ precision @ cross.T
    variance = covariance.diagonal() + residual_sd**2
    return _Regression(precision.__matmul__, cross.__matmul__, variance, covariance)


def _regress_on_sections(
    peers: PeerEstimates, item: Array, parameters: Parameters, noise_variance: Array
) -> _Regression:
    slope, residual_sd, _, section_sd = parameters
    shared = slope**2 * peers.compute_shared_variance()
    own_variance = slope**2 * peers.variance - shared + residual_sd**2
    shared += (peers.section >= 0) * section_sd**2
    precision = 1 / (own_variance[item] + noise_variance)

    def sum_over_section(values: Array) -> Array:
        """Return for each item the sum over the marked items of its section."""
        index = peers.section + 1
        return sum_by_index(index[item], values, len(index) + 1)[index]

    remaining = shared / (1 + shared * sum_over_section(precision))

    def whiten(values: Array) -> Array:
        return precision * (values - (remaining * sum_over_section(precision * values))[item])

    def propagate(values: Array) -> Array:
        return shared * sum_over_section(values)

    return _Regression(whiten, propagate, own_variance + remaining, None)
