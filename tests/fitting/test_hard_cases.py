"""Inputs that have broken other ranking libraries, passed to `fit`."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import jaxrank
from jaxrank import BTL, BayesRank, Comparisons, DataError, PlackettLuce, Rankings, Scores
from jaxrank.data import Pool
from tests.reference.btl import sample_rbtl_class

parametrize_models = pytest.mark.parametrize(
    "model", [BayesRank(), BTL(), PlackettLuce()], ids=lambda model: model.name
)


@parametrize_models
def test_chain_scores_decrease_and_are_antisymmetric(model):
    chain = Comparisons(range(14), range(1, 15))
    assert (np.diff(jaxrank.fit(chain, replace(model, prior_sd=2.0)).score) < 0).all()
    # The learned prior_sd is small, so the middle scores differ by less than float32 resolves.
    fit = jaxrank.fit(chain, model)
    assert (np.diff(fit.score) <= 0).all()
    assert (np.diff(fit.score[:3]) < 0).all()
    np.testing.assert_allclose(fit.score, -fit.score[::-1], atol=1e-4)


@parametrize_models
def test_components_are_noted_and_widen_the_intervals(model):
    (winner, loser, _), _ = sample_rbtl_class(0, 15, 100)
    fit = jaxrank.fit(Comparisons([*winner, *(winner + 15)], [*loser, *(loser + 15)]), model)
    assert fit.groups.tolist() == [0] * 15 + [1] * 15
    assert any("2 groups" in note for note in fit.notes)
    middle = fit.order[14]
    assert fit.difference(middle % 15, middle % 15 + 15)[1] > 0.9 * fit.params[
        "prior_sd"
    ] * np.sqrt(2 / 15)
    low, high = fit.rank_interval()
    assert high[middle] - low[middle] >= 6


@parametrize_models
@pytest.mark.filterwarnings("ignore::jaxrank.ConvergenceWarning")
def test_extreme_upset_gives_finite_results(model):
    data = Comparisons([*range(40), 40], [*range(1, 41), 0], weight=[1e4] * 40 + [1])
    fit = jaxrank.fit(data, model)
    assert np.isfinite([fit.score, fit.sd, *fit.rank_interval()]).all()
    assert fit.rank.tolist() == list(range(1, 42))


@parametrize_models
def test_unjudged_item_has_no_rank_and_is_predicted_from_the_prior(model):
    fit = jaxrank.fit(Comparisons(list("aab"), list("bcc")), model, items=["absent"])
    last = fit.to_pandas().iloc[-1]
    assert (last["item"], last.judgements) == ("absent", 0)
    assert last[["rank", "score", "rank_low"]].isna().all()
    assert fit.rank[fit.judged].tolist() == [1, 2, 3]
    assert 0.5 < fit.win_probability("a", "absent") < fit.win_probability("a", "c")


@parametrize_models
def test_weight_two_equals_a_repeated_row(model):
    winner, loser, grader = sample_rbtl_class(0, 40, 3)[0]
    twice = jaxrank.fit(
        Comparisons(*(np.r_[column, column[:30]] for column in (winner, loser, grader))), model
    )
    weighted = jaxrank.fit(Comparisons(winner, loser, grader, weight=[2] * 30 + [1] * 90), model)
    np.testing.assert_allclose(weighted.score, twice.score, atol=2e-3)
    downweighted = jaxrank.fit(Comparisons(winner, loser, grader, weight=[0.3] * 120), model)
    assert downweighted.score.std() < weighted.score.std()


@parametrize_models
def test_shuffled_rows_give_bitwise_equal_results(model):
    columns = np.array(sample_rbtl_class(0, 40, 3)[0])
    first, second = (jaxrank.fit(Comparisons(*rows), model) for rows in (columns, columns[:, ::-1]))
    np.testing.assert_array_equal(first.to_pandas(), second.to_pandas())


@parametrize_models
def test_tied_items_share_a_rank(model):
    fit = jaxrank.fit(Rankings([[set(range(2)), set(range(2, 6)), set(range(6, 18))]]), model)
    assert fit.rank.tolist() == [1] * 2 + [3] * 4 + [7] * 12
    assert jaxrank.fit(Rankings([["a", "b", "c", {"d", "e"}]]), model).rank.tolist() == [
        1,
        2,
        3,
        4,
        4,
    ]


@parametrize_models
def test_cycle_gives_equal_ranks(model):
    assert jaxrank.fit(Comparisons(list("abc"), list("bca")), model).rank.tolist() == [1, 1, 1]


def test_marks_that_imply_no_order_are_noted():
    fit = jaxrank.fit(
        [Comparisons(["a"], ["b"], ["g"]), Scores(["a", "b"], [5, 6], ["g", "h"])], BTL(1.0)
    )
    assert "Left out 2 marks, which put no work in order." in fit.notes


def test_auto_method_depends_on_size_and_is_noted():
    small, large = (Pool.of(Comparisons(*sample_rbtl_class(0, n, 3)[0])) for n in (40, 2000))
    model = BayesRank(alpha=2, beta=2)
    assert [model.choose_method(small), model.choose_method(large)] == ["gibbs", "ep"]
    assert jaxrank.fit(small).notes[0] == 'Fitted BayesRank to 40 items by "ep".'


def test_constant_marks_give_a_finite_fit():
    fit = jaxrank.fit(Scores(list("abcabc"), [7] * 6, list("ggghhh")))
    assert np.isfinite([*fit.score, *fit.sd, *fit.reliability, *fit.mark]).all()
    assert fit.rank.tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": BTL(), "method": "gibbs"}, "choose from auto, map, vi, nuts"),
        ({"model": BTL}, "an instance"),
        ({"model": BTL(), "draws": 5}, "no option 'draws'"),
        ({"model": BTL(np.inf), "method": "vi"}, 'method="map"'),
        ({"model": BTL(), "staff": ["g"]}, "use BayesRank"),
        ({"staff": ["nobody"]}, "no grader is labelled 'nobody'"),
        ({"seed": -1}, "seed"),
        ({"init": "fit.npz"}, "Fit.load"),
    ],
)
def test_error_message_suggests_fix(arguments, message):
    with pytest.raises(DataError, match=message):
        jaxrank.fit(Comparisons(["a"], ["b"], ["g"]), **arguments)


@pytest.mark.parametrize("value", [0, -1, np.nan, "1"])
def test_invalid_prior_sd_raises(value):
    with pytest.raises(DataError, match="prior_sd"):
        BTL(prior_sd=value)


def test_fit_prints_nothing_and_changes_no_jax_setting():
    program = """
import sys, jaxrank
data = jaxrank.Comparisons(list(range(40)), list(range(1, 41)))
assert "jax" not in sys.modules
import jax
before = dict(jax.config.values)
for model in (None, jaxrank.BTL()):
    jaxrank.fit(data, model).to_pandas()
assert {name: jax.config.values[name] for name in before} == before
"""
    process = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=False
    )
    assert (process.returncode, process.stdout, process.stderr) == (0, "", "")
