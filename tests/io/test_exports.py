"""Each export, and each kind of table that can be misread, in every dialect."""

import csv
import io
from itertools import product
from pathlib import Path

import numpy as np
import pytest

import jaxrank
from jaxrank import Comparisons, DataError, Rankings, Scores
from jaxrank.data.comparisons import WINNER_FIRST
from jaxrank.io import read_roster
from tests.io.test_layouts import LAYOUTS

CASES = Path(__file__).parent / "cases"
A, B, C = "ash", "birch", "cedar"
EMAILS = [f"{letter}@x.test" for letter in "abcd"]
POSTERS = Rankings([["P2", "P1", "P3"], ["P2", "P3", "P1"]], EMAILS[:2])


def load_case(name):
    return (CASES / name).read_text("utf-8")


def create_orders(*orders, graders=None):
    """Each order is a string of one-letter items, in which a set is a tie group."""
    return Rankings([list(order) for order in orders], graders and list(graders))


def create_pairs(*pairs, graders=None, **options):
    winner, loser = map(list, zip(*pairs, strict=True))
    return Comparisons(winner, loser, graders and list(graders), **options)


QUALTRICS = (
    "StartDate,EndDate,Status,Finished,ResponseId,RecipientEmail,Q1_1,Q1_4,Q1_DO_1,Q1_DO_4,Q2\n"
    "Start Date,End Date,Response Type,Finished,Response ID,Recipient Email,"
    "Order - please - x - y,Order - please - z,Display Order x,Display Order z,Why\n"
    "2027-01-04,2027-01-04,Survey Preview,True,R_0,,1,2,1,2,\n"
    "2027-01-04,2027-01-04,IP Address,True,R_1,,2,1,1,2,clear\n"
    "2027-01-04,2027-01-04,IP Address,False,R_2,,,,,,"
)
FORMS = "Id,Start time,Completion time,Email,Name,Order,Tools\n"

# Each entry is the text, the options, and the judgements or a pattern of the error.
EXAMPLES = {
    # An outcome, a count, a tie, an exclusion or a round.
    "choice_columns.csv": (
        {},
        create_pairs((B, A), (C, A), (C, B), (B, A), graders=["j1", "j1", "j2", "j2"]),
    ),
    "screen_position.csv": ({}, "--layout choices.*'selected'"),
    "screen_position.csv ": ({"layout": "choices"}, Rankings([[B, A]] * 2, ["j1", "j2"])),
    "count_column.csv": ({}, create_pairs((A, B), (B, A), weight=[9, 1])),
    "tie_column.csv": ({}, create_pairs((A, B), (A, B), (B, C), tie=[1, 1, 0])),
    "no_more_marking_excluded.csv": (
        {},
        create_pairs(("QA", "QB"), ("QB", "QC"), graders=EMAILS[:1] * 2),
    ),
    "moodle_workshop.csv": ({}, Scores(["11", "12"], [80, 70], ["2", "1"], items=["13"])),
    "option_a,option_b,choice\nx,y,B\nx,z,a": ({}, create_pairs("yx", "xz")),
    "choice1,choice2,choice3,winner\na,b,c,b": ({}, "'choice3'.*a third item"),
    "1st,2nd,Gewinner\na,b,b\na,c,a": ({}, "'Gewinner'.*the outcome"),
    "1st,2nd,3rd,winner\na,b,c,c": ({}, "'winner'.*the outcome"),
    "judge,item,position,clicked\nj,a,1,0\nj,b,2,1": ({}, "'clicked'.*the outcome.*selected="),
    "judge,item,selected\nj,a,1\nj,b,0\nj,c,1\nj,d,0": ({}, "several selections.*bundle="),
    "winner,loser,result\na,b,win\nb,c,loss": ({}, "'result'.*--ignore"),
    "winner,loser,kind\na,b,win\nb,c,draw": ({}, "'kind'.*ties"),
    "left,right,winner,loser\na,b,left,right": ({}, "--layout sides"),
    "item,score,final score\na,5,7": ({}, "'final score'.*score="),
    "item,score,final score\na,5,7 ": ({"score": "final score"}, Scores(["a"], [7])),
    "winner,loser,n\na,b,9\nb,a,1": ({}, "'n'.*counts.*weight="),
    "winner,loser,n\na,b,9\nb,a,1 ": ({"weight": "n"}, create_pairs("ab", "ba", weight=[9, 1])),
    "winner,loser,n\na,b,9\nb,a,1  ": ({"ignore": "n"}, create_pairs("ab", "ba")),
    "1st,2nd,Number of voters\na,b,9": ({}, "counts"),
    "item,rank,tied\na,1,yes\nb,2,yes": ({}, "'tied'.*ties"),
    "item,score,weight\na,5,1\nb,7,2": ({}, "marks take none.*weight="),
    "winner,loser,is_valid\na,b,1\nb,a,0": ({}, create_pairs("ab")),
    "winner,loser,exclusion reason\na,b,\nb,a,too fast": ({}, "exclusions"),
    "item,score,status\na,5,done\nb,0,draft": ({}, "'done', 'draft'.*--where"),
    "item,score,status\na,5,done\nb,0,draft ": ({"where": {"status": "done"}}, Scores(["a"], [5])),
    "item,score,by\na,5,peer\nb,9,self": ({}, "a status"),
    "item,score,completed,word count\na,5,2027-01-04,90\nb,7,2027-01-05,80": (
        {},
        Scores(["a", "b"], [5, 7]),
    ),
    "round,grader,item,rank\n1,g,a,1\n1,g,b,2\n2,g,c,1\n2,g,d,2": (
        {},
        create_orders("ab", "cd", graders="gg"),
    ),
    "round,grader,item,score\n2,g,a,1\n1,g,a,2": ({}, "another round.*round=.*time="),
    "round,grader,item,score\n2,g,a,1\n1,g,a,2 ": ({"time": "round"}, Scores(["a"], [1], ["g"])),
    "round,grader,item,score\n2,g,a,1\n1,g,a,2  ": (
        {"round": "round"},
        Scores(["a", "a"], [1, 2], ["g", "g"]),
    ),
    "choice1,choice2,answer\na,b,2\na,c,1": ({}, "'answer'.*the outcome"),
    "judge,item,position,clicked\nj,a,1,0\nj,b,2,1 ": (
        {"selected": "clicked"},
        create_orders("ba", graders="j"),
    ),
    "winner,loser,kind\na,b,win\nb,c,draw ": (
        {"tie": "kind"},
        create_pairs("ab", "bc", tie=[0, 1]),
    ),
    "winner,loser\na,b\ndraw,a": ({}, "'draw' is not an item"),
    "winner,loser,Anzahl\na,b,9\nb,a,1": ({}, "'Anzahl'.*counts"),
    "player1,player2,win1,win2\na,b,9,6\nb,a,6,9": ({}, "also listed in reverse"),
    "item,score,out of\na,5,10\nb,5,20": ({}, "different scales"),
    "winner,loser,deleted_at\na,b,\nb,a,2027-01-04": (
        {"exclude": "deleted_at"},
        create_pairs("ab"),
    ),
    # A data row is not the header.
    "row_names.csv": ({"layout": "wide"}, Rankings([[A, B, C], [A, C, B], [B, A, C]])),
    "row_names.csv ": ({}, "'V1', 'V2', 'V3' fit no known layout"),
    "ordinal_cells.csv": (
        {},
        Rankings(
            [[f"Poster {x}" for x in order] for order in ("ABC", "ACB", "BAC", "ABC")], EMAILS
        ),
    ),
    "list_cells.csv": (
        {"ranking": "order"},
        Rankings([["2", "1", "3"], ["6", "4", "5"]], ["w1", "w2"]),
    ),
    "list_cells.csv ": ({}, "'shown'.*--column 'ranking=shown'"),
    "unknown_layout.csv": ({}, "'theta', 'raw' fit no known layout"),
    "x,y,z\nSecond,First,Third": ({}, create_orders("yxz")),
    "p,q,r\na,b,c\nleft,right,winner\nright,left,winner": ({}, "'p', 'q', 'r' fit no"),
    "x,y,z\ny,x,z": ({"layout": "wide"}, "header"),
    "x,y,z\ny,x,w": ({"layout": "wide"}, "holds items: add a header"),
    "Who,top,next\ng,a,b\nh,b,c\ni,c,a": ({"layout": "wide"}, "'Who'.*grader="),
    "X,V1,V2\n1,a,b": ({"layout": "wide"}, "'X'.*--ignore"),
    "Choice 1,Choice 2,Choice 3\n2,3,1": ({}, "ranks or items"),
    "judge,winner,loser\nj,a,b\njudge,loser,winner\nj,b,c": ({}, "another order"),
    "judge,winner,loser\nj,a,b\nrater,chosen,notChosen": ({}, "'chosen' is a column name"),
    "judge,ranking\ng,b > a = c\nh,a > b": (
        {},
        create_orders(["b", {"a", "c"}], "ab", graders="gh"),
    ),
    # Sentinels, and ratings in a grid.
    "zero_is_unranked.csv": (
        {"layout": "grid"},
        Rankings(
            [
                [item for item in (A, B, C, "elm", "fir") if item != unranked]
                for unranked in ("fir", "elm", C, B, "fir", "fir")
            ],
            [f"g{number}" for number in range(1, 7)],
        ),
    ),
    "forms_rating_grid.csv": ({}, "ratings or ranks.*--layout ratings.*--layout grid"),
    "forms_rating_grid.csv ": ({"layout": "grid"}, "ratings or ranks"),
    "forms_rating_grid.csv  ": (
        {"layout": "ratings"},
        Scores(["P1", "P2", "P3"] * 3, [5, 3, 1, 5, 4, 2, 4, 4, 1], sorted(EMAILS[:3] * 3)),
    ),
    "missing_item.csv": ({}, create_pairs((A, B), (B, C), (A, C), graders=["j1", "j1", "j2"])),
    "canvas_placeholder.csv": (
        {},
        Scores(["Student A", "Student B"], [12, 14], ["unknown", "Student A"]),
    ),
    "Q [a],Q [b],Q [c]\n3,3,2\n2,3,3": ({}, "ratings or ranks"),
    "Rank (3 = best) [a],Rank (3 = best) [b],Rank (3 = best) [c]\n3,1,2": ({}, "ratings or ranks"),
    "Q [a],Q [b],Q [c]\n1,1,3": ({}, create_orders([{"a", "b"}, "c"])),
    "Q [a],Q [b],Q [c]\n3,3,2 ": ({"ties": True}, create_orders(["c", {"a", "b"}])),
    "Q [a],Q [b],Q [c]\n0,1,2\n1,0,2": ({}, "--zero-rank best"),
    "Q [a],Q [b],Q [c]\n0,1,2\n1,0,2 ": ({"zero_rank": "best"}, create_orders("abc", "bac")),
    "item,rank\na,0\nb,0\nc,1\nd,2": ({}, "--zero-rank unranked"),
    "item,rank\na,-99\nb,1\nc,2": ({}, "negative.*--missing"),
    "item,rank\na,-99\nb,1\nc,2 ": ({"missing": -99}, Rankings([["b", "c"]], items=["a"])),
    "winner,loser\na,b\nNULL,a": ({"missing": "NULL"}, create_pairs("ab")),
    "1st,2nd,3rd\na,b,0\nc,a,b": ({}, "'0' only ever ends"),
    "1st,2nd,3rd\n1,2,0\n2,1,0": ({}, create_orders("120", "210")),
    "1st,2nd,3rd\na,b,NA\nc,a,NA": ({}, "'NA' only ever ends"),
    "1st,2nd,3rd\na,b,NA\nc,a,NA ": ({"missing": "NA"}, create_orders("ab", "ca")),
    "1st,2nd\na,NA\nNA,b": ({}, Rankings([["a", "NA"], ["NA", "b"]])),
    # Exports.
    "binary_outcome.csv": ({}, create_pairs((A, B), (C, B), (A, C), graders=["o1", "o1", "o2"])),
    "win_counts.csv": (
        {},
        create_pairs((A, B), (B, A), (A, C), (C, A), (B, C), (C, B), weight=[9, 6, 14, 3, 5, 1]),
    ),
    "arena_one_hot.csv": ({}, create_pairs(("m1", "m2"), ("m2", "m3"), tie=[0, 1])),
    "team_a,team_b,wins_a,wins_b,draws\nx,y,2,0,3": (
        {},
        create_pairs("xy", "xy", tie=[0, 1], weight=[2, 3]),
    ),
    "left,right,left_won\nx,y,TRUE\nx,z,false\ny,z,": ({}, create_pairs("xy", "zx")),
    "player1,player2,win1\nx,y,9": ({}, "right_wins="),
    "item1,item2,outcome\nx,y,1\nx,z,0": ({}, "left_wins="),
    "compair_two_criteria.csv": (
        {},
        create_pairs(("21", "22"), ("22", "23"), graders="78", tie=[0, 1]),
    ),
    "compair_two_criteria.csv ": (
        {"where": {"Criterion": "Style"}},
        create_pairs(("21", "22"), ("23", "22"), graders="78"),
    ),
    "open_edx.csv": (
        {},
        Scores([f"anon-{x}" for x in "abbcc"], [3, 1, 1, 5, 4], [f"anon-{x}" for x in "bcaab"]),
    ),
    "open_edx.csv ": ({"where": {"Assessment Type": "SE"}}, Scores(["anon-a"], [5], ["anon-a"])),
    "canvas_script.csv": (
        {},
        Scores([f"Student {x}" for x in "ABC"], [15, 12, 18], [f"Student {x}" for x in "BCA"]),
    ),
    "user_id,assessor_id,Assessor,Assessee,Total Score (9)\n1,3,g,Lee,5\n2,3,g,Lee,7": (
        {},
        "'Lee' has several values of 'user_id'",
    ),
    "qualtrics_rank.csv": ({}, POSTERS),
    QUALTRICS: ({}, Rankings([["z", "x - y"]])),
    "microsoft_forms.csv": ({}, POSTERS),
    FORMS + "1,t,t,anonymous,,a;b;c;,p;q;\n2,t,t,anonymous,,c;b;a;,p;": (
        {},
        create_orders("abc", "cba"),
    ),
    FORMS + "1,t,t,g,,a;b;,p;q;": ({}, "each hold a ranking.*ranking="),
    "forms_resubmitted.csv": ({}, Rankings([["P3", "P2", "P1"], ["P1", "P2", "P3"]], EMAILS[:2])),
    "grader_user_id.csv": (
        {"item": "GradeeUserID", "score": "peerGrade"},
        Scores(["u2", "u3", "u1", "u3"], [7, 5, 9, 4], ["u1", "u2", "u3", "u1"]),
    ),
    # Ids and cells as people type them.
    "grader,item,score\ng1,a,1\ng1.,b,2": ({}, r"'g1\.' and 'g1' would be different ids"),
    "grader,item,score\nｓ１,a,1\na,s1,2": ({}, "'ｓ１' and 's1' would be different ids"),
    "ｉｔｅｍ,score\nJr.,７．５\nＡ,１０": ({}, Scores(["Jr.", "Ａ"], [7.5, 10])),
    "bundle,item,rank\n1,a,1\n１,b,2\n1,c,3": ({}, "'１' and '1' would be different ids"),
    "grader,item,score\n,,points\ng,a,1": ({}, "in the row '', '', 'points'.*units"),
    "winner,loser\na,b\nTotal,": ({}, "in the row 'Total', ''.*totals"),
    "```csv\nwinner,loser\na,b\n```": ({}, create_pairs("ab")),
} | {text: ({}, expected) for text, expected in LAYOUTS.values()}

TITLES = [
    [],
    [["Ranking"], []],
    [["Essay 1, autumn; marks"]],
    [["Course", "Biology"], ["Exported", "2027-01-04"], []],
]


def get_text(key):
    """A trailing space only distinguishes the keys of one table."""
    return load_case(key.strip()) if key.strip().endswith(".csv") else key.strip()


def save_dialect(text, separator, encoding, title, change_case):
    header, *rows = csv.reader(io.StringIO(text))
    stream = io.StringIO()
    csv.writer(stream, delimiter=separator).writerows([*title, map(change_case, header), *rows])
    return stream.getvalue().encode(encoding)


def summarize(data):
    """Return the judgements by label, without letter case or the line of an unknown grader."""
    labels = {"item": data.items, "winner": data.items, "loser": data.items, "grader": data.graders}
    summary = {"type": type(data), "items": sorted(map(str.casefold, data.items))}
    for name in (*labels, "score", "length", "level", "tie", "weight"):
        if (values := getattr(data, name, None)) is not None and name in labels:
            summary[name] = [x.casefold().partition(" (line")[0] for x in labels[name][values]]
        elif values is not None:
            summary[name] = values.tolist()
    return summary


@pytest.mark.parametrize("key", EXAMPLES, ids=lambda key: key[:40])
def test_table_is_read_or_refused_alike_in_every_dialect(key):
    options, expected = EXAMPLES[key]
    dialects = product(",;\t|", ["utf-8", "utf-16"], TITLES, [str, str.upper])
    for index, dialect in enumerate(dialects):
        if index % 7:  # Seven is coprime to the number of each choice.
            continue
        content = save_dialect(get_text(key), *dialect)
        if isinstance(expected, str):
            with pytest.raises(DataError, match=f"(?i){expected}"):
                jaxrank.read(content, **options)
        else:
            assert summarize(jaxrank.read(content, **options)) == summarize(expected), content


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("windows_1250.csv", r"^line 2.*--encoding"),
        ("rounded_ids.xlsx", r"^row 2, column 'item'.*rounded"),
        ("distant_cell.xlsx", "extends to CP1000000"),
    ],
)
def test_damaged_file_raises(name, message):
    with pytest.raises(DataError, match=message):
        jaxrank.read(CASES / name)


@pytest.mark.parametrize(
    ("name", "options", "items"),
    [
        ("windows_1250.csv", {"encoding": "cp1250"}, ["Anna", "Małgorzata", "Michał"]),
        ("one_invalid_byte.csv", {}, ["Ann", "José", "Zoë"]),
        ("uuid_ids.parquet", {}, [f"00000000-0000-0000-0000-00000000000{x}" for x in "12"]),
        ("preflib_old_format.soc", {}, [A, B, C]),
    ],
)
def test_ids_are_exact(name, options, items):
    assert jaxrank.read(CASES / name, **options).items.tolist() == items


def test_guarded_ids_match_the_roster():
    data = jaxrank.read(CASES / "guarded_reviews.csv")
    roster = read_roster(CASES / "guarded_roster.csv").tolist()
    assert (data.items.tolist(), data.graders.tolist(), len(roster)) == (roster, roster, 6)


def test_undecoded_comment_raises_only_if_it_is_used():
    with pytest.raises(DataError, match=r"^line 8, column 'comment'.*--encoding"):
        jaxrank.io.Export(CASES / "one_invalid_byte.csv").comments({"comment": None})


def test_notes_state_the_layout_the_roles_and_the_ignored_columns(read):
    assert read("Week 1\njudge,chosen,notChosen,timeTaken\nj,a,b,9\nj,N/A,b,3").notes == (
        "Left out 1 row with 'N/A' in place of an item.",
        "Read as the pairs layout: winner from 'chosen', loser from 'notChosen', grader from "
        "'judge'. Ignored 'timeTaken'. Skipped 1 row above the header.",
    )
    assert "--missing NULL" in read("winner,loser\na,NULL").notes[0]
    assert "'grader=Rater's code name'" in read("Rater's code name,item,score\ng,a,1").notes[
        0
    ].replace('"', "'")


def test_open_edx_assignments_are_not_pooled(read):
    with pytest.raises(DataError, match=r"'Item ID'.*2 different groups"):
        read(load_case("open_edx.csv").replace("X+1", "X+2", 1))


@pytest.mark.parametrize(
    "text",
    [
        "left,right,winner\na,b,left\na,c,right",
        "model_a,model_b,winner_model_a,winner_model_b\na,b,1,0\na,c,0,1",
        "left,right,winner,loser\na,b,a,b\na,c,c,a",
        "chosen,notChosen,isLeft\na,b,TRUE\nc,a,FALSE",
    ],
)
def test_side_is_kept(text, read):
    expected = Comparisons(["a", "c"], ["b", "a"], winner_first=[True, False])
    np.testing.assert_array_equal(read(text).side, expected.side)


def test_left_side_keeps_its_win_rate():
    assert (jaxrank.read(CASES / "left_bias.csv").side == WINNER_FIRST).mean() == pytest.approx(
        0.72, abs=0.005
    )
    assert jaxrank.read(CASES / "win_counts.csv").side is None


def test_data_above_the_header_raises(read):
    with pytest.raises(DataError, match="'g', 'b', 'a' looks like data, but is above the header"):
        read("g,b,a\ngrader,winner,loser\ng,a,b")
