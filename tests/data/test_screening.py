"""Copies, resubmissions and self-assessments."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxrank import Comparisons, DataError, Rankings, Scores
from jaxrank.data import chunks, ordering
from jaxrank.data.duplicates import keep_resubmissions
from jaxrank.data.screening import screen_judgements

WINNER, LOSER = np.triu_indices(6, 1)
JUDGE = np.array(["ann", "bob", "cat"])[np.arange(15) % 3]


def list_rankings(data):
    """Return each row's grader and its tie groups."""
    rows = []
    for grader, start, length in zip(data.grader, data.start, data.length, strict=True):
        entries = slice(start, start + length)
        labels, level = data.items[data.item[entries]], data.get_tie_group_indices()[entries]
        groups = [set(labels[level == index]) for index in range(level.max() + 1)]
        rows.append((data.graders[grader], groups))
    return rows


def count_rows(data, *arguments):
    return sum(map(len, screen_judgements(data, *arguments).parts))


@pytest.mark.parametrize(
    ("ids", "is_dropped"),
    [
        (["s07", "s08", "s09"], True),
        (["ann", "bob", "cat"], True),
        ([20271234, 20271235, 20279999], True),
        (["20271234", "20271235", "20279999"], True),
        ([0, 1, 2], False),
        (["7", "8", "101"], False),
        (["A", "B", "C"], False),
    ],
)
def test_equal_ids_are_one_person_unless_they_are_serial(ids, is_dropped):
    data = Scores([ids[0], ids[1], ids[2], ids[0]], [10, 5, 6, 4], [ids[0], ids[0], ids[1], ids[2]])
    pool = screen_judgements(data)
    (note,) = pool.screening.notes
    assert pool.scores.score.tolist() == [10, 5, 6, 4][is_dropped:]
    assert note.startswith("Left out 1 self-assessment" if is_dropped else "Kept 1 mark")
    assert (count_rows(data, "same"), count_rows(data, "none")) == (3, 4)


def test_one_coincidence_of_database_keys_is_kept():
    assert count_rows(Scores([52311, 60001, 60002], [1, 2, 3], [52311, 41001, 41002])) == 3


def test_team_members_lose_only_judgements_of_their_team():
    teams = {"red": ["ann", "bob"], "blue": ["cat", "ann"], "green": "dan"}
    pairs = Comparisons(["red", "blue", "blue"], ["green"] * 3, ["bob", "bob", "ann"])
    orders = [["red", "blue", "green"], ["red", {"blue", "green"}], ["green", "red", "blue"]]
    pool = screen_judgements([pairs, Rankings(orders, ["cat", "bob", "ann"])], teams)
    assert pool.comparisons.source_row.tolist() == [1]
    assert list_rankings(pool.rankings) == [("cat", [{"red"}, {"green"}])]


def test_authors_who_do_not_grade_are_noted_and_only_self_assessments_raise():
    pool = screen_judgements(Scores(["x", "y"], [1, 2], ["ta", "ta"]), "same")
    assert pool.screening.notes[0].startswith("No grader is the author")
    with pytest.raises(DataError, match=r'no judgements are left.*authors="none"'):
        screen_judgements(Scores(["s1", "s2"], [1, 2], ["s1", "s2"]))


@given(
    st.lists(
        st.tuples(st.integers(0, 2), st.lists(st.integers(0, 4), min_size=2, unique=True)),
        min_size=1,
        max_size=15,
    )
)
def test_rankings_match_a_direct_implementation(rows):
    def keep_latest(rows):
        keys = [(grader, frozenset(order)) for grader, order in rows]
        return [
            row for i, row in enumerate(rows) if len(row[1]) == 2 or keys[i] not in keys[i + 1 :]
        ]

    rows = [*rows, (9, [0, 1])]
    without_own = [(g, [item for item in order if item != g]) for g, order in keep_latest(rows)]
    expected = keep_latest([row for row in without_own if len(row[1]) > 1])
    graders, orders = zip(*rows, strict=True)
    actual = list_rankings(screen_judgements(Rankings(orders, graders), "same").rankings)
    assert actual == [(grader, [{item} for item in order]) for grader, order in expected]


@pytest.mark.parametrize("chunk_size", [100, chunks.CHUNK_SIZE])
def test_marks_match_pandas(chunk_size, monkeypatch):
    for module in (chunks, ordering):
        monkeypatch.setattr(module, "CHUNK_SIZE", chunk_size)
    grader, item, score = np.random.default_rng(0).integers(30, size=(3, 900))
    frame = pd.DataFrame({"grader": grader, "item": item})
    expected = frame.drop_duplicates(keep="last").query("grader != item").index
    marks = screen_judgements(Scores.from_indices(item, score, grader), "same").scores
    assert marks.source_row.tolist() == expected.tolist()
    pairs = screen_judgements(Comparisons.from_indices(item, score, grader), "same").comparisons
    is_kept = (item != score) & (item != grader) & (score != grader)
    assert pairs.source_row.tolist() == np.flatnonzero(is_kept).tolist()


def test_sets_with_equal_sums_are_not_resubmissions():
    first, second = np.triu_indices(400, 1)
    orders = np.stack([first, second, 2000 - first - second], axis=1)
    assert count_rows(Rankings.from_indices(orders, np.full(len(orders), 3000))) == len(orders)


@pytest.mark.parametrize("copy_count", [2, 3])
def test_copies_of_comparisons_count_once_in_any_order(copy_count):
    rows = np.append(np.arange(15), 0)  # One pair was met twice.
    shuffled = np.random.default_rng(0).permutation(np.tile(rows, copy_count))
    expected = Comparisons(WINNER[rows], LOSER[rows], JUDGE[rows])
    pool = screen_judgements(Comparisons(WINNER[shuffled], LOSER[shuffled], JUDGE[shuffled]))
    assert count_rows(expected) == 16
    for name in ("winner", "loser", "grader"):
        np.testing.assert_equal(
            getattr(pool.canonical.comparisons, name), getattr(expected.canonical, name)
        )
    assert f"Left out {16 * (copy_count - 1)} comparisons" in pool.screening.notes[0]


@pytest.mark.parametrize("grader", [JUDGE, None])
def test_data_passed_twice_counts_once(grader):
    first, second = (Comparisons(WINNER, LOSER, grader) for _ in range(2))
    assert count_rows([first, Comparisons(LOSER, WINNER, grader), second]) == 30


@pytest.mark.parametrize(
    "data",
    [
        Comparisons(["x"] * 6 + ["y"] * 4, ["y"] * 6 + ["x"] * 4, ["ann"] * 10),
        Comparisons(np.tile(WINNER, 2), np.tile(LOSER, 2)),
        Comparisons(np.tile(WINNER, 4), np.tile(LOSER, 4), np.tile(JUDGE, 4), weight=[0.25] * 60),
        Comparisons(np.tile(WINNER, 2), np.tile(LOSER, 2), np.tile(JUDGE, 2), weight=[1] * 30),
        Rankings([["x", "y"], ["y", "x"]], ["ann", "ann"]),
        Rankings([["x", "y", "z"]] * 2),
        Rankings([["x", "y", "z"]] * 4, ["ann"] * 4, weight=[0.25] * 4),
        Scores(["x", "x"], [1, 2]),
        Scores(["x", "x"], [1, 2], ["ann", "bob"]),
        keep_resubmissions(Scores(["x", "x"], [1, 2], ["ann", "ann"])),
    ],
)
def test_genuine_repeats_are_kept_without_a_copy(data):
    pool = screen_judgements(data)
    assert pool.parts == [data]
    assert not pool.screening.notes


def test_weighted_rows_are_kept_beside_unweighted_resubmissions():
    half = Rankings([["x", "y", "z"]], ["ann"], weight=[0.5])
    plain = Rankings([["x", "y", "z"], ["z", "y", "x"]], ["bob", "bob"])
    assert screen_judgements([half, half, plain]).rankings.weight.tolist() == [0.5, 0.5, 1]


def test_subsets_of_a_screened_pool_are_not_screened_again():
    pool = screen_judgements(Scores(["s1", "s2", "s3"], [1, 2, 3], ["s1"] * 3), "none")
    subset = pool.canonical.take([np.ones(3, bool)])
    assert (count_rows(subset), count_rows(subset, None, ["late"])) == (3, 3)
    assert count_rows(subset, "same") == 2
