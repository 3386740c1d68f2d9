import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest

from jaxrank import cli
from jaxrank.cli import results
from tests.cli.reviews import STUDENTS, generate_reviews, write_csv

CACHED_PROGRAM = """
from jaxrank.cli.cache import replace_unreadable_entries
replace_unreadable_entries()
import jax
jax.jit(lambda x: x + 1)(1.0)
"""


def list_names(directory):
    return sorted(path.name for path in Path(directory).iterdir())


@pytest.mark.parametrize(
    ("column", "describe_grader"),
    [
        ("contact", lambda number: f"person{number}@school.test"),
        ("seat", lambda number: str(number + 100)),
        ("pair", lambda number: f"Table {number // 2}"),
        ("assignment", lambda number: f"Essay, read by Grader-{number}"),
    ],
)
def test_feedback_by_a_column_that_identifies_graders_is_rejected(column, describe_grader, run_fit):
    rows = (
        [*row[:3], describe_grader(int(row[0].removeprefix("grader-")))]
        for row in generate_reviews()
    )
    write_csv("named.csv", ["grader", "item", "rank", column], *rows)
    result = run_fit(f"named.csv --by {column} --model median --feedback pages", 2)
    assert "would name their graders" in result.err
    assert not Path("pages").exists()


def test_feedback_by_grader_is_rejected(run_fit):
    assert "name their graders" in run_fit("one.csv --by grader --feedback pages", 2).err


@pytest.mark.parametrize("has_own_students", [False, True])
def test_feedback_by_week_or_section_is_written(has_own_students, run_fit):
    rows = (
        [grader + group * has_own_students, item + group * has_own_students, rank, group]
        for group in "12"
        for grader, item, rank, _ in generate_reviews()
    )
    write_csv("groups.csv", ["grader", "item", "rank", "part"], *rows)
    run_fit("groups.csv --by part --model median --feedback pages")
    assert len(list_names("pages")) == 30 * (1 + has_own_students)


def test_file_that_another_run_creates_is_not_replaced(run_fit, monkeypatch):
    def write_as_another_run(*arguments, **keywords):
        Path("results/items.csv").write_text("another run")
        return "report"

    monkeypatch.setattr(results, "render_report", write_as_another_run)
    result = run_fit("one.csv --model median --out results --feedback pages", 2)
    assert f"{Path('results/items.csv')} was created during this run" in result.err
    assert (list_names("results"), list_names("pages")) == (["items.csv"], [])
    assert Path("results/items.csv").read_text() == "another run"


def test_former_pages_are_deleted_only_with_overwrite_and_user_files_never(run_fit):
    run_fit("one.csv --model median --feedback pages")
    Path("pages/index.html").write_text("<title>Feedback for all</title>")
    write_csv("next.csv", ["winner", "loser"], ["amy", "ben"])
    line = "next.csv --model rank-average --feedback pages"
    assert "30 pages for no student in this run" in run_fit(line, 2).err

    original = Path("pages/s00.html").read_bytes()
    Path("pages/s00.html").write_bytes(original.replace(b"</main>", b"Well done!</main>"))
    Path("pages/copy.html").write_bytes(original)
    assert "'copy.html', 's00.html'" in run_fit(f"{line} --overwrite", 2).err
    assert len(list_names("pages")) == len(STUDENTS) + 2

    for name in ("copy.html", "s00.html"):
        Path("pages", name).rename(name)
    run_fit(f"{line} --overwrite")
    assert list_names("pages") == ["amy.html", "ben.html", "index.html"]


def test_failed_write_names_its_path(run_fit, monkeypatch):
    def fill_disk(table, stream):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(results, "write_csv", fill_disk)
    message = run_fit("one.csv --model median --out results", 2).err
    assert f"cannot write {Path('results/items.csv')}: No space left" in message
    assert list_names("results") == []


@pytest.mark.parametrize(
    "line",
    [
        "fit one.csv --staff a.csv --staff=b.csv",
        "assign roster.csv --authors same --size 3 --size 4",
        "simulate --seed 1 --seed 1",
        "sweep --students 30 --students 60",
    ],
)
def test_repeated_single_valued_option_is_rejected(line, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.run(line.split())
    assert "takes one value, but was given 2 times" in capsys.readouterr().err


def test_truncated_cache_entry_is_replaced(tmp_path):
    environment = os.environ | {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    command = [sys.executable, "-c", CACHED_PROGRAM]
    subprocess.run(command, env=environment, check=True)
    (entry,) = tmp_path.glob("*-cache")
    entry.write_bytes(entry.read_bytes()[:100])
    process = subprocess.run(command, env=environment, check=True, capture_output=True, text=True)
    assert "Error reading" not in process.stderr
    assert entry.stat().st_size > 100
