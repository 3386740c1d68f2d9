from itertools import combinations

import chex
import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import jaxrank
from jaxrank import BTL, Comparisons, DataError, Rankings, Scores, evaluation
from jaxrank.core.metrics import compute_kendall_tau
from jaxrank.data import Pool
from jaxrank.evaluation.validation import create_row_folds
from tests.reference.btl import sample_rbtl_class


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), min_size=2, max_size=20))
def test_kendall_tau_counts_pairs_with_ties(rows):
    signs = np.array(
        [np.sign(np.subtract(first, second)) for first, second in combinations(rows, 2)]
    )
    assume(signs.any(0).all())
    expected = signs.prod(1).sum() / np.sqrt(np.abs(signs).sum(0).prod())
    assert evaluation.kendall_tau(*zip(*rows, strict=True)) == pytest.approx(expected)


def test_kendall_tau_rejects_nan():
    with pytest.raises(DataError, match="row 2"):
        evaluation.kendall_tau([1, np.nan, 3], [1, 2, 3])


def test_kendall_tau_distinguishes_float64_values_and_is_nan_for_a_constant():
    assert evaluation.kendall_tau(1 + 1e-12 * np.arange(5), [5, 4, 3, 2, 1]) == -1
    assert np.isnan(evaluation.kendall_tau([2, 2, 2], [1, 2, 3]))


def test_kendall_tau_compiles_once_per_size_bucket(monkeypatch):
    chex.clear_trace_counter()
    counted = jax.jit(chex.assert_max_traces(compute_kendall_tau.__wrapped__, n=1))
    monkeypatch.setattr(evaluation.agreement, "compute_kendall_tau", counted)
    for count in 400, 401, 450:
        assert evaluation.kendall_tau(np.arange(count), np.arange(count)) == 1


@pytest.mark.slow
def test_seeded_folds_do_not_depend_on_row_order():
    columns, _ = sample_rbtl_class(0, 40, 10)
    order = np.random.default_rng(0).permutation(len(columns[0]))
    original, shuffled = Comparisons(*columns), Comparisons(*(x[order] for x in columns))
    for evaluate in evaluation.flag_graders, lambda x: evaluation.cross_validate(x, BTL(1.0)):
        pd.testing.assert_frame_equal(evaluate(original), evaluate(shuffled), atol=1e-4)


def test_prediction_errors_match_direct_computation():
    fit = jaxrank.fit(Comparisons(list("aab"), list("bcc")), BTL(1.0))
    errors = evaluation.prediction_errors(
        fit, Rankings([["c", "a"], ["a", {"b", "c"}]], weight=[2, 1])
    )
    probability = fit.win_probability(list("ccaa"), list("aabc"))
    expected = {
        "zero_one_error": 0.5,
        "prob_error": 1 - probability.mean(),
        "log_loss": -np.log(probability).mean(),
        "pairs": 4,
    }
    assert errors == pytest.approx(expected)


def test_cross_validation_finds_the_true_prior():
    table = evaluation.cross_validate(
        Comparisons(*sample_rbtl_class(0, 100, 10)[0]), BTL(), grid={"prior_sd": [0.2, 1, 20]}
    )
    assert table.prior_sd[table.log_loss.idxmin()] == 1
    assert (table.log_loss_se > 0).all()


def test_held_out_rankings_do_not_leak():
    """No two rankings share an item, so an error below chance level would be a leak."""
    table = evaluation.cross_validate(Rankings(np.arange(100).reshape(20, 5)), BTL(1.0))
    np.testing.assert_allclose(table[["zero_one_error", "log_loss"]], [[0.5, np.log(2)]], atol=1e-4)


def test_one_graders_marks_share_a_fold_and_a_baseline_has_no_log_loss():
    rng = np.random.default_rng(0)
    item = rng.integers(20, size=200)
    marks = Scores(item, item + rng.normal(size=200), np.arange(200) // 5)
    (fold,) = create_row_folds(Pool.of(marks), 4, rng)
    assert pd.Series(fold).groupby(marks.grader).nunique().max() == 1
    row = evaluation.cross_validate(marks, jaxrank.Median()).iloc[0]
    assert row.zero_one_error < 0.1
    assert np.isnan(row.log_loss)


@pytest.mark.parametrize(
    "study", ["Holmes2017", "Vatavu2019", "Kinnear2021_students-withsolutions"]
)
def test_fit_statistics_are_close_to_the_published_ones(real_data, study):
    """The published fits adjust each item's win count by 0.3, so the values are not equal."""
    directory = real_data / "judgement-studies"
    data = jaxrank.read(directory / study / "comparisons.csv")
    summary = pd.read_csv(directory / "index.csv").set_index("study").loc[study]
    fit = jaxrank.fit(data, BTL(np.inf))
    computed = evaluation.item_misfit(fit, data).set_index("item")
    published = (
        pd.read_csv(directory / study / "published_fit.csv")
        .set_index("item")
        .loc[computed.index, computed.columns]
    )
    assert (computed - published).abs().mean().max() < 0.03
    # The published standard errors are not relative to the mean: each is n / (n - 1) times ours.
    error_fraction = (1 - evaluation.separation_reliability(fit)) * (
        len(computed) / (len(computed) - 1)
    ) ** 2
    assert 1 - error_fraction == pytest.approx(summary.published_ssr, abs=0.02)
    assert evaluation.split_halves(data, BTL(3.0)) == pytest.approx(
        summary.published_split_halves, abs=0.06
    )


def test_separation_reliability_predicts_the_squared_correlation_with_the_truth():
    columns, skill = sample_rbtl_class(0, 1000, 5)
    fit = jaxrank.fit(Comparisons.from_indices(*columns, n_items=1000), BTL())
    assert evaluation.separation_reliability(fit) == pytest.approx(
        np.corrcoef(fit.score, skill)[0, 1] ** 2, abs=0.05
    )


def test_random_and_reversed_graders_are_flagged_and_misfit():
    (winner, loser, grader), _ = sample_rbtl_class(0, 200, 30, prior_sd=3.0)
    is_flipped = (grader < 8) | (
        (grader < 24) & (np.random.default_rng(1).random(len(grader)) < 0.5)
    )
    data = Comparisons(
        np.where(is_flipped, loser, winner), np.where(is_flipped, winner, loser), grader
    )
    flag = evaluation.flag_graders(data).flag
    assert (flag[:8] == "reversed").mean() >= 0.85
    assert (flag[8:24] == "random").mean() >= 0.75
    assert (flag[24:] != "").mean() <= 0.01
    infit = evaluation.grader_misfit(jaxrank.fit(data, BTL()), data).infit
    assert infit[:8].mean() > infit[8:24].mean() > 1 > infit[24:].mean()
