"""The mathematics of staff calibration, against dense linear algebra."""

import jax
import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import multivariate_normal

from jaxrank.core.calibration import PeerEstimates, StaffMarks, condition_on_staff_marks
from jaxrank.core.calibration.tree import Level, Message, compute_cavities, pass_upward
from jaxrank.numerics.importance import Proposal, adapt_proposal

NO_RANGE = np.array([-np.inf, np.inf])


def calibrate(peers, item, mark, grader):
    marked_item, marked_index = np.unique(item, return_inverse=True)
    staff = StaffMarks(mark, np.ones(len(mark), bool), marked_index, grader, marked_item, 0.0)
    with jax.enable_x64(True):
        return jax.device_get(condition_on_staff_marks(peers, staff, np.array(False), NO_RANGE))


def test_tree_matches_the_dense_normal_distribution():
    rng = np.random.default_rng(0)
    item, section = np.array([0, 0, 1, 2, 2, 2, 3]), np.array([0, 1, 0, 1])
    mark, noise, item_variance, section_variance = (rng.uniform(0.5, 2, n) for n in (7, 7, 4, 2))
    covariance = 3 + np.diag(noise) + (item[:, None] == item) * item_variance[item]
    covariance += (section[item][:, None] == section[item]) * section_variance[section[item]]
    tree = Message.create(mark, noise), item, Level(section, item_variance), section_variance
    prior = Message.create(0.0, 3.0)

    log_likelihood = pass_upward(*tree)[-1].multiply(prior).compute_log_integral()
    assert log_likelihood == pytest.approx(multivariate_normal.logpdf(mark, cov=covariance), 1e-5)
    mean, variance = compute_cavities(*tree, prior)
    precision = np.linalg.inv(covariance)
    np.testing.assert_allclose(mean, mark - precision @ mark / precision.diagonal(), 1e-4)
    np.testing.assert_allclose(variance + noise, 1 / precision.diagonal(), 1e-4)


def test_importance_sampler_finds_a_narrow_distant_target():
    mean, covariance = np.array([4.0, -3.0]), 1e-4 * np.array([[1, 0.9], [0.9, 1]])
    proposal, adapt = Proposal(np.zeros(2), np.eye(2)), jax.jit(adapt_proposal)
    for _ in range(12):
        points, log_density = map(np.asarray, proposal.sample(256))
        log_weight = multivariate_normal.logpdf(points, mean, covariance) - log_density
        proposal, is_usable = adapt(points, log_weight)
    assert is_usable
    weight = softmax(log_weight)
    np.testing.assert_allclose(weight @ points, mean, atol=5e-4)
    np.testing.assert_allclose(np.cov(points.T, aweights=weight), covariance, rtol=0.1)


def simulate_sections(item_count, section_count):
    """Return the peers' estimates, which miss the sections' levels, and the true marks."""
    rng, section = np.random.default_rng(0), np.arange(item_count) % section_count
    value, variance = 0.9 * rng.normal(size=item_count), np.full(item_count, 0.19)
    score = value + rng.normal(0, variance**0.5) + rng.normal(size=section_count)[section]
    peers = PeerEstimates(
        value, variance, None, np.ones(item_count, bool), section, 0 * value, 0.44
    )
    return peers, 60 + 10 * score + rng.normal(0, 3, item_count)


def test_sections_give_the_same_marks_with_and_without_a_covariance():
    peers, truth = simulate_sections(30, 3)
    peers = peers._replace(variance=peers.variance + 0.5, section_variance=np.full(30, 0.5))
    covariance = 0.19 * np.eye(30) + 0.5 * (peers.section[:, None] == peers.section)
    item = np.array([0, 1, 3, 4, 6, 7, 9, 10])  # none in the last section
    sparse, dense = (
        calibrate(x, item, truth[item], np.zeros(8, int)).prediction
        for x in (peers, peers._replace(covariance=covariance))
    )
    np.testing.assert_allclose(sparse.mark, dense.mark, rtol=1e-6)
    np.testing.assert_allclose(sparse.mark_sd, dense.mark_sd, rtol=1e-6)
    assert sparse.mark_sd[peers.section == 2].min() > sparse.mark_sd[peers.section < 2].max()


def test_many_marks_recover_the_parameters_the_biases_and_the_outliers():
    peers, truth = simulate_sections(5000, 50)
    rng, item = np.random.default_rng(1), np.arange(1000).repeat(2)
    grader, bias = (item // 50 + np.arange(2000) % 2) % 4, np.array([-6, -1, 3, 4])
    is_mistyped = rng.random(2000) < 0.03
    mark = (truth[item] + bias[grader] + rng.normal(0, 2, 2000)) * np.where(is_mistyped, 10, 1)
    posterior, prediction, *_ = calibrate(peers, item, mark, grader)

    np.testing.assert_allclose(posterior.parameters, [10, 3, 2, 10], rtol=0.2)
    np.testing.assert_allclose(posterior.bias[:4], bias, atol=0.4)
    assert np.mean((posterior.outlier_probability > 0.5) != is_mistyped) < 0.003
    is_covered = np.abs(prediction.mark - truth) < 1.645 * prediction.mark_sd
    assert 0.87 < is_covered[1000:].mean() < 0.94
