"""Score intervals, half wins, the adjusted maximum, quasi standard errors and Elo ratings."""

import math

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import least_squares
from scipy.special import expit
from scipy.stats import norm

import jaxrank
from jaxrank import BTL, Comparisons, DataError, Rankings
from tests.reference.regression import build_pair_matrix, fit_logistic

HALF = BTL(math.inf, ties="half")
Z = norm.ppf(0.95)


def sample_votes(item_count=12, grader_count=100, row_count=2000):
    """Each grader has their own taste, so their votes are dependent."""
    rng = np.random.default_rng(0)
    taste = 0.5 * rng.normal(size=item_count) + 1.5 * rng.normal(size=(grader_count, item_count))
    grader, first = rng.integers(grader_count, size=row_count), np.arange(row_count) % item_count
    second = (first + rng.integers(1, item_count, row_count)) % item_count
    length = rng.normal(size=row_count)
    wins = rng.random(row_count) < expit(taste[grader, first] - taste[grader, second] + length)
    winner, loser = np.where(wins, [first, second], [second, first])
    return winner, loser, grader, rng.random(row_count) < 0.3, np.where(wins, length, -length)


WINNER, LOSER, GRADER, TIE, LENGTH = sample_votes()
VOTES = Comparisons(WINNER, LOSER, GRADER, tie=TIE)


def compute_reference_sd(reference, cluster=None):
    gradients = reference.gradients
    if cluster is not None:
        gradients = pd.DataFrame(gradients).groupby(np.asarray(cluster)).sum().to_numpy()
    return np.linalg.norm(gradients @ reference.covariance, axis=0)


def compute_interval_sd(fit, method, **options):
    low, high = fit.score_interval(0.9, method, **options)
    return (high - low) / (2 * Z)


def assert_matches_reference(fit, matrix, outcome, grader):
    expected = fit_logistic(matrix, np.zeros((matrix.shape[1],) * 2), outcome)
    item_count = len(fit.items)
    np.testing.assert_allclose(fit.score, expected.estimate[:item_count], atol=1e-4)
    posterior_sd = np.sqrt(expected.covariance.diagonal()[:item_count])
    np.testing.assert_allclose(compute_interval_sd(fit, "posterior"), posterior_sd, rtol=1e-3)
    for cluster, labels in ((None, None), ("grader", grader)):
        expected_sd = compute_reference_sd(expected, labels)[:item_count]
        actual_sd = compute_interval_sd(fit, "sandwich", cluster=cluster)
        np.testing.assert_allclose(actual_sd, expected_sd, rtol=1e-3)


def test_half_wins_and_sandwich_match_logistic_regression():
    matrix, outcome = build_pair_matrix(WINNER, LOSER, 12), 1 - TIE / 2
    assert_matches_reference(jaxrank.fit(VOTES, HALF), matrix, outcome, GRADER)
    data = Comparisons(WINNER, LOSER, GRADER, tie=TIE, covariates={"length": LENGTH})
    matrix = np.column_stack([matrix, LENGTH])
    assert_matches_reference(jaxrank.fit(data, HALF), matrix, outcome, GRADER)


def test_half_wins_and_sandwich_match_logistic_regression_on_llmfao(real_data):
    votes = pd.read_csv(real_data / "llmfao" / "llmfao.csv")
    fit = jaxrank.fit(jaxrank.read(real_data / "llmfao" / "llmfao.csv"), HALF)
    left, right = (pd.Index(fit.items).get_indexer(votes[side]) for side in ("left", "right"))
    outcome = votes.winner.map({"left": 1, "tie": 0.5, "right": 0}).to_numpy()
    matrix = build_pair_matrix(left, right, len(fit.items))
    assert_matches_reference(fit, matrix, outcome, votes.worker)


def test_sandwich_with_anchors_is_relative_to_them():
    fit = jaxrank.fit(VOTES, HALF, anchors={0: 1.0, 1: 2.0})
    matrix = build_pair_matrix(WINNER, LOSER, 12)
    expected = fit_logistic(matrix[:, 2:], np.zeros((10, 10)), 1 - TIE / 2, matrix[:, :2] @ [1, 2])
    np.testing.assert_allclose(fit.score, [1, 2, *expected.estimate], atol=1e-3)
    expected_sd = [0, 0, *compute_reference_sd(expected)]
    np.testing.assert_allclose(compute_interval_sd(fit, "sandwich"), expected_sd, rtol=2e-3)


def test_sandwich_treats_the_pairs_of_a_ranking_as_one_judgement():
    rng = np.random.default_rng(1)
    orders, count = rng.random((100, 6)).argsort(1)[:, :3], rng.integers(1, 3, 100)
    top_choices = Rankings([[best, {*rest}] for best, *rest in orders], weight=count)
    orders = orders.repeat(count, axis=0)
    # Each pair has the weight 3 / 4, which is the same as a prior precision of 4 / 3.
    matrix = build_pair_matrix(orders[:, 0].repeat(2), orders[:, 1:].ravel(), 6)
    expected = fit_logistic(matrix, np.eye(6) * 4 / 3)
    expected_sd = compute_reference_sd(expected, np.arange(len(orders)).repeat(2))
    actual_sd = compute_interval_sd(jaxrank.fit(top_choices, BTL(1.0)), "sandwich")
    np.testing.assert_allclose(actual_sd, expected_sd, rtol=1e-3)


@pytest.mark.parametrize("cluster", [None, "grader"])
def test_bootstrap_agrees_with_sandwich(cluster):
    """A width from 1,000 replicates has a relative standard error of 3%."""
    fit = jaxrank.fit(VOTES, HALF, items=[12])
    actual, expected = (
        compute_interval_sd(fit, x, cluster=cluster) for x in ("bootstrap", "sandwich")
    )
    np.testing.assert_allclose(actual, expected, rtol=0.1)
    assert np.isnan(actual[12])
    repeats = [fit.score_interval(method="bootstrap", replicates=9, seed=x) for x in (0, 0, 1)]
    np.testing.assert_array_equal(*repeats[:2])
    assert repeats[0][0][0] != repeats[2][0][0]


def test_bootstrap_of_median_marks_is_on_their_scale():
    marks = jaxrank.Scores(np.arange(60) % 3, 1000 + np.arange(60.0) ** 2)
    fit = jaxrank.fit(marks, jaxrank.Median())
    low, high = fit.score_interval(method="bootstrap", replicates=64)
    assert ((low > 1000) & (low < fit.score) & (fit.score < high)).all()


@pytest.mark.slow
def test_bootstrap_of_the_default_model_is_close_to_its_posterior():
    fit = jaxrank.fit(jaxrank.simulate(20, size=5, reviews=40).data)
    ratio = compute_interval_sd(fit, "bootstrap", replicates=128) / fit.quasi_sd
    assert 0.7 < np.median(ratio) < 1.2


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (HALF, {"method": "jackknife"}, "posterior, sandwich, bootstrap"),
        (HALF, {"cluster": "grader"}, 'needs method="sandwich"'),
        (HALF, {"method": "sandwich", "cluster": "prompt"}, "cluster must be"),
        (HALF, {"method": "sandwich", "cluster": "grader"}, "needs a grader"),
        (HALF, {"method": "bootstrap", "replicates": 0}, "replicates must"),
        (HALF, {"level": 95}, "level must"),
        (jaxrank.RankAverage(), {"method": "sandwich"}, 'use method="bootstrap"'),
    ],
)
def test_unusable_interval_option_raises(model, options, message):
    with pytest.raises(DataError, match=message):
        jaxrank.fit(Comparisons(WINNER, LOSER, tie=TIE), model).score_interval(**options)


def test_quasi_sd_matches_least_squares():
    fit = jaxrank.fit(VOTES.take((WINNER > 1) & (LOSER > 1) | (GRADER < 5)), HALF, items=[12])
    first, second = np.triu_indices(12, 1)
    log_variance = 2 * np.log(fit.difference(first, second)[1])
    expected = least_squares(lambda q: np.logaddexp(q[first], q[second]) - log_variance, [-4] * 12)
    np.testing.assert_allclose(fit.quasi_sd, [*np.exp(expected.x / 2), np.nan], rtol=1e-3)


def test_400_elo_points_are_odds_of_ten():
    table = jaxrank.fit(Comparisons([0, 1], [1, 0], weight=[10, 1]), HALF).table(elo=True)
    np.testing.assert_allclose(table["elo"], [1200, 800], atol=0.01)
    half_width = Z * table["sd"] * 400 / math.log(10)
    np.testing.assert_allclose(table["elo_high"] - table["elo"], half_width)


def test_adjustment_gives_an_undefeated_item_its_adjusted_win_rate():
    data = Comparisons([0], [1], weight=[5])
    fit = jaxrank.fit(data, BTL(math.inf, adjustment=0.3))
    assert expit(fit.difference(0, 1)[0]) == pytest.approx(4.7 / 5, abs=1e-5)
    with pytest.raises(DataError, match=r"no finite maximum.*adjustment=0\.3"):
        jaxrank.fit(data, BTL(math.inf))
    with pytest.raises(DataError, match="never met the rest"):
        jaxrank.fit(Comparisons([0, 2], [1, 3]), fit.model)
    with pytest.raises(DataError, match="replaces the prior"):
        BTL(adjustment=0.3)


@pytest.mark.slow
def test_adjusted_maximum_matches_sirt(real_data):
    errors = {}
    for path in (real_data / "judgement-studies").glob("*/comparisons.csv"):
        published = pd.read_csv(path.with_name("published_fit.csv"), index_col="item").theta
        # sirt centers its scores. If these are not centered, it fitted an item that is not here.
        if abs(published.sum()) < 0.01:
            rows = pd.read_csv(path)
            fit = jaxrank.fit(Comparisons(rows.winner, rows.loser), BTL(math.inf, adjustment=0.3))
            errors[path.parent.name] = np.abs(fit.score - published[fit.items].to_numpy()).max()
    assert len(errors) >= 10
    assert max(errors.values()) < 0.02, errors
