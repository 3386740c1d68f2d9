"""Fits of the two smooth models of whole rankings."""

import choix
import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize
from scipy.special import expit

import jaxrank
from jaxrank import BTL, Comparisons, DataError, PlackettLuce, Rankings, ScoreMallows, Scores
from tests.reference import orders as reference


def sample_luce_orders(n_items, row_count, size, sd=1.0, eta=1.0):
    rng = np.random.default_rng(0)
    score = sd * rng.standard_normal(n_items)
    bundles = rng.random((row_count, n_items)).argsort(1)[:, :size]
    return score, np.take_along_axis(
        bundles, np.argsort(-eta * score[bundles] - rng.gumbel(size=bundles.shape)), 1
    )


def test_nascar_fit_matches_published_scores(real_data):
    table = pd.read_csv(real_data / "nascar-2002/rankings.csv").sort_values(["grader", "rank"])
    with pytest.raises(DataError, match="never beat the rest"):
        jaxrank.fit(jaxrank.read(table), PlackettLuce(np.inf))
    last = table["rank"] == table.groupby("grader")["rank"].transform("max")
    fit = jaxrank.fit(
        jaxrank.read(table[~last.groupby(table["item"]).transform("all")]), PlackettLuce(np.inf)
    )
    published = {"PJ Jones": 4.15, "Scott Pruett": 3.62, "Mark Martin": 2.08}
    published |= {"Dave Marcis": 0.03, "Dick Trickle": -0.31, "Joe Varde": -0.15}
    assert len(fit.items) == 83
    np.testing.assert_allclose(
        fit.difference(list(published), "Austin Cameron")[0], [*published.values()], atol=0.005
    )


def test_draws_follow_davidson_model(real_data):
    fit = jaxrank.fit(
        jaxrank.read(real_data / "davidson-pudding/comparisons.csv"), PlackettLuce(np.inf)
    )
    np.testing.assert_allclose(
        fit.score[1:] - fit.score[0], [0.2202, 0.1530, 0.1751, 0.1339, 0.3771], atol=1e-4
    )
    assert np.log(fit.params["tie"]) == pytest.approx(-0.2919, abs=1e-4)


def test_ragged_weighted_rankings_agree_with_choix():
    orders = [
        order[: 2 + row % 4] for row, order in enumerate(sample_luce_orders(20, 40, 5)[1].tolist())
    ]
    weight, repeated = [2] * 10 + [1] * 30, orders + orders[:10]
    fit = jaxrank.fit(Rankings(orders, weight=weight), PlackettLuce(2.0))
    np.testing.assert_allclose(
        fit.score, choix.opt_rankings(20, repeated, alpha=1 / 8, tol=1e-9), atol=1e-4
    )
    covariance = reference.plackett_luce_covariance(fit.score, repeated, 2.0)
    np.testing.assert_allclose(fit.spread.covariance, covariance, atol=1e-4)


@pytest.mark.parametrize(
    ("model", "log_weight", "orders"),
    [
        (PlackettLuce, reference.plackett_luce, [[0, 1, {2, 3}], [2, {0, 4}], [3, 4, 1], [4, 0]]),
        (
            PlackettLuce,
            reference.plackett_luce,
            [[{0, 1}, {2, 3}], [2, {0, 4}, 1], [3, 4, 1], [4, 0]],
        ),
        (
            ScoreMallows,
            reference.score_mallows,
            [[{0, 1}, {2, 3}], [2, {0, 4}, 1], [3, 4, 1], [4, 0]],
        ),
    ],
    ids=["top-k", "groups", "score-mallows"],
)
def test_tie_groups_and_pairs_give_the_exact_maximum_and_hessian(model, log_weight, orders):
    def compute_loss(score):
        total = score @ score / 2 - 0.3 * np.log(expit(score[1] - score[2]))
        for order in orders:
            entries = [
                (x, level)
                for level, group in enumerate(order)
                for x in ({group} if np.isscalar(group) else group)
            ]
            item, level = np.transpose(entries)
            total -= reference.log_probability(log_weight, score[item], level)
        return total

    fit = jaxrank.fit([Rankings(orders), Comparisons([1], [2], weight=[0.3])], model(1.0))
    np.testing.assert_allclose(fit.score, minimize(compute_loss, np.zeros(5)).x, atol=1e-4)
    hessian = reference.slopes(lambda score: reference.slopes(compute_loss, score), fit.score)
    np.testing.assert_allclose(fit.spread.covariance, np.linalg.inv(hessian) - 1 / 5, atol=1e-4)


@pytest.mark.parametrize("sd", [1.0, 20.0])
def test_long_rankings_have_standard_errors_from_a_sample_of_links(sd):
    _, orders = sample_luce_orders(150, 3, 140, sd)
    fit = jaxrank.fit(Rankings.from_indices(orders, n_items=150), PlackettLuce(sd))
    exact = np.sqrt(reference.plackett_luce_covariance(fit.score, orders, sd).diagonal())
    np.testing.assert_allclose(fit.sd[fit.judged], exact[fit.judged], rtol=0.03)


def test_scale_is_learned_and_unreliable_graders_are_detected():
    grader = np.arange(1000) % 40
    is_unreliable = np.arange(40) < 8
    score, orders = sample_luce_orders(
        100, 1000, 4, sd=2.0, eta=np.where(is_unreliable[grader, None], 0.2, 1.2)
    )
    fit = jaxrank.fit(Rankings.from_indices(orders, grader), PlackettLuce(reliability=True))
    assert fit.reliability[is_unreliable].max() < fit.reliability[~is_unreliable].min()
    assert fit.params["prior_sd"] == pytest.approx(score.std(), rel=0.15)
    assert np.corrcoef(fit.score, score)[0, 1] > 0.97
    assert fit.win_probability(3, 7) + fit.win_probability(7, 3) == pytest.approx(1, abs=1e-6)


@pytest.mark.slow
def test_pairs_follow_btl():
    data = Comparisons.from_indices(*sample_luce_orders(30, 120, 2)[1].T)
    score_mallows, btl = jaxrank.fit(data, ScoreMallows()), jaxrank.fit(data, BTL())
    np.testing.assert_allclose(
        [score_mallows.score, score_mallows.sd], [btl.score, btl.sd], atol=1e-5
    )


@pytest.mark.slow
@pytest.mark.parametrize("model", [PlackettLuce(1.0), PlackettLuce()], ids=["fixed", "learned"])
def test_longest_ranking_has_calibrated_sds(model):
    score, orders = sample_luce_orders(10_000, 2, 10_000)
    fit = jaxrank.fit(Rankings.from_indices(orders), model)
    assert np.std((fit.score - score) / fit.sd) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize(
    ("data", "model", "message"),
    [
        (Rankings([range(11)]), ScoreMallows(), "up to 10 items.*PlackettLuce"),
        (Rankings([[{0, 1}, *range(2, 1001)]]), PlackettLuce(), "up to 1,000 items"),
        (Rankings([["a", "b"]]), PlackettLuce(reliability=True), "grader column"),
        (Scores(["a", "b"], [1, 2]), PlackettLuce(), "grader column"),
    ],
)
def test_unsupported_data_raises(data, model, message):
    with pytest.raises(DataError, match=message):
        jaxrank.fit(data, model)
