import csv
import io

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from jaxrank.io.writing import format_table, write_csv


def write_and_parse(**columns):
    stream = io.BytesIO()
    write_csv(columns, stream)
    return list(csv.reader(io.StringIO(stream.getvalue().decode(), newline="")))


def test_formulas_are_escaped_and_other_ids_are_unchanged():
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1"]
    ordinary = ["007", "-3", "+1.5", "a-b", "x@y.edu", 'Lee, "A"', "<b>x</b>", "Zoë"]
    rows = write_and_parse(item=np.array([*formulas, *ordinary, "\x1b[2J", "\t=1"], dtype=object))
    assert [row[0] for row in rows[1:]] == ["'" + text for text in formulas] + ordinary + [
        "\\x1b[2J",
        "\\x09=1",
    ]
    assert write_and_parse(**{"=1": np.zeros(1)})[0] == ["'=1"]


def test_an_empty_table_is_its_header():
    assert write_and_parse(item=np.array([], dtype=object), n=np.arange(0)) == [["item", "n"]]


def test_numbers():
    rows = write_and_parse(
        rank=np.array([1, 20_000_001, np.nan]), score=np.array([-0.1, 1.5, np.nan]), n=np.arange(3)
    )
    assert rows == [
        ["rank", "score", "n"],
        ["1", "-0.1", "0"],
        ["20000001", "1.5", "1"],
        ["", "", "2"],
    ]


@given(st.lists(st.text(min_size=1), min_size=1, max_size=5))
def test_any_label_is_one_inert_cell(labels):
    rows = write_and_parse(item=np.array(labels, dtype=object), n=np.arange(len(labels)))[1:]
    assert [row[1:] for row in rows] == [[str(n)] for n in range(len(labels))]
    assert not any(row[0].startswith(("=", "@", "\t", "\r")) for row in rows)


def test_readable_joins_intervals_and_drops_empty_columns():
    table = {
        "rank": [1.0, 2],
        "sd": [np.nan] * 2,
        "rank_low": [1.0, 2],
        "rank_high": [2.0, 2],
        "p_low": [-0.001, 0.5],
    }
    assert format_table({name: np.array(values) for name, values in table.items()}) == {
        "rank": ["1", "2"],
        "rank 90%": ["1 to 2", "2"],
        "p low": ["0.00", "0.50"],
    }
