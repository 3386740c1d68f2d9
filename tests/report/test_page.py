import base64
import html
import re
from itertools import pairwise

import numpy as np
import pytest
from matplotlib.figure import Figure

import jaxrank
from jaxrank.assignment import pieces_to_mark
from jaxrank.data import Pool
from jaxrank.evaluation import kendall_tau
from jaxrank.report import page, plot_rank_intervals, plot_reliability, write_report
from jaxrank.report.findings import Findings
from tests.reference.peer_marks import sample_marks


def test_findings_list_items_and_graders_to_check(fit, data):
    findings = Findings(fit, Pool.of(data)).answer_questions()
    assessment, underjudged, connectivity, graders, staff = findings.values()
    assert (assessment.severity, connectivity.severity) == ("good", "good")
    assert underjudged.examples[0] == ("late", "0")
    assert graders.examples == [("grader-000000", "reversed")]
    assert [label for label, _ in staff.examples] == pieces_to_mark(fit).tolist()


@pytest.mark.slow
def test_reported_concordance_matches_kendall_tau():
    simulated = jaxrank.simulate(2000, seed=0)
    fit = jaxrank.fit(simulated.data)
    detail = Findings(fit, Pool.of(simulated.data)).assess_ranking().detail
    stated = int(re.search(r"about (\d+)%", detail)[1])
    assert stated == pytest.approx(50 + 50 * kendall_tau(fit.score, simulated.score), abs=2)


def test_report_with_disconnected_items_and_no_uncertainty(tmp_path):
    data = jaxrank.Rankings([["a", "b", "c"], ["x", "y"]])
    fit = jaxrank.fit(data, jaxrank.RankAverage())
    findings = Findings(fit, Pool.of(data)).answer_questions()
    assessment, _, connectivity, graders, _ = findings.values()
    assert connectivity.examples == [("a", "group of 3"), ("x", "group of 2")]
    assert (assessment.answer, graders.answer) == (
        "This model cannot say.",
        "They could not be checked.",
    )
    write_report(fit, data, tmp_path / "report.html")
    text = (tmp_path / "report.html").read_text("utf-8")
    assert "linked group" in text
    assert "<img" not in text
    with pytest.raises(jaxrank.DataError, match="overwrite"):
        write_report(fit, data, tmp_path / "report.html")


def test_labels_are_escaped_and_page_has_no_external_urls(fit, data):
    text = page.render_report({"<i>": Findings(fit, Pool.of(data))}, "<u>")
    assert not re.search(r"<[biu]>|\x1b|https?:", text)
    assert text.count("</script>") == 1
    plot = html.unescape(base64.b64decode(re.search('base64,([^"]+)', text)[1]).decode())
    assert all(
        label in plot and label in html.unescape(text)
        for label in (r"$\frac$", "<b>x</b>", "名前", r"\x1b[2J")
    )


def test_long_table_is_truncated(fit, data, monkeypatch):
    monkeypatch.setattr(page, "MAX_TABLE_ROW_COUNT", 10)
    text = page.render_report({"": Findings(fit, Pool.of(data))}, "")
    assert text.count("<tr><td>") == 20
    assert "Showing 10 of 31" in text


def test_plots_draw_on_given_axes(fit):
    left, right = Figure().subplots(1, 2)
    assert plot_rank_intervals(fit, left) is left
    bars = np.round([bar.get_bbox().intervaly for bar in left.containers[0]])
    np.testing.assert_array_equal(bars.T, [end[fit.order[:30]] for end in fit.rank_interval(0.9)])
    assert sum(bar.get_height() for bar in plot_reliability(fit, right).patches) == 30


def test_bars_and_legend_fit_in_small_axes(fit):
    figure = Figure((8, 2), layout="constrained")
    panel = plot_rank_intervals(fit, figure.subplots(1, 4)[0])
    figure.draw_without_rendering()
    bars = [bar.get_window_extent() for bar in panel.containers[0]]
    assert all(left.x1 < right.x0 for left, right in pairwise(bars))
    assert panel.get_legend().get_window_extent().width < panel.bbox.width / 2


def test_data_with_unfitted_items_raises(fit, tmp_path):
    with pytest.raises(jaxrank.DataError, match="no fitted item is labelled 'x'"):
        write_report(fit, jaxrank.Comparisons(["x"], ["y"]), tmp_path / "report.html")


def test_wild_mark_heads_the_graders():
    item, mark, grader = sample_marks(0, size=3)
    mark[60] = 0
    data = jaxrank.Scores(item, mark, grader)
    findings = Findings(jaxrank.fit(data, jaxrank.Median()), Pool.of(data))
    ((label, remark),) = findings.check_graders().examples
    assert label == findings.grader_table["grader"][0] == 20
    assert remark.startswith("gave 21 0, where others suggest")
    assert remark in page.render_report({"": findings}, "")


@pytest.mark.parametrize(("size", "answer"), [(2, "cannot reliably"), (10, "Nobody stands out")])
def test_answer_without_flags_depends_on_the_power(size, answer):
    data = jaxrank.Scores(*sample_marks(0, size))
    findings = Findings(jaxrank.fit(data, jaxrank.Median()), Pool.of(data))
    assert answer in findings.check_graders().answer
