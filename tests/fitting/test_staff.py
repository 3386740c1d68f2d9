"""Staff marks, and the scale that they fix."""

import numpy as np
import pytest

from benchmarks.marks import measure_selection, read_classroom, read_rubric_totals
from jaxrank import Fit, Scores, fit
from tests.fitting.marked_class import get_biases, simulate_class, simulate_sections


def create_staff_marks(marks):
    return Scores(np.arange(len(marks)), marks, ["ta"] * len(marks))


def fit_with_staff(peers, marks, **options):
    return fit([peers, create_staff_marks(marks)], staff="ta", **options)


def has_note(result, text):
    return any(text in note for note in result.notes)


def compute_rmse(result, truth, marked_count):
    return np.sqrt(np.mean((result.mark - truth)[marked_count:] ** 2))


PEER_KINDS = pytest.mark.parametrize("peers", [2, 3], ids=["marks", "rankings"])


def test_staff_marks_calibrate_biased_peers():
    truth, bias, marks, _ = simulate_class(0)
    result = fit([marks, create_staff_marks(truth[:8])], staff=["ta"])
    assert abs(np.mean(result.mark - truth)) < 4
    estimated_bias = get_biases(result)
    assert estimated_bias.pop("ta") == 0
    assert np.mean(list(estimated_bias.values())) == pytest.approx(10 + bias.mean(), abs=4)
    assert (np.argsort(result.mark) == np.argsort(result.score)).all()


@pytest.mark.slow
@pytest.mark.parametrize("staff_mark_count", [3, 5, 15])
@PEER_KINDS
def test_mark_intervals_cover(peers, staff_mark_count):
    covered = []
    for seed in range(300):  # the errors within one class are correlated
        simulated = simulate_class(seed)
        low, high = fit(
            [simulated[peers], create_staff_marks(simulated[0][:staff_mark_count])], staff=["ta"]
        ).mark_interval(0.9)
        covered.append(((low <= simulated[0]) & (simulated[0] <= high))[staff_mark_count:])
    # Three marks cannot rule out a residual, which these classes lack.
    assert 0.87 <= np.mean(covered) <= (0.96 if staff_mark_count == 3 else 0.94)


def test_bands_outside_mark_range_have_zero_probability():
    bands = fit(create_staff_marks([0, 10, 5, 6]), staff=["ta"], mark_range=(0, 10)).grade_bands(
        {"A": 10.1, "B": 0, "C": -1}
    )
    np.testing.assert_array_equal([bands[name] for name in "ABC"], np.outer([0, 1, 0], np.ones(4)))


def test_reversed_staff_marks_are_noted():
    truth, *_, rankings = simulate_class(0)
    assert any(
        "run against" in note
        for note in fit([rankings, create_staff_marks(-truth[:8])], staff=["ta"]).notes
    )


@PEER_KINDS
@pytest.mark.parametrize(
    "marks",
    [
        [72],
        [0],
        [70, 70, 70],
        [0, 0],
        [0, 72, 80, 60, 66.3],
        [-1.5, 0.25, 2],
        [7e8, 9e8],
        [70.123] * 30,
    ],
)
def test_marked_items_get_the_staff_mark_and_ranks_follow_marks(peers, marks):
    result = fit_with_staff(simulate_class(0)[peers], marks)
    np.testing.assert_array_equal(result.mark[: len(marks)], marks)
    assert (np.diff(result.mark[result.order]) <= 0).all()
    assert len(np.unique(result.rank[: len(marks)])) == len(set(marks))
    assert len(np.unique(result.rank[len(marks) :])) == 60 - len(marks)
    assert np.isfinite([result.sd, *result.mark_interval(), *result.rank_interval()]).all()


@pytest.mark.parametrize("marks", [[70], [70, 70], [50, 80, 65, 62]])
def test_staff_marks_alone_are_kept(marks):
    result = fit(create_staff_marks(marks), staff=["ta"])
    np.testing.assert_array_equal(result.mark, marks)


def test_several_marks_for_one_item_give_their_mean():
    staff = Scores([0, 0, 0, 1], [50, 53, 61, 70], ["a", "b", "c", "a"])
    result = fit([simulate_class(0)[2], staff], staff=["a", "b", "c"])
    np.testing.assert_allclose(result.mark[:2], [164 / 3, 70], rtol=1e-12)


def test_one_mark_shifts_the_peers_marks_or_assumes_a_spread():
    _, _, marks, rankings = simulate_class(0)
    peer_mark = fit(marks).mark
    shift = (fit_with_staff(marks, [peer_mark[0] - 8]).mark - peer_mark)[1:]
    assert -8 < shift.mean() < -4
    assert shift.std() < 0.15 * peer_mark.std()
    assert has_note(fit_with_staff(rankings, [70]), "assumed, not measured")


@PEER_KINDS
@pytest.mark.parametrize("mistyped", [6, 6.5, 650, 0])
def test_mistyped_mark_is_named_and_hardly_moves_the_others(peers, mistyped):
    errors = []
    for seed in range(5):
        simulated = simulate_class(seed)
        truth, index = simulated[0], np.abs(simulated[0] - 65).argmin()
        item = np.append(index, np.setdiff1d(range(5), index)[:4])
        correct, wrong = (
            fit([simulated[peers], Scores(item, [x, *truth[item[1:]]], ["ta"] * 5)], staff="ta")
            for x in (65, mistyped)
        )
        assert wrong.mark[index] == mistyped
        assert has_note(wrong, f"1 staff mark that may be mistyped: {mistyped} for {index} ")
        assert not has_note(correct, "mistyped")
        errors.append([np.mean(np.delete(x.mark - truth, item) ** 2) for x in (correct, wrong)])
    correct_error, wrong_error = np.sqrt(errors).mean(0)
    assert wrong_error <= 1.4 * correct_error


def test_peers_who_give_one_mark_leave_the_spread_to_staff():
    marks = simulate_class(0)[2]
    result = fit_with_staff(Scores(marks.item, 0 * marks.score + 7, marks.grader), [3, 7, 8, 9, 5])
    low, high = result.mark_interval()
    assert low[5:].max() < 5 < 8 < high[5:].min()
    assert not has_note(result, "mistyped")


def test_staff_bias_and_noise_are_learned_from_repeated_marks():
    truth, _, marks, _ = simulate_class(0)
    item, bias = np.arange(15).repeat(2), np.tile([-4, 4], 15)
    for noise_sd in (0.5, 4):
        mark = truth[item] + bias + np.random.default_rng(0).normal(0, noise_sd, 30)
        result = fit([marks, Scores(item, mark, ["a", "b"] * 15)], staff=["a", "b"])
        sample_sd = np.std(mark[::2] - mark[1::2], ddof=1) / np.sqrt(2)
        assert result.params["staff_noise_sd"] == pytest.approx(sample_sd, rel=0.2)
        assert get_biases(result)["b"] == pytest.approx(4, abs=noise_sd / 2)


def test_intervals_widen_when_staff_value_something_else():
    truth, _, marks, _ = simulate_class(0)
    truth = truth + np.random.default_rng(0).normal(0, 8, 60)
    result = fit_with_staff(marks, truth[:30])
    assert result.params["staff_residual_sd"] == pytest.approx(8, rel=0.35)
    low, high = result.mark_interval()
    assert np.mean(((low <= truth) & (truth <= high))[30:]) >= 0.8


@pytest.mark.parametrize(
    ("peer_maximum", "staff_maximum"), [(100, 20), (100, 10), (100, 25), (20, 100), (10, 50)]
)
def test_scales_of_peers_and_staff_are_separate(peer_maximum, staff_maximum):
    truth, _, marks, _ = simulate_class(0)
    truth = (truth + 15).clip(max=100) * staff_maximum / 100
    peers = Scores(marks.item, marks.score.clip(max=100) * peer_maximum / 100, marks.grader)
    result = fit_with_staff(peers, truth[:5])
    assert result.params["shared_scale_probability"] < 0.01
    assert compute_rmse(result, truth, 5) < 0.07 * staff_maximum
    assert result.params["highest_mark"] in (staff_maximum, np.inf)
    assert has_note(result, "mark_range")
    stated = fit_with_staff(peers, truth[:5], mark_range=(0, staff_maximum))
    assert stated.mark_interval()[1].max() == staff_maximum
    assert not has_note(stated, "mark_range")


def test_conventional_maximum_is_not_assumed_if_many_marks_exceed_it():
    truth, *_, rankings = simulate_class(0)
    weakest = np.argsort(truth)[:20:4]
    staff = Scores(weakest, truth[weakest] * 20 / truth[weakest].max(), ["ta"] * 5)
    result = fit([rankings, staff], staff="ta")
    assert result.params["highest_mark"] == np.inf
    assert has_note(result, "top of the scale is unknown")


@pytest.mark.slow
@pytest.mark.parametrize("has_marks", [False, True])
@pytest.mark.parametrize(("size", "link_count"), [(60, 0), (60, 1), (60, 10), (1100, 1)])
def test_five_staff_marks_in_each_section_recover_the_gap(size, link_count, has_marks):
    gaps, item = [], np.r_[:5, size : size + 5]
    for seed in range(20):
        truth, peers = simulate_sections(seed, link_count, has_marks, size)
        result = fit([peers, Scores(item, truth[item], ["ta"] * 10)], staff="ta")
        gaps.append([x[size:].mean() - x[:size].mean() for x in (result.mark, truth)])
    estimated_gap, true_gap = np.mean(gaps, 0)
    assert 0.8 <= estimated_gap / true_gap <= 1.2


@pytest.mark.slow
@pytest.mark.parametrize("read_assignments", [read_classroom, read_rubric_totals])
def test_five_random_staff_marks_beat_the_shifted_mean(real_data, read_assignments):
    result = measure_selection(read_assignments(real_data), 5, draw_count=20)
    assert result["rmse"] <= result["rmse of the shifted mean"]
    assert result["coverage"] >= 0.85


def append_absentee_zeros(marks, count):
    """Return staff marks for the first items, and zeros for `count` items that no peer judged."""
    item = np.r_[: len(marks), 60 : 60 + count]
    return Scores(item, np.r_[marks, np.zeros(count)], ["ta"] * len(item))


@PEER_KINDS
@pytest.mark.parametrize(("marked_count", "zero_count"), [(1, 1), (1, 3), (4, 4)])
def test_marks_of_items_without_peer_judgements_do_not_calibrate(peers, marked_count, zero_count):
    simulated = simulate_class(0)
    marks = simulated[0][:marked_count].round()
    expected = fit_with_staff(simulated[peers], marks, mark_range=(0, 100))
    staff = append_absentee_zeros(marks, zero_count)
    result = fit([simulated[peers], staff], staff="ta", mark_range=(0, 100))
    np.testing.assert_allclose(result.mark[:60], expected.mark, atol=0.1)
    np.testing.assert_array_equal(result.mark[60:], 0)
    assert set(result.order[60:]) == set(range(60, 60 + zero_count))
    assert len(set(result.rank[60:])) == 1
    assert np.isfinite([result.sd, *result.mark_interval(), *result.rank_interval()]).all()
    assert not has_note(result, "mistyped")


@pytest.mark.parametrize("mark_range", [None, (0, 100)])
def test_peers_scale_is_kept_if_staff_marked_no_item_that_peers_judged(mark_range):
    marks = simulate_class(0)[2]
    marks = Scores(marks.item, marks.score.clip(0, 100), marks.grader)
    result = fit([marks, append_absentee_zeros([], 1)], staff="ta", mark_range=mark_range)
    np.testing.assert_allclose(result.mark, [*fit(marks).mark, 0], atol=0.01)
    assert result.order[-1] == 60
    assert result.mark_source == "peers"
    assert np.isfinite([result.sd, *result.mark_interval(), *result.rank_interval()]).all()
    assert has_note(result, "on the peers' scale")


@pytest.mark.parametrize("item_marks", [[0], [0, 0, 62, 70]])
def test_absentee_zeros_do_not_set_the_level_of_a_ranked_class(item_marks):
    staff = Scores(60 + np.arange(len(item_marks)), item_marks, ["ta"] * len(item_marks))
    result = fit([simulate_class(0)[3], staff], staff="ta", mark_range=(0, 100))
    np.testing.assert_array_equal(result.mark[60:], item_marks)
    assert 60 < result.mark[:60].mean() < 75
    assert has_note(result, "assumes that those items are typical")


@pytest.mark.parametrize(
    ("marks", "mark_range"), [([0], None), ([0, 0], None), ([0], (0, 100)), ([7], (0, 100))]
)
def test_outliers_are_named_without_a_correct_staff_mark(marks, mark_range):
    peers = simulate_class(0)[2]
    peers = Scores(peers.item, peers.score.clip(0, 100), peers.grader)
    peer_mark = fit(peers).mark
    item = np.argsort(peer_mark)[30 : 30 + len(marks)]
    result = fit(
        [peers, Scores(item, marks, ["ta"] * len(item))], staff="ta", mark_range=mark_range
    )
    np.testing.assert_array_equal(result.mark[item], marks)
    assert abs(np.delete(result.mark - peer_mark, item).mean()) < 1.5
    assert has_note(result, f"may be mistyped: {marks[0]} for")


@PEER_KINDS
def test_staff_outlier_does_not_change_the_inferred_range(peers, tmp_path):
    simulated = simulate_class(0)
    marks = simulated[2]
    judgements = {2: Scores(marks.item, marks.score.clip(0, 100), marks.grader), 3: simulated[3]}
    result = fit_with_staff(judgements[peers], simulated[0][:5].round() * [10, 1, 1, 1, 1])
    assert result.params["highest_mark"] == 100
    assert result.mark[0] > 100 >= result.mark_interval()[1][1:].max()
    result.save(tmp_path / "fit.npz")
    np.testing.assert_array_equal(Fit.load(tmp_path / "fit.npz").mark, result.mark)


@pytest.mark.parametrize(
    ("scale", "offset", "top", "isolated_mark", "expected"),
    [
        (1, 15, 100, 101, 100),
        (1, 15, 100, 850, 100),
        (0.6, 0, 100, 850, 100),  # marks do not accumulate at the top
        (0.025, 0, 2, 3, 2),
        (0.12, 0, 9, 10, 10),
    ],
)
def test_isolated_peer_mark_does_not_change_the_inferred_range(
    scale, offset, top, isolated_mark, expected
):
    marks = simulate_class(0)[2]
    score = (scale * marks.score + offset).round().clip(0, top)
    score[0] = isolated_mark
    result = fit(Scores(marks.item, score, marks.grader))
    assert result.params["highest_mark"] == expected
    assert has_note(result, "mark_range")
