"""Marks, alone and with rankings."""

import numpy as np
import pandas as pd
import pytest

from jaxrank import Fit, Scores, fit
from jaxrank.report.findings import create_item_table
from tests.fitting.marked_class import GRADER, ITEM_COUNT, get_biases, simulate_class


def create_design(rng, marks_per_item):
    """Return the item and the grader of each mark. Every student gives and gets as many."""
    grader = np.repeat(np.arange(ITEM_COUNT), marks_per_item)
    distance = rng.choice(np.arange(1, ITEM_COUNT), marks_per_item, replace=False)
    return (grader + np.tile(distance, ITEM_COUNT)) % ITEM_COUNT, grader


def round_to_scale(latent, highest, step):
    return np.clip(step * np.round(latent / step) if step else latent, 0, highest)


def sample_errors(rng, grader, noise_sd):
    """Return each mark's bias plus noise. The bias sd is half of `noise_sd`."""
    bias, precision = rng.normal(0, 0.5, grader.max() + 1), rng.gamma(5, 0.2, grader.max() + 1)
    return noise_sd * (bias[grader] + rng.normal(size=len(grader)) / np.sqrt(precision[grader]))


def compute_rmse(estimate, expected):
    return np.sqrt(np.mean(np.square(estimate - expected)))


def test_biases_are_recovered_and_marks_beat_the_mean():
    truth, bias, marks, _ = simulate_class(0)
    result = fit(marks)
    unweighted = np.bincount(marks.item, marks.score) / 5
    assert np.std(result.mark - truth) < 0.85 * np.std(unweighted - truth)
    estimated_bias = pd.Series(get_biases(result))[result.graders].to_numpy()
    assert np.std(estimated_bias - bias) < 0.6 * np.std(bias)


def test_fit_is_invariant_to_mark_units():
    marks = simulate_class(0)[2]
    first, second = fit(marks), fit(Scores(marks.item, 1e9 + 1e-3 * marks.score, marks.grader))
    np.testing.assert_allclose(second.score, first.score, atol=1e-3)
    np.testing.assert_allclose((second.mark - 1e9) * 1e3, first.mark, atol=0.01)


def test_marks_and_rankings_together_beat_either():
    errors = []
    for seed in range(5):
        truth, _, marks, rankings = simulate_class(seed)
        errors.append(
            [
                1 - np.corrcoef(fit(x).score, truth)[0, 1] ** 2
                for x in ([marks, rankings], marks, rankings)
            ]
        )
    combined_error, *separate_errors = np.mean(errors, 0)
    assert combined_error < 0.75 * min(separate_errors)


def test_constant_mark_graders_get_below_median_reliability():
    marks = simulate_class(0, prior_sd=0.5)[2]
    is_constant = marks.grader < 15
    result = fit(Scores(marks.item, np.where(is_constant, 70, marks.score), marks.grader))
    assert result.converged
    assert result.reliability[:15].max() < np.median(result.reliability[15:])


@pytest.mark.parametrize(
    "value", [lambda item: 0 * item + 7, lambda item: item % 4, lambda item: GRADER % 3]
)
@pytest.mark.parametrize("grader", [GRADER, None])
def test_noiseless_marks_give_a_finite_fit(value, grader):
    item = simulate_class(0)[2].item
    result = fit(Scores(item, value(item), grader))
    assert result.converged
    assert np.isfinite([result.sd, *result.mark_interval()]).all()


def test_unanimous_zeros_are_believed_and_lone_zeros_are_not():
    grader = np.repeat(np.arange(ITEM_COUNT), 3)
    item = (grader + np.tile([1, 3, 7], ITEM_COUNT)) % ITEM_COUNT
    is_lone_zero = np.isin(item, [9, 33, 58]) & (item == grader + 1)
    result = fit(Scores(item, np.where((item == 0) | is_lone_zero, 0, 2), grader))
    assert result.mark[0] <= 0.5
    assert result.mark[[9, 33, 58]].min() > 1
    assert result.mark[1] > 1.9


@pytest.mark.parametrize("is_top", [False, True])
@pytest.mark.parametrize(
    ("highest", "step", "mean", "sd"),
    [(1, 1, 1.6, 0.1), (4, 1, 3, 0.5), (10, 0.5, 8, 1), (100, 1, 70, 7), (100, 1, 97, 1)],
)
@pytest.mark.parametrize("marks_per_item", [2, 3, 5])
def test_unanimous_extreme_marks_are_believed(marks_per_item, highest, step, mean, sd, is_top):
    rng = np.random.default_rng(0)
    item, grader = create_design(rng, marks_per_item)
    latent = rng.normal(mean, sd, ITEM_COUNT)[item] + sample_errors(rng, grader, sd)
    value = np.where(item == 0, 0, round_to_scale(latent, highest, step))
    result = fit(Scores(item, highest - value if is_top else value, grader))
    assert result.converged
    assert (highest - result.mark[0] if is_top else result.mark[0]) < 0.1 * highest


@pytest.mark.parametrize("outlier", ["blank item", "mistyped mark"])
def test_an_outlier_does_not_distort_the_other_items(outlier):
    rng = np.random.default_rng(0)
    item, grader = create_design(rng, 3)
    value = np.round(rng.normal(68, 8, ITEM_COUNT)[item] + sample_errors(rng, grader, 6))
    is_first_item = item == 0
    changed = np.where(is_first_item, 0, value)
    if outlier == "mistyped mark":
        changed = np.where(np.arange(len(item)) == is_first_item.argmax(), 10 * value, value)
    clean, result = (fit(Scores(item, x, grader)).mark for x in (value, changed))
    assert compute_rmse(result[1:], clean[1:]) < 0.1 * clean.std()
    assert result[0] == pytest.approx(0 if outlier == "blank item" else clean[0], abs=6)


def test_graders_who_give_only_full_marks_are_discounted():
    rng = np.random.default_rng(0)
    item, grader = create_design(rng, 4)
    truth = rng.normal(6, 1.5, ITEM_COUNT)
    value = round_to_scale(truth[item] + sample_errors(rng, grader, 1), 10, 1)
    value[grader < 15] = 10
    result = fit(Scores(item, value, grader))
    unweighted = np.bincount(item, value) / 4
    assert compute_rmse(result.mark, truth) < 0.6 * compute_rmse(unweighted, truth)
    assert min(get_biases(result)[index] for index in range(15)) > 2


@pytest.mark.parametrize("step", [0, 0.05])
@pytest.mark.parametrize(
    "student_count", [ITEM_COUNT, pytest.param(10_000, marks=pytest.mark.slow)]
)
def test_ep_converges_with_an_accurate_grader_who_marks_all(student_count, step):
    rng, everyone = np.random.default_rng(0), np.arange(student_count)
    truth, grader = rng.normal(7, 1, student_count), np.repeat(everyone, 3)
    item = (grader + np.tile([1, 7, 19], student_count)) % student_count
    by_peers = truth[item] + sample_errors(rng, grader, 1)
    value = np.append(by_peers, truth + rng.normal(0.3, 0.05, student_count))
    grader = np.append(grader, np.full(student_count, student_count))
    result = fit(Scores(np.append(item, everyone), round_to_scale(value, 10, step), grader))
    assert result.converged
    assert result.reliability.argmax() == student_count
    assert np.std(result.mark - truth) < 0.5 * np.std(np.bincount(item, by_peers) / 3 - truth)


@pytest.mark.parametrize("seed", range(40))
def test_any_scale_and_design_give_ordered_marks_within_the_scale(seed):
    rng = np.random.default_rng(seed)
    item, grader = create_design(rng, rng.choice([1, 2, 3, 4]))
    if seed % 4 == 0:
        item = rng.integers(ITEM_COUNT, size=len(item))
    elif seed % 4 == 1:
        item, grader = np.arange(ITEM_COUNT), np.zeros(ITEM_COUNT, int)
    quality = rng.choice([0, 0.05, 0.3]) * rng.standard_t(rng.choice([2, 50]), ITEM_COUNT)
    errors = sample_errors(rng, grader, rng.choice([0, 0.02, 0.2]))
    latent = rng.choice([0.1, 0.5, 0.8, 1]) + quality[item] + errors
    step = rng.choice([0, 0.01, 0.05, 0.25, 0.5, 1])
    value = round_to_scale(latent, 1, step)
    value[grader < rng.choice([0, 0, 20])] = 1
    origin, unit = rng.choice([0, -3, 1000]), rng.choice([1e-3, 2, 100, 1e6])
    # The marks themselves show the ends of a coarse scale.
    mark_range = (origin, origin + unit) if step < 0.05 else None
    result = fit(Scores(item, origin + unit * value, grader), mark_range=mark_range)
    assert result.converged
    low, high = result.mark_interval()
    ends = [np.full_like(low, x) for x in (origin, origin + unit)]
    assert (np.diff([ends[0], low, result.mark, high, ends[1]], axis=0) >= 0).all()
    assert (np.diff(result.mark[result.order]) <= 0).all()
    assert np.isfinite([result.score, result.sd]).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("highest", "step", "mean", "sd", "noise_sd"),
    [(1000, 0, 500, 15, 10), (100, 1, 70, 10, 7), (10, 1, 9.5, 2, 1.7), (1, 1, 0.8, 0.5, 0.35)],
)
def test_intervals_cover_the_mean_peer_mark(highest, step, mean, sd, noise_sd):
    rng, covered = np.random.default_rng(0), []
    population_errors = sample_errors(rng, np.arange(2000), noise_sd)
    population_errors = np.append(population_errors, -population_errors)
    for _ in range(150):
        (item, grader), latent = create_design(rng, 4), rng.normal(mean, sd, ITEM_COUNT)
        value = round_to_scale(latent[item] + sample_errors(rng, grader, noise_sd), highest, step)
        expected = round_to_scale(latent[:, None] + population_errors, highest, step).mean(1)
        low, high = fit(Scores(item, value, grader)).mark_interval(0.9)
        covered.append((low <= expected) & (expected <= high))
    assert 0.87 <= np.mean(covered) <= 0.94


def test_bands_agree_with_intervals_and_survive_saving(tmp_path):
    rng = np.random.default_rng(0)
    item, grader = create_design(rng, 3)
    latent = rng.normal(9, 2, ITEM_COUNT)[item] + sample_errors(rng, grader, 1.5)
    result = fit(Scores(item, round_to_scale(latent, 10, 1), grader))
    result.save(tmp_path / "fit.npz")
    loaded = Fit.load(tmp_path / "fit.npz")
    assert loaded.mark_source == result.mark_source == "peers"
    low, high = result.mark_interval(0.9)
    np.testing.assert_array_equal(loaded.mark_interval(0.9), [low, high])
    bands = loaded.grade_bands({"above": high[0], "within": low[0], "below": 0})
    np.testing.assert_allclose([x[0] for x in bands.values()], [0.05, 0.9, 0.05], atol=1e-5)


def simulate_marks(mean, sd, highest):
    """Return each item's four whole marks as the columns of `Scores`."""
    rng = np.random.default_rng(0)
    item, grader = create_design(rng, 4)
    latent = rng.normal(mean, sd, ITEM_COUNT)[item] + sample_errors(rng, grader, 0.4 * sd)
    return item, round_to_scale(latent, highest, 1), grader


@pytest.mark.parametrize(("mean", "sd", "highest"), [(3.5, 1, 5), (90, 12, 100)])
def test_unanimous_full_marks_are_in_the_band_at_the_ceiling(mean, sd, highest):
    item, value, grader = simulate_marks(mean, sd, highest)
    result = fit(Scores(item, value, grader))
    table = create_item_table(result, {"full": highest, "other": 0})
    is_unanimous = (np.bincount(item, value) == 4 * highest)[result.order]
    assert np.median(table["p_full"][is_unanimous]) > 0.5
    np.testing.assert_array_equal(table["band"] == "full", table["mark"] >= highest - 0.5)
    np.testing.assert_array_equal(table["band"] == "full", table["p_full"] >= 0.5)
    narrow_bands = result.grade_bands({"full": highest, "near": highest - 0.2, "other": 0})
    assert (narrow_bands["near"][result.order][is_unanimous] > 0).all()


def test_the_band_at_the_ceiling_is_reachable_with_continuous_marks():
    item, value, grader = simulate_marks(90, 12, 100)
    value = np.where(value < 100, value + np.random.default_rng(0).random(len(value)), 100)
    probability = fit(Scores(item, value, grader)).grade_bands({"full": 100, "other": 0})["full"]
    assert np.median(probability[np.bincount(item, value) == 400]) > 0.5


def test_a_staff_mark_determines_its_band(tmp_path):
    by_staff = Scores([0, 1], [70, 69], ["ta"] * 2)
    result = fit([Scores(*simulate_marks(60, 12, 100)), by_staff], staff="ta")
    result.save(tmp_path / "fit.npz")
    for source in (result, Fit.load(tmp_path / "fit.npz")):
        probability = source.grade_bands({"A": 70, "B": 0})["A"]
        np.testing.assert_array_equal(probability[:2], [1, 0])
        is_assigned = source.assign_bands({"A": 70, "B": 0}) == "A"
        np.testing.assert_array_equal(is_assigned, probability >= 0.5)


@pytest.mark.parametrize("mark_range", [(0, 10), (5, 10), (0, 8), (0, np.inf)])
def test_marks_are_censored_only_at_the_ends_of_mark_range(mark_range, tmp_path):
    item, value, grader = simulate_marks(6.5, 1, 8)
    result = fit(Scores(item, value.clip(5), grader), mark_range=mark_range)
    has_ends = [mark_range[0] == 5, mark_range[1] == 8]
    assert [result.params["has_mark_floor"], result.params["has_mark_ceiling"]] == has_ends
    low, high = result.mark_interval()
    assert [low.min() >= 5, high.max() <= 8] == has_ends
    result.save(tmp_path / "fit.npz")
    np.testing.assert_array_equal(Fit.load(tmp_path / "fit.npz").mark_interval(), [low, high])


@pytest.mark.parametrize("outlier", [101, 850])
def test_an_isolated_mark_above_the_ceiling_counts_as_the_ceiling(outlier):
    item, value, grader = simulate_marks(90, 12, 100)
    expected = fit(Scores(item, value, grader))
    result = fit(
        Scores(item, np.where(np.arange(len(item)) == value.argmax(), outlier, value), grader)
    )
    np.testing.assert_allclose(result.mark_interval(), expected.mark_interval(), rtol=1e-6)
    assert any(f"up to {outlier} as 100" in note for note in result.notes)


def test_a_rare_top_level_of_a_coarse_scale_is_not_clipped():
    item, value, grader = simulate_marks(4, 1, 4)
    value[value.argmax()] = 5
    result = fit(Scores(item, value, grader))
    assert result.params["highest_mark"] == 5


def test_real_classroom_marks_agree_with_the_teacher_as_well_as_their_mean(real_data):
    table, truth = (
        pd.read_csv(real_data / "scpa-classroom" / name) for name in ("scores.csv", "truth.csv")
    )
    gains, error_changes = [], []
    for name, rows in table.groupby("assignment"):
        result = fit(Scores(rows.item, rows.score, rows.grader))
        teacher = truth[truth.assignment == name].set_index("item").truth[result.items]
        mark, unweighted = pd.Series(result.mark, result.items), rows.groupby("item").score.mean()
        gains.append(teacher.corr(mark) - teacher.corr(unweighted))
        error_changes.append(compute_rmse(mark, teacher) - compute_rmse(unweighted, teacher))
    assert np.mean(gains) > -np.std(gains) / np.sqrt(len(gains))
    assert np.mean(error_changes) <= 0


def test_real_rubric_totals_agree_with_the_tutors(real_data):
    peers, tutors = (
        pd.read_csv(real_data / "rubric-marks" / f"{name}_marks.csv") for name in ("peer", "tutor")
    )
    result = fit(Scores(peers.item, peers.total, peers.grader))
    assert compute_rmse(result.mark, tutors.groupby("item").total.mean()[result.items]) <= 1.12
