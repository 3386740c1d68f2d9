"""Weights: split rows, extreme ranges and heavy rows."""

import jax
import numpy as np
import pytest
from scipy.optimize import minimize_scalar
from scipy.special import ndtr

import jaxrank
from jaxrank import (
    BTL,
    RBTL,
    BayesRank,
    Comparisons,
    ConvergenceWarning,
    DataError,
    Mallows,
    PlackettLuce,
    Rankings,
    ScoreMallows,
)
from jaxrank.arrays import Pairs, fit_arrays

# Two heavily judged pairs of items, and a light pair of rows between them.
WINNER, LOSER = np.array([0, 1, 1, 2, 2, 3]), np.array([1, 0, 2, 1, 3, 2])
WEIGHT = np.array([2e6, 1e6, 3, 1, 1e6, 3e6])
LOG_ODDS = np.log([2, 3, 1 / 3])


def create_split_rankings(copy_count):
    rng = np.random.default_rng(0)
    bundles = rng.random((12, 12)).argsort(1)[:, :3]
    orders = np.take_along_axis(bundles, np.argsort(rng.normal(bundles / 4), 1), 1)
    rows = np.tile(np.arange(12), copy_count)
    return Rankings(orders[rows].tolist(), rows, weight=np.full(len(rows), 1 / copy_count))


@pytest.mark.filterwarnings("ignore::jaxrank.ConvergenceWarning")
@pytest.mark.parametrize(
    ("model", "options"),
    [
        (BTL(), {}),
        (RBTL(), {}),
        (PlackettLuce(), {}),
        (ScoreMallows(), {}),
        (Mallows(reliability=True), {}),
        (BayesRank(), {"method": "gibbs", "draws": 50}),
    ],
    ids=repr,
)
def test_four_copies_at_a_quarter_weight_equal_the_row(model, options):
    expected, actual = (jaxrank.fit(create_split_rankings(n), model, **options) for n in (1, 4))
    np.testing.assert_allclose(actual.score, expected.score, atol=5e-3)
    assert actual.params == pytest.approx(expected.params, abs=5e-3)


@pytest.mark.parametrize("factor", [1, 1e-6])
@pytest.mark.parametrize("model", [BTL(np.inf), PlackettLuce(np.inf)], ids=repr)
def test_light_rows_place_heavy_clusters(model, factor):
    fit = jaxrank.fit(Comparisons(WINNER, LOSER, weight=WEIGHT * factor), model)
    assert fit.converged
    np.testing.assert_allclose(-np.diff(fit.score), LOG_ODDS, atol=1e-3)
    # In a tree, the variance of each difference is 1 / wins + 1 / losses.
    np.testing.assert_allclose(fit.sd, 0.5 * np.sqrt(4 / 3 / factor), rtol=0.01)


def test_fit_arrays_converges_on_extreme_weights_only_in_float64():
    def fit_pairs():
        estimate = fit_arrays(BTL(100.0), Pairs(WINNER, LOSER, weight=WEIGHT), 4)
        return jax.device_get((estimate.converged, estimate.score))

    assert not fit_pairs()[0]
    with jax.enable_x64(True):
        converged, score = fit_pairs()
    assert converged
    np.testing.assert_allclose(-np.diff(score), LOG_ODDS, atol=1e-3)


def test_weights_beyond_float64_warn():
    weight = np.where(WEIGHT > 3, 1e8, 1e-9)
    with pytest.warns(ConvergenceWarning, match="weights differ by a factor of 1e.17"):
        jaxrank.fit(Comparisons(WINNER, LOSER, weight=weight), BTL(np.inf))


def test_mallows_orders_by_light_rows():
    data = Comparisons([0, 1, 2], [1, 2, 1], weight=[1e9, 1, 1.5])
    score = jaxrank.fit(data, Mallows()).score
    assert score[2] > score[1]


def test_gibbs_refuses_heavy_rows_before_sampling():
    with pytest.raises(DataError, match=r'past its limit of 100,000: use method="ep"'):
        jaxrank.fit(Comparisons(WINNER, LOSER, weight=WEIGHT / 10 // 1), method="gibbs")


def compute_cluster_reference(cluster_count, difference):
    """Return the mode of prior_sd and the mean of b - c, where a - b is known, by quadrature."""
    node, node_weight = np.polynomial.hermite_e.hermegauss(60)

    def compute_terms(log_sd):
        gap = np.sqrt(1.5) * np.exp(log_sd) * node - difference / 2
        return gap, node_weight * ndtr(gap / np.sqrt(2)) ** 3 * ndtr(-gap / np.sqrt(2))

    def compute_loss(log_sd):
        in_pair = log_sd + difference**2 / (4 * np.exp(2 * log_sd))
        return cluster_count * (in_pair - np.log(compute_terms(log_sd)[1].sum())) + log_sd**2 / 2

    log_sd = minimize_scalar(compute_loss, bounds=(-3, 2)).x
    gap, likelihood = compute_terms(log_sd)
    return np.exp(log_sd), np.average(gap, weights=likelihood)


@pytest.mark.parametrize("weight", [3e3, 2e6])
@pytest.mark.parametrize(("cluster_count", "difference"), [(1, 0), (1, 0.5), (8, 0.5), (20, 0.5)])
def test_a_learned_prior_sd_counts_heavy_clusters_as_free(cluster_count, difference, weight):
    """In each cluster, many rows fix a - b, and b beats c 3 to 1."""
    first, share = 3 * np.arange(cluster_count)[:, None], ndtr(difference / np.sqrt(2))
    winner, loser = (np.ravel(first + x) for x in ([0, 1, 1, 2], [1, 0, 2, 1]))
    weights = np.tile([weight * share, weight * (1 - share), 3, 1], cluster_count)
    fit = jaxrank.fit(Comparisons(winner, loser, weight=weights))
    prior_sd, gap = compute_cluster_reference(cluster_count, difference)
    assert fit.converged
    assert fit.params["prior_sd"] == pytest.approx(prior_sd, rel=0.1)
    np.testing.assert_allclose(fit.score[1::3] - fit.score[2::3], gap, atol=0.04)


def test_large_weights_on_rankings_are_no_evidence_of_noiseless_graders():
    rng = np.random.default_rng(0)
    score, bundles = rng.normal(size=40), rng.random((80, 40)).argsort(1)[:, :5]
    orders = np.take_along_axis(bundles, np.argsort(-rng.normal(score[bundles]), 1), 1)
    weight = 10 ** rng.uniform(2, 4, 80)
    named, anonymous, split = (
        jaxrank.fit(Rankings(orders[rows].tolist(), grader, weight=weight[rows] / copy_count))
        for rows, grader, copy_count in [
            (np.arange(80), np.arange(80), 1),
            (np.arange(80), None, 1),
            (np.arange(320) % 80, np.arange(320) % 80, 4),
        ]
    )
    assert named.params["prior_sd"] == pytest.approx(anonymous.params["prior_sd"], rel=0.5)
    assert np.corrcoef(named.score, anonymous.score)[0, 1] > 0.95
    np.testing.assert_allclose(split.score, named.score, atol=0.01)
