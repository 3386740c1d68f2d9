"""Covariates from a file are the winner's value minus the loser's, whichever side won."""

import numpy as np
import pytest

from jaxrank import DataError, read

SIDES = "left,right,winner,{}\na,b,a,{}\nb,c,c,{}\nc,a,tie,{}\na,c,,{}"
BY_SIDE = "5,2", "2,9", "9,5", ","


@pytest.mark.parametrize(
    ("text", "covariates"),
    [
        (SIDES.format("length", 3, -7, 4, ""), "length"),
        (SIDES.format("length_a,length_b", *BY_SIDE), ["length"]),
        (SIDES.format("Left length,Right length", *BY_SIDE), ["length"]),
        (SIDES.format("x,y", *BY_SIDE), {"length": ("x", "y")}),
        (SIDES.format("winner_length,loser_length", "5,2", "9,2", "9,5", ","), "length"),
        ("winner,loser,tie,length\na,b,0,3\nc,b,0,7\nc,a,1,4", "length"),
        ("winner,loser,tie,x,y\na,b,0,5,2\nc,b,0,9,2\nc,a,1,9,5", {"length": ["x", "y"]}),
        (
            "winner,loser,tie,isLeft,length_left,length_right\n"
            "a,b,0,1,5,2\nc,b,0,0,2,9\nc,a,1,1,9,5",
            "length",
        ),
        ("left,right,left_wins,length\na,b,1,3\nb,c,0,-7\nc,a,0.5,4", "length"),
    ],
)
def test_sign_follows_the_winner(text, covariates):
    data = read(text.encode(), covariates=covariates)
    length = np.array([5, 2, 9])
    assert data.covariate_names == ("length",)
    np.testing.assert_array_equal(data.covariates[:, 0], length[data.winner] - length[data.loser])
    assert len(data) == 3
    assert "covariate 'length' from" in data.notes[-1] and "Ignored" not in data.notes[-1]


def test_ranking_entries_keep_their_values():
    text = "grader,item,rank,words\ng,c,2,30\ng,b,1,20\ng,a,2,10\nh,a,2,10\nh,c,1,30\nh,b,,"
    data = read(text.encode(), covariates="words")
    assert data.items[data.item].tolist() == ["b", "a", "c", "c", "a"]
    assert data.covariates[:, 0].tolist() == [0, -10, 10, 0, -20]


@pytest.mark.parametrize(
    ("text", "covariates", "message"),
    [
        ("winner,loser,x\na,b,1\nb,c,", "x", "line 3.*no value"),
        ("winner,loser,x\na,b,long", "x", "not a number"),
        ("winner,loser,x\na,b,1", "y", "neither a column nor one pair"),
        ("winner,loser,x\na,b,1", {"y": ("x", "x")}, "two distinct"),
        ("winner,loser,x_a,x_b\na,b,1,2", "x", "winner's side is unknown"),
        ("item,score,x\na,1,2", "x", "marks take no covariates"),
        ("grader,1st,2nd,x\ng,a,b,1", "x", "a value for each item"),
    ],
)
def test_unusable_covariate_raises(text, covariates, message):
    with pytest.raises(DataError, match=message):
        read(text.encode(), covariates=covariates)
