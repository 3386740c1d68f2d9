"""Every file format and dialect gives the same result as the clean file."""

import csv
import dataclasses
import io
import json
import subprocess
import sys
import uuid

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxrank
from jaxrank import Comparisons, DataError, Rankings, Scores
from jaxrank.io.escaping import unescape_label
from jaxrank.io.headers import MAX_COLUMNS
from jaxrank.io.sources import MAX_FILE_BYTES

COLUMNS = {
    "grader": ["José", "José", "Zoë", "Zoë"],
    "item": ["007", "7", "NA", "007"],
    "score": [7.5, 8, 6.25, 9],
}
MARKS = Scores(COLUMNS["item"], COLUMNS["score"], COLUMNS["grader"])
CLEAN = "grader,item,score\nJosé,007,7.5\nJosé,7,8\nZoë,NA,6.25\nZoë,007,9\n"
RECORDS = [dict(zip(COLUMNS, row, strict=True)) for row in zip(*COLUMNS.values(), strict=True)]
FILE_VARIANTS = {
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "quoted decimal commas": CLEAN.replace("7.5", '"7,5"').replace("6.25", '"6,25"'),
    "spaces and quotes": CLEAN.replace(",007", ', "007"').replace(",7,", ", 7\u00a0,"),
    "decomposed accents": CLEAN.replace("é", "e\u0301", 1),
    "Windows line ends": CLEAN.replace("\n", "\r\n"),
    "old Mac line ends": CLEAN.replace("\n", "\r"),
    "empty rows": "\n" + CLEAN.replace("\n", "\n\n,,\n"),
    "a title": "Essay 1, autumn; marks\n\n" + CLEAN,
    "a padded title": "Essay 1,,\n,,\n" + CLEAN,
    "a title on two lines": '"Essay 1\nautumn",,\n' + CLEAN,
    "trailing separators": CLEAN.replace("\n", ",\n").replace(",\n", "\n", 1),
    "JSON Lines": "\n".join(map(json.dumps, RECORDS)),
    "a JSON array": json.dumps(RECORDS, indent=2),
    **{
        encoding: CLEAN.encode(encoding)
        for encoding in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32")
    },
}


@pytest.mark.parametrize("variant", FILE_VARIANTS)
def test_file_variant_equals_the_clean_file(variant, read, assert_data_equal):
    assert_data_equal(read(FILE_VARIANTS[variant]), MARKS)


@pytest.mark.parametrize(
    "frame",
    [
        pd.DataFrame,
        lambda columns: (
            pd.DataFrame(columns).astype({"item": "category", "grader": object}).set_index("grader")
        ),
        lambda columns: pl.DataFrame(columns, strict=False),
        lambda columns: pl.DataFrame(columns, strict=False).cast({"item": pl.Categorical}),
        pa.table,
        dict,
    ],
)
def test_frames(frame, assert_data_equal):
    assert_data_equal(jaxrank.read(frame(COLUMNS)), MARKS)


def test_parquet(tmp_path, assert_data_equal):
    pd.DataFrame(COLUMNS).to_parquet(tmp_path / "marks.parquet")
    assert_data_equal(jaxrank.read(tmp_path / "marks.parquet"), MARKS)


def test_typed_ids_become_text(assert_data_equal):
    frame = pd.DataFrame(
        {"winner": [12.0, 20271234567.0], "loser": ["a", 12], "other": [[1], None]}
    )
    assert_data_equal(jaxrank.read(frame), Comparisons(["12", "20271234567"], ["a", "12"]))
    with pytest.raises(DataError, match=r"^row 2, column 'winner'.*empty"):
        jaxrank.read(pd.DataFrame({"winner": [1, None], "loser": [2, 3]}))


def create_workbook(path, **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def test_workbook(tmp_path, assert_data_equal):
    rows = [["Essay 1"], [], ["winner", "loser"], [12.0, "007"], [], ["007", 7]]
    path = create_workbook(tmp_path / "one.xlsx", About=[["Exported today"]], Data=rows)
    assert_data_equal(jaxrank.read(path), Comparisons(["12", "007"], ["007", "7"]))
    path = create_workbook(tmp_path / "two.xlsx", A=rows, B=[*rows, ["x"]])
    with pytest.raises(DataError, match=r"'A', 'B' each hold a table.*--sheet"):
        jaxrank.read(path)
    with pytest.raises(DataError, match=r"^row 7, column 'loser'"):
        jaxrank.read(path, sheet="B")
    with pytest.raises(DataError, match="no sheet 'C'"):
        jaxrank.read(path, sheet="C")


@pytest.mark.parametrize(
    ("header", "valid_row"),
    [
        ("1st,2nd,3rd", "a,b,c"),
        ("Q [a],Q [b],Q [c]", "1,2,3"),
        ("grader,item,score", "g,a,1"),
        ("winner,loser,grader", "a,b,g"),
    ],
)
@pytest.mark.parametrize("error", ["#N/A", "#DIV/0!"])
def test_formula_error_raises(header, valid_row, error, tmp_path, save_file):
    rows = [header.split(","), valid_row.split(","), [*valid_row.split(",")[:2], error]]
    for path in (
        create_workbook(tmp_path / "one.xlsx", Data=rows),
        save_file("\n".join(map(",".join, rows))),
    ):
        with pytest.raises(DataError, match=f"'{error}' is a formula's error") as caught:
            jaxrank.read(path)
        assert (caught.value.row, caught.value.column) == (3, rows[0][2])


def test_formula_error_in_an_unused_column_is_ignored(tmp_path):
    path = create_workbook(
        tmp_path / "one.xlsx", Data=[["winner", "loser", "mean"], ["#1", "#2", "#DIV/0!"]]
    )
    assert jaxrank.read(path).items.tolist() == ["#1", "#2"]


def test_short_rows_saved_by_pandas_do_not_split_an_id_in_two(read):
    frame = pd.DataFrame({"1st": [12, 14], "2nd": [13, 12], "3rd": [14, None]})
    assert jaxrank.read(frame).items.tolist() == ["12", "13", "14"]
    with pytest.raises(DataError, match=r"line 2, column '3rd': '14\.0' has a decimal point"):
        read(frame.to_csv(index=False))
    assert read("1st,2nd\n1.0,2.0\n2.0,3.0").items.tolist() == ["1.0", "2.0", "3.0"]


def test_a_merged_cell_belongs_to_each_of_its_rows(tmp_path, assert_data_equal):
    book = openpyxl.Workbook()
    for row in [list(COLUMNS), *zip(*COLUMNS.values(), strict=True)]:
        book.active.append(row)
    book.active.merge_cells("A2:A3")
    book.save(tmp_path / "merged.xlsx")
    assert_data_equal(jaxrank.read(tmp_path / "merged.xlsx"), MARKS)


def test_a_comma_that_could_be_either_mark_needs_the_option(read):
    text = "item;score\na;1,250\nb;3"
    with pytest.raises(DataError, match=r"line 2.*'1,250' could be.*--decimal"):
        read(text)
    assert read(text, decimal=",").score.tolist() == [1.25, 3]
    assert read(text, decimal=".").score.tolist() == [1250, 3]
    assert read(text + ",5").score.tolist() == [1.25, 3.5]
    with pytest.raises(DataError, match=r"'7\.5' is not a number"):
        read("item;score\na;7.5\nb;3,5")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "not a table"),
        (b"PK\x03\x04 cut short", "workbook cannot be opened"),
        (b"PAR1 cut short PAR1", "Parquet file cannot be read"),
        ('{"winner": "a", "loser": "b"}\n{"winner": ', "line 2.*not valid JSON"),
        ('{"winner": "a", "loser": "b"}\n[1]', "line 2.*must be an object"),
        ("winner,loser" + ",x" * MAX_COLUMNS, "limit of 16,384 columns"),
        (
            "item,rank\n" + "".join(f"i{rank},{rank}\n" for rank in range(10_001)),
            "more than 10,000 items",
        ),
    ],
    ids=range(7),
)
def test_unreadable_content_raises(content, message, read):
    with pytest.raises(DataError, match=message):
        read(content)


def test_unreadable_path_raises(tmp_path):
    with (tmp_path / "huge.csv").open("wb") as sparse:
        sparse.truncate(MAX_FILE_BYTES + 1)
    for name, message in {
        "huge.csv": "exceeds the limit",
        "*.csv": "cannot read",
        ".": "cannot read",
    }.items():
        with pytest.raises(DataError, match=message):
            jaxrank.read(tmp_path / name)


def test_a_file_of_many_blocks(save_file, assert_data_equal):
    winner, loser = (
        [f"student-{row * step % 5003:08}" for row in range(100_000)] for step in (7, 11)
    )
    text = "winner,loser\n" + "".join(
        f"{first},{second}\n" for first, second in zip(winner, loser, strict=True)
    )
    assert_data_equal(jaxrank.read(save_file(text)), Comparisons(winner, loser))
    assert_data_equal(jaxrank.read(save_file(text + " \n")), Comparisons(winner, loser))


def test_ids_with_colliding_hashes_stay_distinct(save_file, assert_data_equal, monkeypatch):
    monkeypatch.setattr("jaxrank.io.short_text.hash_rows", lambda *words: words[0])
    winner, loser = ([f"student-{(row + step) % 5}" for row in range(60_000)] for step in (0, 1))
    assert_data_equal(jaxrank.read({"winner": winner, "loser": loser}), Comparisons(winner, loser))


LABELS = st.text("ab07 ,;\t\n\"'=<é€名", min_size=1, max_size=6).filter(
    lambda text: text == text.strip() == unescape_label(text)
)


@given(
    st.lists(st.tuples(LABELS, LABELS, LABELS), max_size=8),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_labels_round_trip_in_every_dialect(
    tmp_path_factory, assert_data_equal, rows, separator, quoting, encoding
):
    rows, text = [("x", "y", "g"), *rows], io.StringIO()
    csv.writer(text, delimiter=separator, quoting=quoting).writerows(
        [("winner", "loser", "grader"), *rows]
    )
    path = tmp_path_factory.getbasetemp() / "dialect.csv"
    path.write_bytes(text.getvalue().encode(encoding))
    assert_data_equal(jaxrank.read(path), Comparisons(*zip(*rows, strict=True)))


def test_reading_a_clean_file_loads_neither_jax_nor_pandas(save_file):
    script = (
        "import sys, jaxrank; jaxrank.read(sys.argv[1]); "
        "assert not {'jax', 'pandas'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, save_file(CLEAN)], check=True)


def test_a_header_that_spans_lines_adds_no_row(read):
    assert read('"Time\ntaken",winner,loser\n1,a,b\n2,b,c\n').items.tolist() == ["a", "b", "c"]


def test_json_of_whole_columns_is_not_one_row(read):
    with pytest.raises(DataError, match="each record must be an object that holds one row"):
        read(pd.DataFrame({"winner": ["a", "b"], "loser": ["b", "c"]}).to_json())


def test_frames_of_mixed_types():
    loser = pd.Series(["a", np.float32(1)], dtype=object)
    assert jaxrank.read(
        pd.DataFrame({"winner": pd.Categorical([1, "a"]), "loser": loser})
    ).items.tolist() == ["1", "a"]
    with pytest.raises(DataError, match="not a table"):
        jaxrank.read({"winner": "a", "loser": 2})


def test_a_stored_number_is_never_read_as_thousands():
    with pytest.raises(DataError, match=r"'7\.125' has a point"):
        jaxrank.read({"item": ["a", "b"], "score": [7.125, 3]}, decimal=",")


def test_ids_stored_as_bytes_are_text():
    assert jaxrank.read({"winner": [b"a", b"b"], "loser": ["b", "a"]}).items.tolist() == ["a", "b"]


@pytest.mark.parametrize(
    ("encoding", "name"),
    [("cp1252", "José"), ("cp1250", "Michał"), ("cp1251", "Юля"), ("shift_jis", "山田")],
)
def test_legacy_encoding_is_named_or_raises(encoding, name, read):
    content = f"winner,loser\na,b\n{name},a\n".encode(encoding)
    with pytest.raises(DataError, match=r"^line 3, column 'winner'.*--encoding"):
        read(content)
    assert name in read(content, encoding=encoding).items
    with pytest.raises(DataError, match="is UTF-8, not"):
        read(content.decode(encoding), encoding=encoding)
    with pytest.raises(DataError, match="--encoding"):
        read(f"Q [{name}],Q [b]\n1,2".encode(encoding))


def test_unknown_encoding_raises(read):
    with pytest.raises(DataError, match="unknown encoding 'ansi-ish'"):
        read("winner,loser\na,b", encoding="ansi-ish")


@dataclasses.dataclass
class Review:
    grader: str
    item: str
    score: float


@pytest.mark.parametrize(
    "create_source",
    [
        lambda: io.StringIO(CLEAN),
        lambda: io.BytesIO(CLEAN.encode("utf-16")),
        lambda: io.BytesIO(pd.DataFrame(COLUMNS).to_parquet()),
        lambda: CLEAN.encode(),
        lambda: RECORDS,
        lambda: (Review(**record) for record in RECORDS),
        lambda: pd.DataFrame(COLUMNS).itertuples(),
        lambda: csv.DictReader(io.StringIO(CLEAN)),
        lambda: pl.LazyFrame(COLUMNS, strict=False),
        lambda: pyarrow.dataset.dataset(pa.table(COLUMNS)),
    ],
)
def test_buffers_records_and_lazy_frames(create_source, assert_data_equal):
    assert_data_equal(jaxrank.read(create_source()), MARKS)


@pytest.mark.parametrize("source", [[], [1, 2], [["a", "b"]], 7, None])
def test_source_that_is_no_table_raises(source):
    with pytest.raises(DataError, match="record"):
        jaxrank.read(source)


@pytest.mark.parametrize(
    "convert",
    [
        dict,
        pd.DataFrame,
        pl.DataFrame,
        pa.table,
        lambda columns: pa.table(columns).to_pandas(),
        lambda columns: pa.table(columns).to_pylist(),
        lambda columns: pd.DataFrame(columns).to_csv().encode(),
        lambda columns: pa.table(columns).to_pandas().to_csv().encode(),
        lambda columns: pd.DataFrame(columns).to_json(orient="records", lines=True).encode(),
    ],
)
@pytest.mark.parametrize("ids", [[12, 7, 3], ["b, c", "007", "a"]])
def test_list_valued_columns(convert, ids, assert_data_equal):
    orders, graders = [ids, ids[:0:-1]], ["g", "h"]
    expected = Rankings([list(map(str, order)) for order in orders], graders)
    assert_data_equal(jaxrank.read(convert({"grader": graders, "ranking": orders})), expected)
    columns = {"grader": graders, "item": [ids, ids[1:]], "rank": [[1, 2, 3], [2, 1]]}
    assert_data_equal(jaxrank.read(convert(columns)), expected)


def test_nested_list_is_a_tie_group(assert_data_equal):
    data = jaxrank.read([{"ranking": ["a", {"b", "c"}]}, {"ranking": [["a", "b"], "c"]}])
    assert_data_equal(data, Rankings([["a", {"b", "c"}], [{"a", "b"}, "c"]]))


def test_uuids_are_text():
    ids = [uuid.UUID(int=1), uuid.UUID(int=2)]
    columns = {"winner": ids[:1], "loser": ids[1:]}
    for source in columns, pd.DataFrame(columns):
        assert jaxrank.read(source).items.tolist() == list(map(str, ids))


@pytest.mark.parametrize("values", [np.array([2.0**53, 1]), np.array([20271235, 1], np.float32)])
def test_id_that_a_float_has_rounded_raises(values):
    with pytest.raises(DataError, match="rounded"):
        jaxrank.read(pa.table({"winner": values, "loser": ["a", "b"]}))


@pytest.mark.parametrize("last_row", ["b,c,x", "b,c"])
def test_quoted_cell_may_be_long(last_row, read):
    limit = csv.field_size_limit()
    comment = "word,\n" * 300_000
    assert len(read(f'winner,loser,comment\na,b,"{comment}"\n{last_row}\n')) == 2
    assert csv.field_size_limit() == limit


def test_distant_cell_matters_only_with_content_in_the_sheet_that_is_read(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["winner", "loser"])
    book.active.append(["a", "b"])
    book.active["ZZ90000"].number_format = "0.00"
    book.create_sheet("Notes")["ZZ90000"] = "x"
    book.save(tmp_path / "book.xlsx")
    assert len(jaxrank.read(tmp_path / "book.xlsx", sheet="Sheet")) == 1
    with pytest.raises(DataError, match="'Notes' has only 1 cell but extends to ZZ90000"):
        jaxrank.read(tmp_path / "book.xlsx")


@pytest.mark.parametrize("prefixes", [["", "a", "a\t", "é"], ["student-", "student-long ", "Z"]])
def test_many_distinct_ids_are_encoded_and_sorted(prefixes, assert_data_equal):
    numbers = np.random.default_rng(0).integers(0, 20_000, (2, 60_000)).tolist()
    winner, loser = (
        [f"{prefixes[row % len(prefixes)]}{number}" for row, number in enumerate(column)]
        for column in numbers
    )
    assert_data_equal(jaxrank.read({"winner": winner, "loser": loser}), Comparisons(winner, loser))
