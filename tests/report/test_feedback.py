import html
from itertools import permutations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxrank import Comparisons, DataError, Fit, Rankings, Scores
from jaxrank import fit as fit_judgements
from jaxrank.data import Pool
from jaxrank.report import write_feedback, write_report
from jaxrank.report.outcomes import count_pairwise_outcomes
from jaxrank.report.page_files import create_file_names
from tests.fitting.marked_class import simulate_class


def test_page_shows_rank_and_names_no_other_person(fit, data, tmp_path):
    paths = write_feedback(fit, data, tmp_path / "pages")
    assert sorted(paths.values()) == sorted(path for path in tmp_path.rglob("*") if path.is_file())
    wins, _, losses = count_pairwise_outcomes(Pool.of(data, ["late"]))
    for index, item in enumerate(fit.items):
        page = paths[item].read_text("utf-8")
        assert "grader-" not in page
        assert not any(
            other in page
            for other in fit.items
            if other != item and other.startswith(("piece", "=", "<"))
        )
        if item == "late":
            assert "no place yet" in page
        else:
            assert f"Place {fit.rank[index]:.0f} of 30" in page
            for word, count in (("above", wins[index]), ("below", losses[index])):
                assert f"{word} <b>{'once' if count == 1 else f'{count:.0f} times'}</b>" in page


def test_each_team_member_gets_a_page_with_the_team_comments(fit, data, tmp_path):
    authors = {
        "item": ["piece-000010", "piece-000010", "piece-000011"],
        "author": ["s01", "s02", "s03"],
    }
    comments = {"piece-000010": ["z <script>", "a\nb"]}
    paths = write_feedback(fit, data, tmp_path, authors=authors, comments=comments)
    first, second, third = (paths[student].read_text("utf-8") for student in authors["author"])
    assert first.replace("s01", "s02") == second
    assert first.index("a<br>b") < first.index(html.escape("z <script>"))
    assert not any(text in first + third for text in ("s02", "piece-", "<script>"))
    assert "a<br>b" not in third


def test_outcome_counts_of_comparisons_and_marks():
    pairs = Comparisons(["a", "a", "b"], ["b", "c", "c"], tie=[0, 0, 1], weight=[2, 1, 1])
    np.testing.assert_array_equal(
        count_pairwise_outcomes(Pool.of(pairs)), [[3, 0, 0], [0, 1, 1], [0, 2, 1]]
    )
    marks = Scores(["a", "b", "c", "a"], [9, 5, 5, 1], ["g", "g", "g", "h"])
    np.testing.assert_array_equal(
        count_pairwise_outcomes(Pool.of(marks)), [[2, 0, 0], [0, 1, 1], [0, 1, 1]]
    )


@given(
    st.lists(
        st.lists(st.integers(0, 2), min_size=4, max_size=4).filter(lambda row: len(set(row)) > 1),
        min_size=1,
    )
)
def test_outcome_counts_of_rankings_match_brute_force(tie_groups):
    orders = [
        [{item for item in range(4) if row[item] == tie_group} for tie_group in sorted(set(row))]
        for row in tie_groups
    ]
    expected = np.zeros((3, 4))
    for row in tie_groups:
        for item, other in permutations(range(4), 2):
            expected[1 + np.sign(row[item] - row[other]), item] += 1
    np.testing.assert_array_equal(count_pairwise_outcomes(Pool.of(Rankings(orders))), expected)


def test_safe_ids_are_used_as_file_names():
    ids = ["007", "7", "Zoë Lee", "a.b@c.edu", 12]
    assert create_file_names(ids) == [f"{name}.html" for name in ids]


def test_ascii_file_system_gets_a_valid_name(monkeypatch):
    monkeypatch.setattr("sys.getfilesystemencoding", lambda: "ascii")
    assert create_file_names(["Zoë"])[0].startswith("Zo_~")


@given(
    st.sets(
        st.text("aA./\\: \x00é", min_size=1, max_size=4)
        | st.sampled_from(["CON", "nul.x", "é" * 300])
    )
)
def test_any_ids_get_safe_distinct_file_names(ids):
    names = create_file_names(list(ids))
    assert len({name.casefold() for name in names}) == len(ids)
    for name in names:
        assert not set(name) & set("/\\:\x00")
        assert len(name.encode()) < 255
        assert name.split(".")[0].lower() not in ("", "con", "nul")


def test_authors_may_be_a_mapping(fit, data, tmp_path):
    assert set(
        write_feedback(fit, data, tmp_path, authors={"piece-000010": ["x", "y"], "con": "z"})
    ) == set("xyz")


@pytest.mark.parametrize(
    ("comments", "message"), [({"typo": ["Good."]}, "'typo'"), ({"con": "Good."}, "as a list")]
)
def test_invalid_comments_raise(comments, message, fit, data, tmp_path):
    with pytest.raises(DataError, match=message):
        write_feedback(fit, data, tmp_path, comments=comments)


def test_pages_are_independent_of_row_order(fit, data, tmp_path):
    pages = []
    for step in (1, -1):
        reordered = data.take(np.arange(len(data))[::step])
        options = {"comments": {"con": ["a", "b"][::step]}, "overwrite": True}
        paths = write_feedback(fit, reordered, tmp_path, **options)
        pages.append([(path.name, path.read_text("utf-8")) for path in paths.values()])
    assert pages[0] == pages[1]


@pytest.mark.parametrize("source", ["peers", "staff"])
def test_pages_say_whose_mark_an_interval_is_for(source, tmp_path):
    truth, _, marks, _ = simulate_class(0)
    data = [marks] + [Scores(np.arange(8), truth[:8], ["ta"] * 8)] * (source == "staff")
    fit_judgements(data, staff=["ta"] if source == "staff" else None).save(tmp_path / "fit.npz")
    result = Fit.load(tmp_path / "fit.npz")
    assert result.mark_source == source
    page = write_feedback(result, data, tmp_path)[20].read_text("utf-8")
    assert ("classmates would give" in page) == (source == "peers")
    assert ("staff would give" in page) == (source == "staff")
    write_report(result, data, tmp_path / "report.html")
    report = (tmp_path / "report.html").read_text("utf-8")
    assert ("peers would give" in report) == (source == "peers")
    assert ("staff would give" in report) == (source == "staff")


def test_page_can_omit_the_rank(fit, data, tmp_path):
    for path in write_feedback(fit, data, tmp_path, show_rank=False).values():
        page = path.read_text("utf-8")
        assert not any(text in page for text in ("Place ", "true place", 'class="dot"'))


def test_page_has_the_warning_of_the_report(fit, data, tmp_path):
    noise = Rankings.from_indices(
        np.random.default_rng(0).random((30, 30)).argsort(1)[:, :5], np.arange(30)
    )
    uncertain_page = write_feedback(fit_judgements(noise), noise, tmp_path / "noise")[0]
    assert "Too uncertain to mark from" in uncertain_page.read_text("utf-8")
    assert "provisional" not in write_feedback(fit, data, tmp_path)["con"].read_text("utf-8")
