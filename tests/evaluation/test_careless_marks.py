"""Grader diagnostics on marks."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm

import jaxrank
from jaxrank import Scores, evaluation
from jaxrank.evaluation import mark_evidence
from jaxrank.evaluation.mark_evidence import MarkCheck
from jaxrank.io import read_groups
from tests.reference.peer_marks import sample_marks


@pytest.fixture(scope="module")
def fit():
    return jaxrank.fit(Scores(*sample_marks(0)), jaxrank.Median())


@pytest.mark.parametrize(
    ("corrupt", "expected_flags"),
    [
        (lambda mark: np.append(mark[:-1], 0), ["outlier"]),
        (lambda mark: np.append(mark[:-1], 10 * mark[-1]), ["outlier"]),
        (lambda mark: 0 * mark, ["off scale", "constant"]),
        (lambda mark: 0 * mark + 70, ["constant"]),
        (lambda mark: [91, 12, 77, 30, 48], ["random"]),
        (lambda mark: 100 - mark, ["reversed"]),
        (lambda mark: mark / 10, ["off scale"]),
    ],
)
def test_careless_grader_heads_the_flags_and_misfits(fit, corrupt, expected_flags):
    item, mark, grader = sample_marks(0)
    mark[:5] = corrupt(mark[:5])
    table = evaluation.flag_graders(data := Scores(item, mark, grader))
    assert table.flag[0] in expected_flags
    assert (table.p_random + table.p_reversed).idxmax() == 0
    assert (table.flag[1:] == "").all()
    assert evaluation.grader_misfit(fit, data).outfit[0] > 1.5


def test_wild_mark_is_named(fit):
    item, mark, grader = sample_marks(0, size=3)
    mark[1] = 0
    row = evaluation.flag_graders(data := Scores(item, mark, grader)).iloc[0]
    assert (row.outlier_item, row.outlier_mark) == (item[1], 0)
    assert row.expected_mark == pytest.approx(70, abs=8)
    assert evaluation.grader_misfit(fit, data).outfit.idxmax() == 0
    assert evaluation.item_misfit(fit, data).outfit.idxmax() == item[1]


@pytest.mark.parametrize("size", [2, 3, 5])
def test_zeros_for_a_blank_submission_are_not_flagged(size):
    item, mark, grader = sample_marks(1, size)
    table = evaluation.flag_graders(Scores(item, np.where(item == 20, 0, mark), grader))
    assert (table.flag == "").all()


def test_staff_marks_on_another_scale_are_not_compared():
    peers, staff = Scores(*sample_marks(0)), Scores([1, 2, 3], [11, 14, 17], [99] * 3)
    table = evaluation.flag_graders([peers, staff], staff=99)
    pd.testing.assert_frame_equal(table[:-1], evaluation.flag_graders(peers))
    assert table.flag.iloc[-1] == ""


def test_predictions_match_the_normal_posterior():
    """With normal values and noise, the leave-one-out mean is linear in the other marks."""
    rng = np.random.default_rng(0)
    value = 70 + 10 * norm.ppf((np.arange(500) + 0.5) / 500)
    item = np.arange(500).repeat(3)
    check = MarkCheck(marks := Scores(item, rng.normal(value[item], 5)).canonical)
    others = (np.bincount(marks.item, marks.score)[marks.item] - marks.score) / 2
    shrinkage = 100 / (100 + 25 / 2)
    mean, variance = check.predictions
    assert np.abs(mean - (70 + shrinkage * (others - 70))).mean() < 1
    assert variance.mean() == pytest.approx(25 + 100 * (1 - shrinkage), rel=0.25)


def test_result_depends_on_neither_row_order_nor_units_nor_chunks(monkeypatch):
    item, mark, grader = sample_marks(2)
    expected = evaluation.flag_graders(Scores(item, mark, grader))
    monkeypatch.setattr(mark_evidence, "_CHUNK_ROW_COUNT", 64)
    actual = evaluation.flag_graders(Scores(item[::-1], 1024 + mark[::-1] / 8, grader[::-1]))
    pd.testing.assert_frame_equal(actual, expected)


@pytest.mark.parametrize("marks", [[5, 5, 5, 5], [0, 1, 1, 1], [1e-9, 0, 1e12, -3]])
@pytest.mark.parametrize("items", ["wxyz", "xyxy", "xxxx"])
def test_tiny_classes_give_finite_probabilities(marks, items):
    table = evaluation.flag_graders(Scores(list(items), marks, list("aabb")))
    assert np.isfinite([*table.p_random, *table.p_reversed, table.attrs["power"]]).all()


@pytest.mark.slow
def test_power_predicts_the_detection_of_random_rankers():
    misfits = jaxrank.simulation.Misfits(random=0.08)
    simulated = jaxrank.simulate(1000, jaxrank.BayesRank(3.0), reviews=10, misfits=misfits)
    table = evaluation.flag_graders(simulated.data)
    detected = (table.flag[simulated.kind == "random"] != "").mean()
    assert table.attrs["power"] == pytest.approx(detected, abs=0.15)


@pytest.mark.slow
def test_few_graders_of_clean_classes_are_flagged():
    flags = [evaluation.flag_graders(Scores(*sample_marks(seed))).flag for seed in range(20)]
    assert np.mean(np.array(flags) != "") < 0.005


@pytest.mark.slow
def test_few_real_graders_are_flagged(real_data):
    classes = read_groups(real_data / "scpa-classroom" / "scores.csv", "assignment")
    flags = pd.concat(evaluation.flag_graders(data).flag for data in classes.values())
    assert (flags != "").mean() < 0.02
    tutors = jaxrank.read(real_data / "rubric-marks" / "tutor_marks.csv", score="total")
    assert (evaluation.flag_graders(tutors).flag == "").all()
