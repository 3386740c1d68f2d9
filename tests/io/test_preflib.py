import re

import pytest

import jaxrank
from jaxrank import DataError, Rankings

HEADER = "# DATA TYPE: toi\n# NUMBER ALTERNATIVES: 4\n" + "".join(
    f"# ALTERNATIVE NAME {number}: {name}\n"
    for number, name in enumerate(["d", "c: a, b", "b", "a"], start=1)
)


def test_a_count_is_that_many_voters(read, assert_data_equal):
    orders = [["d", {"a", "b"}, "c: a, b"]] * 2 + [["b", "d"]]
    assert_data_equal(
        read(HEADER + "2: 1, {4,3},2\n1: 3,1\n"),
        Rankings(orders, ["voter 1", "voter 2", "voter 3"]),
    )


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("1: 1,{2,3", "line 7.*an order is written"),
        ("1: 1,5", "line 7.*alternative 5"),
        ("1: 1,2\n1: 1,{2,1}", "line 8.*twice"),
        ("# NUMBER VOTERS: 3\n2: 1,2", "states 3 voters"),
        ("999999999999: 1,2", "exceed the limit"),
        ("", "no orders"),
    ],
)
def test_invalid_file_raises(body, message, read):
    with pytest.raises(DataError, match=message):
        read(HEADER + body)


def test_real_files_have_the_counts_that_they_state(real_data):
    paths = list((real_data / "preflib").glob("*.[st]o[ci]"))
    assert len(paths) == 5
    for path in paths:
        stated, data = (
            dict(re.findall(r"# NUMBER (.*): (\d+)", path.read_text())),
            jaxrank.read(path),
        )
        dropped_count = sum(int(note.split()[2]) for note in data.notes[:-1])
        assert (data.n_items, data.n_graders) == (
            int(stated["ALTERNATIVES"]),
            int(stated["VOTERS"]),
        )
        assert len(data) + dropped_count == data.n_graders


def test_old_format_equals_the_new_one(read, assert_data_equal):
    old = "4\r\n1,d \r\n2,c: a, b\r\n3,b\r\n4,a\r\n3,3,2\r\n2,1,{4,3},2\r\n1,3,1\r\n"
    assert_data_equal(read(old), read(HEADER + "2: 1,{4,3},2\n1: 3,1\n"))
    with pytest.raises(DataError, match="states 3 voters"):
        read(old.removesuffix("1,3,1\r\n"))


def test_undecoded_name_raises(read):
    content = (HEADER.replace(": d", ": é") + "1: 1,2").encode("cp1252")
    with pytest.raises(DataError, match=r"^line 3.*--encoding"):
        read(content)
    assert "é" in read(content, encoding="cp1252").items
