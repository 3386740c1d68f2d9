"""The posterior of the calibration's parameters, the staff graders' biases and the outliers.

Given `Parameters` and the outliers, the marks are normal. The parameters are integrated out by
importance sampling, and the most ambiguous outliers by enumeration. Each round also updates the
biases and the other outliers, from the prediction of each mark by all the others.
"""

from itertools import combinations
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm

from jaxrank.core.calibration.inputs import PeerEstimates, StaffMarks
from jaxrank.core.calibration.prior import TYPICAL_BIAS_SD, Parameters, Prior, convert_point
from jaxrank.core.calibration.tree import Level, Message, compute_cavities, pass_upward
from jaxrank.numerics.importance import Proposal, adapt_proposal
from jaxrank.numerics.loops import while_loop
from jaxrank.numerics.reductions import sum_by_index, sum_rows
from jaxrank.types import Array

_MAX_ENUMERATED_ROW_COUNT = 32
_SUSPECT_COUNT, _MAX_FLIP_COUNT = 5, 2
_POINT_COUNT, _LARGE_POINT_COUNT = 512, 256
_MAX_BATCH_ENTRY_COUNT = 2**20
_ROUND_COUNT, _BIAS_ROUND_COUNT, _MAX_ROUND_COUNT = 2, 8, 40
_BIAS_DAMPING = 0.5  # undamped, two graders of the same items oscillate
_LOG_BIAS_SD_GRID = np.linspace(-5, 3, 41)
_MIN_RELATIVE_NOISE_SD = 1e-6


class StaffPosterior(NamedTuple):
    """Posterior means, in the staff's marks.

    Attributes:
        parameters: see `Parameters`.
        slope_sd: the uncertainty of the slope.
        level: the mean of a normal prior on the class's level that stands for the mixture.
        level_precision: that prior's precision.
        shared_scale_probability: that the staff's scale is the peers'.
        outlier_probability: (rows,).
        expected_mark: (rows,), what the peers and the other staff marks predict.
        bias: (rows,), of each grader, relative to the mean over all marks.
    """

    parameters: Parameters
    slope_sd: Array
    level: Array
    level_precision: Array
    shared_scale_probability: Array
    outlier_probability: Array
    expected_mark: Array
    bias: Array


class _Biases(NamedTuple):
    """Each row's evidence on its grader's bias, and what the grader's other rows say of it."""

    evidence: Message
    cavity_mean: Array
    cavity_variance: Array
    by_grader: Array


class _State(NamedTuple):
    proposal: Proposal
    outlier_log_odds: Array
    biases: _Biases
    posterior: StaffPosterior
    usable_round_count: Array
    round_count: Array


class _MarkModel:
    """The likelihood of the staff's marks, which are measured from the typical mark."""

    def __init__(self, peers: PeerEstimates, staff: StaffMarks, prior: Prior) -> None:
        item, self.staff, self.prior = staff.marked_item, staff, prior
        self.value = peers.value[item][staff.marked_index]
        self.mark = staff.value - prior.typical_mark
        self.log_outlier_density = prior.compute_log_outlier_density(staff.value, staff.resolution)
        self.level_prior = Message.create(prior.level - prior.typical_mark, prior.level_sd**2)
        shared_variance = peers.compute_shared_variance()[item]
        self.item_variance = peers.variance[item] - shared_variance
        sections, first, self.section = jnp.unique(
            peers.section[item], return_index=True, return_inverse=True, size=len(item)
        )
        self.is_section, self.section_variance = sections >= 0, shared_variance[first]

    def compute_noise_variance(self, parameters: Parameters) -> Array:
        floor = _MIN_RELATIVE_NOISE_SD * parameters.slope
        return parameters.noise_sd**2 + self.staff.resolution**2 / 12 + floor**2

    def create_tree(
        self, parameters: Parameters, biases: _Biases, is_outlier: Array
    ) -> tuple[Message, Array, Level, Array]:
        slope, residual_sd, _, section_sd = parameters
        marks = Message.create(
            self.mark - biases.cavity_mean - slope * self.value,
            self.compute_noise_variance(parameters) + biases.cavity_variance,
            self.staff.is_given & ~is_outlier,
        )
        items = Level(self.section, slope**2 * self.item_variance + residual_sd**2)
        section_variance = slope**2 * self.section_variance + self.is_section * section_sd**2
        return marks, self.staff.marked_index, items, section_variance

    def compute_log_joint(self, point: Array, biases: _Biases, hypotheses: Array) -> Array:
        """Return the log density of the marks and `point`, (hypotheses, relations)."""
        parameters, is_reference = convert_point(point), self.prior.is_reference

        def compute_log_likelihood(is_outlier: Array) -> Array:
            total = pass_upward(*self.create_tree(parameters, biases, is_outlier))[-1]
            of_outliers = sum_rows(jnp.where(is_outlier, self.log_outlier_density, 0))
            # The majority of the marks from which the prior takes its units must be correct.
            outlier_count = jnp.sum(is_outlier & is_reference)
            excess_count = jnp.maximum(outlier_count - is_reference.sum() // 2, 0)
            of_others = total.multiply(self.level_prior).compute_log_integral()
            return of_others + of_outliers - 1e3 * excess_count

        return jax.vmap(compute_log_likelihood)(hypotheses) + self.prior.compute_log_density(point)


def infer_staff_model(peers: PeerEstimates, staff: StaffMarks, prior: Prior) -> StaffPosterior:
    """Return the posterior, given the estimates of `peers` with mean 0 and sd 1 over the class."""
    model, row_count = _MarkModel(peers, staff, prior), len(staff.value)
    is_enumerated = row_count <= _MAX_ENUMERATED_ROW_COUNT
    flips = _list_flips(min(_SUSPECT_COUNT, row_count) if is_enumerated else 0)
    point_count = _POINT_COUNT if is_enumerated else _LARGE_POINT_COUNT
    batch_size = min(max(_MAX_BATCH_ENTRY_COUNT // (row_count * len(flips)), 1), point_count)
    has_several_graders = jnp.any(staff.is_given & (staff.grader != staff.grader[0]))

    def run_round(state: _State) -> _State:
        ambiguity = jnp.where(staff.is_given, -jnp.abs(state.outlier_log_odds), -jnp.inf)
        suspects = jax.lax.top_k(ambiguity, flips.shape[1])[1]
        is_flipped = jnp.zeros((len(flips), row_count), bool).at[:, suspects].set(flips)
        hypotheses = (state.outlier_log_odds > 0) ^ is_flipped
        is_possible = ~jnp.any(is_flipped & ~staff.is_given, axis=1)
        hypotheses &= staff.is_given

        points, log_proposal = state.proposal.sample(point_count)
        log_weight = jax.lax.map(
            lambda point: model.compute_log_joint(point, state.biases, hypotheses),
            points,
            batch_size=1 << (batch_size.bit_length() - 1),
        )
        log_weight += jnp.where(is_possible, 0, -jnp.inf)[:, None] - log_proposal[:, None, None]
        weight = jax.nn.softmax(log_weight, axis=None)
        proposal, is_usable = adapt_proposal(points, jax.nn.logsumexp(log_weight, axis=(1, 2)))
        parameters, slope_sd = _summarize_points(points, weight.sum((1, 2)))
        by_hypothesis, by_relation = weight.sum((0, 2)), weight.sum((0, 1))
        level_prior = Message(*(by_relation @ term for term in model.level_prior))

        is_outlier = hypotheses[by_hypothesis.argmax()]
        tree = model.create_tree(parameters, state.biases, is_outlier)
        mean, variance = compute_cavities(*tree, level_prior)
        mean += parameters.slope * model.value
        variance += (slope_sd * model.value) ** 2 + model.compute_noise_variance(parameters)
        residual = model.mark - mean
        log_odds = model.log_outlier_density - norm.logpdf(
            residual, state.biases.cavity_mean, jnp.sqrt(variance + state.biases.cavity_variance)
        )
        enumerated = jax.scipy.special.logit(jnp.clip(by_hypothesis @ hypotheses, 1e-30, 1))
        log_odds = jnp.where(is_flipped.any(0), jnp.minimum(enumerated, 60), log_odds)

        evidence = Message.create(residual, variance, staff.is_given & ~is_outlier)
        class_sd = jnp.hypot(parameters.slope, parameters.residual_sd)
        biases = _update_biases(state.biases, evidence, staff, class_sd)
        biases = jax.tree.map(lambda values: jnp.where(has_several_graders, values, 0), biases)
        posterior = StaffPosterior(
            parameters._replace(noise_sd=jnp.sqrt(model.compute_noise_variance(parameters))),
            slope_sd,
            level=prior.typical_mark + level_prior.shift / level_prior.precision,
            level_precision=level_prior.precision,
            shared_scale_probability=by_relation[0],
            outlier_probability=staff.is_given * jax.nn.sigmoid(log_odds),
            expected_mark=prior.typical_mark + mean + state.biases.cavity_mean,
            bias=biases.by_grader,
        )
        counts = state.usable_round_count + is_usable, state.round_count + 1
        return _State(proposal, log_odds, biases, posterior, *counts)

    def is_unfinished(state: _State) -> Array:
        has_plug_ins = has_several_graders | (staff.is_given.sum() > flips.shape[1])
        required_count = jnp.where(
            has_several_graders, _BIAS_ROUND_COUNT, _ROUND_COUNT + has_plug_ins
        )
        return (state.usable_round_count < required_count) & (state.round_count < _MAX_ROUND_COUNT)

    zero, zeros = jnp.zeros_like(prior.magnitude), jnp.zeros_like(model.mark)
    start = _State(
        prior.create_proposal(),
        model.log_outlier_density - prior.compute_log_marginal_density(staff.value),
        _Biases(Message(zeros, zeros, zeros), zeros, zeros, zeros),
        StaffPosterior(Parameters(*[zero] * 4), zero, zero, zero, zero, zeros, zeros, zeros),
        jnp.array(0),
        jnp.array(0),
    )
    return while_loop(is_unfinished, run_round, start).posterior


def _list_flips(suspect_count: int) -> np.ndarray:
    """Return a mask of each small subset of the suspects, (subsets, suspects)."""
    subsets = [
        subset
        for size in range(_MAX_FLIP_COUNT + 1)
        for subset in combinations(range(suspect_count), size)
    ]
    return np.array([np.isin(np.arange(suspect_count), subset) for subset in subsets])


def _summarize_points(points: Array, weight: Array) -> tuple[Parameters, Array]:
    """Return the posterior means of the parameters, and the sd of the slope.

    A normal interval from the mean sd is close to the 90% interval of Student's distribution.
    """
    parameters = convert_point(points)
    mean = Parameters(*(weight @ values for values in parameters))
    slope_sd = np.sqrt(np.pi / 2) * weight @ jnp.abs(parameters.slope - mean.slope)
    return mean, slope_sd


def _update_biases(last: _Biases, evidence: Message, staff: StaffMarks, class_sd: Array) -> _Biases:
    """Run one step of belief propagation on the biases, with their sd integrated out on a grid."""
    last_mean = jnp.nan_to_num(last.evidence.shift / last.evidence.precision)
    shift = _BIAS_DAMPING * last_mean * evidence.precision + (1 - _BIAS_DAMPING) * evidence.shift
    evidence = Message(evidence.precision, shift, jnp.zeros_like(shift))
    by_grader = evidence.multiply_by_index(staff.grader, len(staff.grader))

    sds = TYPICAL_BIAS_SD * class_sd * jnp.exp(_LOG_BIAS_SD_GRID)
    log_scales = jnp.asarray(by_grader.add_variance(sds[:, None] ** 2).log_scale)
    probability = jax.nn.softmax(jax.vmap(sum_rows)(log_scales) - _LOG_BIAS_SD_GRID**2 / 2)
    variance = jnp.square(probability @ sds)

    mark_count = sum_by_index(staff.grader, staff.is_given.astype(shift.dtype), len(staff.grader))
    bias = by_grader.shift / (by_grader.precision + 1 / variance)
    center = sum_rows(mark_count * bias) / sum_rows(mark_count)
    cavity_precision = by_grader.precision[staff.grader] - evidence.precision + 1 / variance
    cavity_mean = (by_grader.shift[staff.grader] - evidence.shift) / cavity_precision
    return _Biases(evidence, cavity_mean - center, 1 / cavity_precision, bias - center)
