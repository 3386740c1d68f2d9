"""Marks by criterion, and the columns that identify graders."""

import numpy as np
import pytest

from jaxrank import DataError, Scores, read
from jaxrank.io import Export, read_rubric

WIDE = "grader,item,Style,Logic,Total,Comment\ng,a,1,2,3,fine\nh,b,4,,4,thin"
LONG = "grader,item,criterion,score\ng,a,Style,1\ng,a,Logic,2\ng,a,Total,3\nh,b,Style,4\nh,b,Logic,"


@pytest.mark.parametrize("text", [WIDE, LONG])
def test_each_criterion_has_its_marks_and_all_the_labels(text, assert_data_equal):
    for rubric in read_rubric(text.encode()), Export(text.encode()).rubrics()[""]:
        assert list(rubric) == ["Style", "Logic"]
        assert_data_equal(rubric["Style"], Scores(["a", "b"], [1, 4], ["g", "h"]))
        logic = rubric["Logic"]
        assert (logic.score.tolist(), logic.graders.tolist()) == ([2], ["g", "h"])
        assert "Left out 1 review with no mark." in logic.notes


def test_named_criteria_by_assignment():
    text = "task,grader,item,Style,Logic,Pages\nx,g,a,1,2,9\ny,g,a,3,4,9\ny,g,a,5,6,9"
    rubrics = Export(text.encode(), criteria=["logic", "style"]).rubrics("task")
    marks = {task: [data.score.tolist() for data in x.values()] for task, x in rubrics.items()}
    assert marks == {"x": [[2], [1]], "y": [[6], [5]]}


def test_exports_state_their_criteria(cases):
    canvas = Export(cases / "canvas_script.csv", criteria=True)
    assert canvas.criterion_maxima() == {"Clarity (10.0)": 10, "Style (10.0)": 10}
    assert canvas.rubrics()[""]["Style (10.0)"].score.tolist() == [8, 6, 9]
    assert read_rubric(cases / "open_edx.csv")["Points 1"].score.tolist() == [3, 1, 1, 5, 4]


def test_comment_on_a_rubric_appears_once():
    comments = Export(WIDE.encode(), criteria=True).comments({"Comment": None})
    assert comments == {"": {"a": ["fine"], "b": ["thin"]}}


@pytest.mark.parametrize("text", ["winner,loser\na,b", "item,score\na,1"])
def test_table_without_criteria_raises(text):
    with pytest.raises(DataError, match="is a criterion"):
        Export(text.encode()).rubrics()


def test_real_criteria_sum_to_the_total(real_data):
    path = real_data / "rubric-marks" / "peer_marks.csv"
    total = sum(data.score for data in read_rubric(path).values())
    np.testing.assert_allclose(total, Export(path).judgements().score)


def test_columns_that_identify_graders(cases):
    assert Export(cases / "grader_email.csv").identifies_graders("email")
    rows = "g,a,1,x,7\ng,b,2,y,7\nh,a,3,x,8\nh,b,4,y,8"
    export = Export(f"grader,item,score,task,seat\n{rows}".encode(), pool=True)
    assert [export.identifies_graders(x) for x in ("grader", "task", "seat")] == [True, False, True]
    assert export.get_group_labels() == {"task": ["x", "y"]}
    with pytest.raises(DataError, match="identifies the graders"):
        export.comments({"seat": None})


def test_compair_export_keeps_its_criteria_when_asked(cases):
    path = cases / "compair_two_criteria.csv"
    assert read(path).criterion is None
    data = read(path, criteria=True)
    winners = {name: x.items[x.winner].tolist() for name, x in data.split_criteria().items()}
    assert winners == {"Style": ["21", "23"], "Which is better?": ["21", "22"]}
    assert "Left out 2 rows with a total of the criteria." in data.notes
    assert read(path, criteria=["style"]).criteria.tolist() == ["Style"]
    with pytest.raises(DataError, match="no row has the criterion 'Tone'"):
        read(path, criteria=["Tone"])


@pytest.mark.parametrize("text", [WIDE, LONG])
def test_marks_keep_their_criteria_when_asked(text):
    parts = read(text.encode(), criteria=True).split_criteria()
    assert {name: x.score.tolist() for name, x in parts.items()} == {"Style": [1, 4], "Logic": [2]}


def test_rankings_take_a_named_criterion_column():
    text = "grader,item,rank,Trait\ng,a,1,x\ng,b,2,x\ng,b,1,y\ng,a,2,y"
    parts = read(text.encode(), criterion="trait").split_criteria()
    orders = {name: x.items[x.item].tolist() for name, x in parts.items()}
    assert orders == {"x": ["a", "b"], "y": ["b", "a"]}
    with pytest.raises(DataError, match=r"criteria=True \(--rubric\)"):
        read(text.replace("Trait", "criterion").encode())
