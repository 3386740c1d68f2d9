import numpy as np
import pytest

import jaxrank
from jaxrank.assignment import pieces_to_mark
from jaxrank.report import appeals, write_feedback, write_report
from jaxrank.report.final_marks import FinalMarks, Override, round_marks
from jaxrank.report.findings import Findings
from jaxrank.report.page import render_report
from tests.reference.peer_marks import sample_marks

BANDS = {"A": 75, "B": 65, "C": 0}


@pytest.fixture(scope="module")
def marks():
    item, mark, grader = sample_marks(0, size=3)
    mark[60] = 5  # for item 21
    return jaxrank.Scores(item, mark, grader)


@pytest.fixture(scope="module")
def peer_fit(marks):
    return jaxrank.fit(marks)


def test_halves_round_up_despite_binary_error():
    assert round_marks(np.array([2.675, 1.005, 0.125]), 0.01).tolist() == [2.68, 1.01, 0.13]
    assert round_marks(np.array([68.5, 69.5, 69.49]), 1).tolist() == [69, 70, 69]
    assert round_marks(np.array([7.25, 7.24]), 0.5).tolist() == [7.5, 7]


def test_band_follows_the_rounded_or_overridden_mark(peer_fit):
    best = peer_fit.order[0]
    rows = FinalMarks(peer_fit, None, BANDS, {best: Override(0)}, rounding_step=5).by_item
    assert rows.band.tolist() == ["CBA"[int(mark >= 65) + int(mark >= 75)] for mark in rows.mark]
    assert (rows.mark[best], rows.band[best]) == (0, "C")


def test_rounding_stays_on_the_scale():
    rounded = round_marks(np.array([7.5, 7.4, 1.2, 9.4, np.nan]), 1, 1.1, 7.5)
    np.testing.assert_array_equal(rounded, [7.5, 7, 1.1, 9, np.nan])


@pytest.mark.parametrize(
    ("label", "kind", "expected"),
    [(3, "student", [3]), (3, "item", [5, 6]), (7, None, [7]), (3, None, None)],
)
def test_override_of_an_id_that_is_a_student_and_an_item(label, kind, expected, peer_fit):
    authors = {1: [1, 2], 2: [3, 4], 3: [5, 6], 7: [7]}
    final = FinalMarks(peer_fit, authors, overrides={label: Override(0, id_kind=kind)})
    if expected is None:
        with pytest.raises(jaxrank.DataError, match="both a student and an item"):
            final.check_overrides()
    else:
        assert final.by_student.student[final.by_student.mark == 0].tolist() == expected
        assert (final.by_item.mark[label] == 0) == (kind != "student")


@pytest.mark.parametrize("write", [write_report, write_feedback])
def test_total_of_criteria_is_refused(write, tmp_path):
    data = jaxrank.Scores([0, 1, 0, 1], [1, 2, 3, 4], criterion=["x", "x", "y", "y"])
    fit = jaxrank.fit(data, jaxrank.Median())
    with pytest.raises(jaxrank.DataError, match=r"fit.criteria\[label\]"):
        write(fit, data.split_criteria()["x"], tmp_path / "output")


def test_report_leads_with_the_marks(peer_fit):
    findings = Findings(peer_fit, peer_fit.data, FinalMarks(peer_fit, bands=BANDS))
    answers = findings.answer_questions()
    band = peer_fit.assign_bands(BANDS)
    assert findings.marks.count_bands() == [(name, (band == name).sum()) for name in "ABC"]
    probabilities = peer_fit.grade_bands(BANDS)
    borderline = {item for item, name in enumerate(band) if probabilities[name][item] < 2 / 3}
    assert answers["Which marks are borderline?"].total_count == len(borderline) > 0
    assert {item for item, _ in answers["Which marks are borderline?"].examples} <= borderline
    assert [item for item, _ in answers["Where did the peers disagree?"].examples] == [21]
    suggested = [item for item, _ in answers["What should staff grade next?"].examples]
    assert suggested == pieces_to_mark(peer_fit).tolist()
    page = render_report({"": findings}, "")
    assert page.index("Median: ") < page.index("How far can these marks be trusted?")


def test_staff_are_compared_with_peers_and_not_asked_to_mark_an_item_again(marks):
    items = np.arange(5)
    peer_mean = np.array([marks.score[marks.item == item].mean() for item in items])
    fit = jaxrank.fit([marks, jaxrank.Scores(items, peer_mean - 10, [99] * 5)], staff=[99])
    answers = Findings(fit, fit.data).answer_questions()
    comparison = answers["How do staff and peers compare?"]
    assert f"gave {peer_mean.mean() - 10:.4g} on average, and peers {peer_mean.mean():.4g}" in (
        comparison.answer
    )
    assert "correlation is 1.00" in comparison.detail
    suggested = {item for item, _ in answers["What should staff grade next?"].examples}
    assert len(suggested - set(items)) == 5


def test_appeal_in_the_report_equals_explain(peer_fit):
    listed = appeals.create_appeals({"": Findings(peer_fit, peer_fit.data)}, {})[""]
    expected = peer_fit.explain(21)
    assert [appeal.item for appeal in listed] == peer_fit.items.tolist()
    assert listed[21].columns["moved it by"] == [f"{x:+z.2f}" for x in expected["influence"]]
    assert listed[21].plain_mean == expected["plain_mean"][0]


def test_large_class_lists_only_the_items_that_were_explained(peer_fit, monkeypatch):
    monkeypatch.setattr(appeals, "MAX_LISTED_ENTRY_COUNT", 10)
    table = {name: column.to_numpy() for name, column in peer_fit.explain(21).items()}
    listed = appeals.create_appeals({"": Findings(peer_fit, peer_fit.data)}, {"": {21: table}})
    assert [appeal.item for appeal in listed[""]] == [21]
