from itertools import permutations

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import kendalltau, mannwhitneyu, rankdata

from jaxrank import DataError
from jaxrank.core.kendall import compute_kendall_tau
from jaxrank.core.metrics import METRICS
from jaxrank.simulation import GRADER_KINDS, Bias, Misclassification, TopPrecision, Truth
from jaxrank.types import Estimate, Summary


def compute_metric(name, true_score, score):
    with jax.enable_x64(True):
        return np.asarray(jax.vmap(METRICS[name])(Truth(true_score), Summary(score, None)))


@settings(max_examples=20)
@given(st.sampled_from([2, 9, 50, 400]), st.integers(0, 99))
def test_metrics_are_tau_b_and_the_centred_error(item_count, seed):
    rng, shape = np.random.default_rng(seed), (3, item_count)
    truth, score = rng.normal(size=shape), rng.integers(4, size=shape).astype(float)
    pairs = zip(truth, score, strict=True)
    expected = [kendalltau(*pair).statistic if np.ptp(pair[1]) else 0 for pair in pairs]
    np.testing.assert_allclose(compute_metric("tau", truth, score), expected, atol=1e-12)
    np.testing.assert_allclose(compute_metric("rmse", truth, truth + 5), 0, atol=1e-12)
    np.testing.assert_allclose(compute_metric("rmse", truth, 3 * truth), 2 * truth.std(1))


@pytest.mark.parametrize("item_count", [40, 1001])
def test_tau_handles_ties_signed_zeros_infinities_masks_and_nan(item_count):
    rng = np.random.default_rng(0)
    values = np.float32([-np.inf, -2, -0.0, 0.0, 1, 3, np.inf])
    first, second = rng.choice(values, (2, item_count))
    mask = rng.random(item_count) < 0.7
    first[~mask] = np.nan
    expected = kendalltau(first[mask], second[mask]).statistic
    assert compute_kendall_tau(first, second, mask) == pytest.approx(expected, abs=1e-6)
    assert compute_kendall_tau(second, -second, mask) == -1
    assert np.isnan(compute_kendall_tau(second, first, mask | True))
    assert np.isnan(compute_kendall_tau(second, np.ones_like(second), mask))
    assert np.isnan(METRICS["tau"](Truth(second), Summary(first, None)))


@pytest.mark.parametrize("item_count", [200_000, pytest.param(10**7, marks=pytest.mark.slow)])
def test_tau_is_accurate_when_pair_counts_exceed_int32(item_count):
    first, noise = np.random.default_rng(0).standard_normal((2, item_count), np.float32)
    for second in first + noise, np.float32(first + noise > 5):
        expected = kendalltau(first, second).statistic
        assert compute_kendall_tau(first, second) == pytest.approx(expected, rel=1e-6)


def create_estimate(**fields):
    return Estimate(*[None] * 10)._replace(**jax.tree.map(np.asarray, fields))


@pytest.mark.parametrize("seed", range(3))
def test_cutoff_metrics_equal_the_mean_over_all_ways_to_break_ties(seed):
    rng = np.random.default_rng(seed)
    true_score, score = rng.permutation(6).astype(float), rng.integers(0, 3, 6).astype(float)
    true_rank = rankdata(-true_score)
    ranks = np.array([rankdata(np.divide(x, 10) - score) for x in permutations(range(6))])
    arguments = Truth(true_score), create_estimate(score=score)
    expected_precision = ((ranks <= 2) & (true_rank <= 2)).sum(1).mean() / 2
    assert TopPrecision(2)(*arguments) == pytest.approx(expected_precision, abs=1e-6)
    assert TopPrecision(1 / 3)(*arguments) == pytest.approx(expected_precision, abs=1e-6)
    for top, bounds in (0.5, [3]), ([4, 1], [1, 4]):
        expected = np.mean(np.searchsorted(bounds, ranks) != np.searchsorted(bounds, true_rank))
        assert Misclassification(top)(*arguments) == pytest.approx(expected, abs=1e-6)


def test_interval_metrics_count_only_judged_items():
    truth = Truth(np.array([9.0, 3.0, 2.0, 1.0]))
    low, high = np.array([np.nan, 1, 3, 2]), np.array([np.nan, 2, 3, 3])
    estimate = create_estimate(rank_low=low, rank_high=high, judgements=np.array([0, 1, 1, 1]))
    assert METRICS["coverage"](truth, estimate) == pytest.approx(2 / 3)
    assert METRICS["width"](truth, estimate) == pytest.approx(5 / 3)
    assert np.isnan(METRICS["coverage"](truth, estimate._replace(rank_low=np.nan * low)))


def test_detection_is_the_mann_whitney_statistic_of_the_active_graders():
    rng = np.random.default_rng(0)
    kind, reliability = rng.integers(0, len(GRADER_KINDS), 40), rng.integers(0, 9, 40) / 2
    name = np.array(GRADER_KINDS)[kind]
    good, bad = reliability[name == "model"], reliability[~np.isin(name, ["model", "absent"])]
    expected = mannwhitneyu(good, bad).statistic / len(good) / len(bad)
    truth, detect = Truth(None, kind=kind), METRICS["detection"]
    assert detect(truth, create_estimate(reliability=reliability)) == pytest.approx(expected)
    assert np.isnan(detect(truth, create_estimate(reliability=np.nan * reliability)))


def test_bias_needs_a_true_value_and_is_nan_without_an_estimate():
    truth, estimate = Truth(None, params={"a": 1.0, "b": 1.0}), create_estimate(params={"a": 1.5})
    assert (Bias("a")(truth, estimate), Bias("a", 2.0)(truth, estimate)) == (0.5, -0.5)
    assert np.isnan(Bias("b")(truth, estimate))
    with pytest.raises(DataError, match="no parameter 'c'"):
        Bias("c")(truth, estimate)


@pytest.mark.parametrize("top", [0, -1, 1.5, np.nan, "best", []])
def test_invalid_cutoff_raises_data_error(top):
    with pytest.raises(DataError, match="top must be"):
        Misclassification(top)
