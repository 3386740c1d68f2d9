"""What jaxrank writes, it reads back."""

import csv
import io
import unicodedata

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import jaxrank
from jaxrank import DataError, cli
from jaxrank.io import read_roster
from jaxrank.io.table import PLACEHOLDERS
from jaxrank.io.writing import write_csv

FRAGMENTS = [*"ab07 ,;|\t\n\r\"'=+-@\\<é名\x1b\u202e", "x1b", "x5c", "NA"]
LABELS = (
    st.lists(st.sampled_from(FRAGMENTS), min_size=1, max_size=5)
    .map("".join)
    .filter(lambda text: text == unicodedata.normalize("NFC", text.strip(" ")))
    .filter(lambda text: text not in PLACEHOLDERS)
)
STUDENT_COUNT, BUNDLE_SIZE = 8, 3


def write_roster(labels):
    stream = io.BytesIO()
    write_csv({"student": np.array(labels, object)}, stream)
    return stream.getvalue()


@settings(max_examples=200)
@given(st.lists(LABELS, min_size=1, max_size=6, unique=True))
@example(
    ["=1", "'=1", "''=1", "-3", "'-3", "'a", "DOMAIN\\tom", "\\x1b", "\x1b", "\\\x1b", "\\x5c"]
)
def test_ids_round_trip(labels):
    assert read_roster(write_roster(labels)).tolist() == sorted(labels)


@settings(max_examples=12)
@given(
    st.lists(LABELS, min_size=STUDENT_COUNT, max_size=STUDENT_COUNT, unique=True),
    st.randoms(use_true_random=False),
    st.booleans(),
)
def test_stacked_rounds_of_assign_round_trip(tmp_path_factory, labels, random, repeats_header):
    directory = tmp_path_factory.mktemp("rounds")
    (directory / "roster.csv").write_bytes(write_roster(labels))
    label_of = dict(
        zip(
            next(zip(*csv.reader(io.StringIO(write_roster(labels).decode())), strict=True))[1:],
            labels,
            strict=True,
        )
    )
    stacked, expected = [], {}
    for seed in range(2):
        output = directory / f"round_{seed}.csv"
        arguments = [directory / "roster.csv", "--authors", "same", "--size", BUNDLE_SIZE]
        with pytest.raises(SystemExit, match="0"):
            cli.run(["assign", *map(str, [*arguments, "--seed", seed, "--out", output])])
        header, *rows = csv.reader(io.StringIO(output.read_text("utf-8")))
        stacked += [[*header, "rank"]] if repeats_header or not seed else []
        for start in range(0, len(rows), BUNDLE_SIZE):
            bundle = rows[start : start + BUNDLE_SIZE]
            ranks = random.sample(range(1, BUNDLE_SIZE + 1), BUNDLE_SIZE)
            stacked += [[*row, rank] for row, rank in zip(bundle, ranks, strict=True)]
            order = [label_of[bundle[index][2]] for index in np.argsort(ranks)]
            # The same items again are a resubmission.
            expected[label_of[bundle[0][0]], frozenset(order)] = order
    stream = io.StringIO()
    csv.writer(stream).writerows(stacked)
    data = jaxrank.read(io.StringIO(stream.getvalue()))
    orders = data.items[data.item].reshape(-1, BUNDLE_SIZE).tolist()
    actual = zip(data.graders[data.grader], orders, strict=True)
    assert sorted(actual) == sorted((grader, order) for (grader, _), order in expected.items())
    assert data.items.tolist() == sorted(labels)


def test_rounds_that_reuse_bundle_numbers_stay_apart(cases, read, assert_data_equal):
    header, *rows = (cases / "stacked.csv").read_text().splitlines()
    data = read("\n".join([header, *rows]))
    assert (len(data), data.level) == (45, None)
    by_grader = sorted(rows, key=lambda row: row.split(",")[0])
    assert_data_equal(read("\n".join([header, *by_grader])).canonical, data.canonical)
    with pytest.raises(DataError, match="several rounds or one ranking with ties"):
        read("\n".join([header, *sorted(rows)]))


def test_ties_in_a_bundle_are_not_rounds(read):
    rows = "g,1,a,1\nh,2,a,1\ng,1,b,1\nh,2,b,2\ng,1,c,2\ng,1,d,2"
    assert read(f"grader,bundle,item,rank\n{rows}").length.tolist() == [4, 2]
