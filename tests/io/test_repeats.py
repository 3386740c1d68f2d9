"""Tables that hold copies, resubmissions or self-assessments."""

import pytest

from jaxrank import DataError
from jaxrank.data.screening import screen_judgements
from jaxrank.io import Export, read_groups

PAIRS = [f"g{index % 3},i{index},i{index + 1}" for index in range(9)]


@pytest.mark.parametrize(
    ("later", "earlier"),
    [
        ("2027-01-10T09:00:00Z", "2027-01-10T09:30:00+02:00"),
        ("10/01/2027 9:00", "25/12/2026 10:00"),
        ("1/10/2027 9:00", "12/25/2026 10:00"),
        ("1/4/2027 1:00:00 PM", "1/4/2027 9:00:00 AM"),
        ("2027/01/04 1:00:00 PM GMT+1", "2027/01/04 9:00:00 AM GMT+1"),
        ("2027/10/25 1:00:00 AM EST", "2027/09/30 9:00:00 AM EDT"),
        ("02.02.2027", "31.01.2027"),
        ("4 Feb 2027", "5 Jan 2027"),
        ("1800000000", "999999999"),
        ("2027-01-10", ""),
    ],
)
def test_latest_mark_is_found_by_time(read, later, earlier):
    data = read(f"grader,item,score,Submitted at\ng,a,7,{later}\ng,a,3,{earlier}\nh,a,5,{later}")
    assert data.score.tolist() == [7, 5]
    assert "Left out 1 mark" in data.notes[0]
    assert "latest by 'Submitted at'" in data.notes[0]


@pytest.mark.parametrize("times", [("1/2/2027", "2/1/2027"), ("soon", "late")])
def test_unclear_times_leave_the_last_row(read, times):
    data = read("grader,item,score,date\ng,a,7,{}\ng,a,3,{}".format(*times))
    assert data.score.tolist() == [3]
    assert "unclear" in data.notes[0]


def test_time_column_can_be_named(read):
    text = "grader,item,score,sequence\ng,a,7,2\ng,a,3,1"
    assert (read(text).score.tolist(), read(text, time="sequence").score.tolist()) == ([3], [7])


@pytest.mark.parametrize(
    "text",
    [
        "Timestamp,Email,Q [a],Q [b],Q [c]\n1/4/2027 10:05,g,3,2,1\n1/4/2027 10:00,g,1,2,3",
        "grader,1st,2nd,3rd\ng,a,b,c\ng,c,b,a",
        "grader,item,rank\ng,a,1\ng,b,2\ng,c,3\ng,c,1\ng,b,2\ng,a,3",
        "grader,bundle,item,rank\ng,9,a,1\ng,9,b,2\ng,9,c,3\ng,10,c,1\ng,10,b,2\ng,10,a,3",
    ],
)
def test_resubmitted_ranking_counts_once(read, text):
    data = read(text)
    assert data.items[data.item].tolist() == ["c", "b", "a"]
    assert "Left out 1 ranking" in data.notes[0]


def test_restart_with_other_items_is_still_ambiguous(read):
    with pytest.raises(DataError, match="start again"):
        read("grader,item,rank\ng,a,1\ng,b,2\ng,c,3\ng,a,1\ng,b,2\ng,d,3")


@pytest.mark.parametrize(
    ("header", "rows"),
    [
        ("grader,winner,loser", PAIRS[:3]),
        ("note,winner,loser", PAIRS),
        ("grader,item,score", ["g,a,1", "g,b,2", "h,a,3"]),
        ("grader,item,rank", ["g,a,1", "g,b,2", "h,a,2", "h,c,1"]),
        ("grader,1st,2nd", PAIRS),
    ],
)
@pytest.mark.parametrize("repeats_header", [False, True])
def test_pasted_table_counts_once(read, header, rows, repeats_header):
    data = read("\n".join([header, *rows, *([header] * repeats_header + rows) * 2]))
    assert len(data) == len(read("\n".join([header, *rows])))
    assert data.notes[-2].startswith(f"Left out {2 * len(rows)} rows as duplicates")


@pytest.mark.parametrize("column", ["createdAt", "criterion"])
def test_pairs_that_differ_in_another_column_all_count(read, column):
    rows = [f"{row},{value}" for value in (1, 2) for row in PAIRS]
    data = read("\n".join([f"grader,winner,loser,{column}", *rows]), pool=True)
    assert len(screen_judgements(data.canonical).comparisons) == 18


def test_pooled_assignments_keep_their_rows(read, save_file):
    text = "task,grader,item,score\nx,g,a,1\ny,g,a,2\nx,g,a,3"
    groups = list(read_groups(save_file(text), "task").values())
    for data in read(text, pool=True), groups:
        assert sorted(screen_judgements(data).scores.score) == [2, 3]


def test_comments_come_only_from_judgements_that_count(save_file):
    rows = "s1,s2,1,old\ns1,s2,2,new\ns2,s2,9,own\ns3,s2,5,team\n"
    export = Export(save_file("grader,item,score,note\n" + 2 * rows))
    assert export.comments({"note": None}) == {"": {"s2": ["new", "team"]}}
    assert export.comments({"note": None}, authors={"": {"s2": ["s2", "s3"]}})[""]["s2"] == ["new"]
