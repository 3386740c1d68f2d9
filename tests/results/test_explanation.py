import numpy as np
import pytest

import jaxrank
from jaxrank import Comparisons, DataError, Fit, Rankings, Scores
from jaxrank.evaluation.influence import estimate_results_without
from jaxrank.results.explanation import JudgementEntries, get_results
from tests.reference.peer_marks import sample_marks

ITEM, MARK, GRADER = sample_marks(0, size=3)


def test_influence_of_each_mark_equals_a_fit_without_it():
    options = {"mark_range": (0, 100), "staff": [99]}
    staff_marks = Scores([0, 1, 2], [50, 45, 70], [99] * 3)
    fit = jaxrank.fit([Scores(ITEM, MARK, GRADER), staff_marks], **options)
    table, graders = fit.explain(21), fit.grader_table()
    assert sorted(table["mark"]) == sorted(MARK[ITEM == 21])
    assert table["plain_mean"][0] == pytest.approx(MARK[ITEM == 21].mean())
    np.testing.assert_allclose(table["weight"], table["reliability"] / table["reliability"].sum())
    for row in table.itertuples():
        is_kept = (ITEM != 21) | (row.grader != GRADER)
        peer_marks = Scores(ITEM[is_kept], MARK[is_kept], GRADER[is_kept])
        expected = fit.mark[21] - jaxrank.fit([peer_marks, staff_marks], **options).mark[21]
        assert row.influence == pytest.approx(expected, abs=1e-3)
        assert row.bias == graders["bias"][graders["grader"] == row.grader]

    staff_marked = fit.explain(0)
    assert staff_marked["weight"].tolist() == staff_marked["is_staff_mark"].tolist()
    assert staff_marked["influence"][~staff_marked["is_staff_mark"]].tolist() == [0, 0, 0]


def test_comparisons_and_rankings_are_described_and_refitted():
    pairs = [("a", "b"), ("c", "a"), ("b", "c")]
    rankings = Rankings([["b", {"a", "c"}]])
    model = jaxrank.BTL(prior_sd=1.0)
    fit = jaxrank.fit([Comparisons(*zip(*pairs, strict=True)), rankings], model)
    influence = fit.explain("a").set_index("judgement")["influence"]
    assert set(influence.index) == {"above b", "below c", "ranked joint 2 of 3: b > a = c"}
    without_win = jaxrank.fit([Comparisons(*zip(*pairs[1:], strict=True)), rankings], model)
    assert influence["above b"] == pytest.approx(fit.score[0] - without_win.score[0], abs=1e-4)
    assert influence["above b"] > 0 > influence["below c"]


def test_sole_mark_unjudged_item_unknown_item_and_loaded_fit(tmp_path):
    fit = jaxrank.fit(Scores([*ITEM, 40], [*MARK, 70], [*GRADER, 0]), items=[41])
    assert fit.explain(40)["influence"].isna().tolist() == [True]
    assert fit.explain(41).empty
    with pytest.raises(DataError, match="no item is labelled 42"):
        fit.explain(42)
    fit.save(tmp_path / "fit.npz")
    with pytest.raises(DataError, match="no judgements to explain"):
        Fit.load(tmp_path / "fit.npz").explain(0)


@pytest.mark.parametrize("kind", ["marks", "rankings"])
def test_grouped_refits_approximate_single_refits(kind):
    data = Scores(ITEM, MARK, GRADER) if kind == "marks" else jaxrank.simulate(60).data
    fit = jaxrank.fit(data)
    entries = JudgementEntries(fit, fit.data, np.arange(len(fit.items)))
    exact = entries.measure_without(entries.row)
    error = estimate_results_without(entries) - exact
    assert np.linalg.norm(error) < 0.2 * np.linalg.norm(get_results(fit)[entries.item] - exact)
