from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrank
from jaxrank import BTL, Comparisons, DataError, Rankings, Scores
from jaxrank.arrays import Pairs, SmoothModel, fit_arrays, solve
from jaxrank.core.ranks import compute_rank_interval, compute_ranks
from jaxrank.types import ScoreUncertainty


@pytest.mark.slow
def test_marks_without_graders_have_sds_in_a_large_class():
    generator = np.random.default_rng(0)
    item = np.arange(9000) % 3000
    mark = generator.normal(size=3000)[item] + generator.normal(size=len(item))
    fit = jaxrank.fit(Scores.from_indices(item, mark))
    # Three marks with the noise variance of the scores leave a quarter of their variance.
    np.testing.assert_allclose(fit.sd / fit.params["prior_sd"], 0.5, rtol=0.05)


@pytest.mark.slow
def test_joint_uncertainty_with_more_nodes_than_the_dense_limit():
    fit = jaxrank.fit(jaxrank.simulate(1100, marking=jaxrank.simulation.Marking()).data)
    assert fit.spread.covariance is None
    assert fit.difference(0, 1)[1] == pytest.approx(np.hypot(*fit.sd[:2]), rel=0.01)


@dataclass(frozen=True)
class Handicap(SmoothModel):
    optional_columns = ("covariates",)

    def prepare(self, pool):
        return pool

    def log_likelihood(self, value, shared, row):
        return jax.nn.log_sigmoid(value.score[0] - value.score[1] + row.covariates[0])

    def win_probability(self, gap, variance, params):
        raise NotImplementedError


def test_equal_results_with_different_covariates_are_not_tied():
    pairs = Pairs(np.array([0, 1]), np.array([2, 2]), covariates=np.float32([[-1], [1]]))
    np.testing.assert_array_equal(fit_arrays(Handicap(1.0), pairs, 3).rank, [1, 2, 3])


def test_staff_marks_leave_equivalent_items_tied():
    orders = [["a", item, "z"] for item in "bcde"]
    staff = Scores(["a", "z"], [80, 40], ["ta", "ta"])
    fit = jaxrank.fit([Rankings(orders, range(4)), staff], staff="ta")
    np.testing.assert_array_equal(fit.rank, [1, 2, 2, 2, 2, 6])
    assert np.ptp(fit.mark[1:5]) == 0
    assert fit.convergence_message == ""
    with pytest.raises(DataError, match="cannot take marks"):
        jaxrank.fit([Rankings(orders, range(4)), staff], method="gibbs", staff="ta")


def test_rank_interval_of_nearly_equal_scores_spans_the_central_ranks():
    score = np.zeros(1024, np.float32)
    rank = compute_ranks(score, score == 0)[0]
    _, high = compute_rank_interval(score, ScoreUncertainty(score + 1), rank, 0.9)
    np.testing.assert_allclose(high / len(score), 0.95, atol=0.015)


def test_narrow_index_types_give_the_same_scores():
    winner, loser = np.random.default_rng(0).integers(30, size=(2, 10_000))
    wide, narrow = (
        solve(BTL(1.0), Pairs(winner.astype(dtype), loser.astype(dtype)), 30).mean
        for dtype in (jnp.int32, jnp.int8)
    )
    np.testing.assert_array_equal(narrow, wide)


def test_flat_prior_sds_of_a_sparse_class_match_the_dense_covariance():
    first, offset = np.random.default_rng(0).integers([[200], [199]], size=(2, 5000))
    fit = jaxrank.fit(Comparisons.from_indices(first, (first + 1 + offset) % 200), BTL(np.inf))
    np.testing.assert_allclose(fit.sd, np.sqrt(fit.spread.covariance.diagonal()), rtol=0.02)
