import csv
import os
import stat
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import kendalltau

import jaxrank
from jaxrank import cli
from jaxrank.assignment import POLICIES
from jaxrank.cli import output
from jaxrank.cli.cache import enable_compilation_cache
from jaxrank.cli.course import AssignmentDataset
from jaxrank.data.screening import screen_judgements
from jaxrank.models import MODELS
from jaxrank.results.record import FitRecord
from tests.cli.reviews import STUDENTS, TRUTH, generate_reviews, write_csv
from tests.reference.peer_marks import sample_marks

HEADER = ["item", "rank", "score", "sd", "rank_low", "rank_high", "judgements"]


def test_piped_output_is_csv_equal_to_the_fit(run_fit):
    result, table = run_fit("one.csv"), jaxrank.fit(jaxrank.read("one.csv")).table()
    assert result.out.splitlines()[0] == ",".join(HEADER)
    for name in HEADER[1:]:
        np.testing.assert_allclose(
            [float(row[name]) for row in result.rows], table[name], rtol=1e-6
        )
    assert {row["item"] for row in result.rows} == {"'=1+1", "\\x1b[2J", *STUDENTS} - {
        "=1+1",
        "\x1b[2J",
    }
    assert 'by "ep"' in result.err


def test_terminal_table_escapes_labels(run_fit, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "dumb")
    printed = run_fit("one.csv").out
    assert all(text in printed for text in ("rank 90%", " =1+1", "<b>x</b>", "[red]", "\\x1b[2J"))
    assert "\x1b" not in printed


def test_long_table_is_truncated(capsys):
    output.print_table({"item": np.arange(1000, 2000), "rank": np.arange(1.0, 1001)})
    printed = capsys.readouterr().out
    assert ("1000" in printed, "1500" in printed, "1999" in printed, "960" in printed) == (
        True,
        False,
        True,
        True,
    )


def test_progress_is_shown_only_after_the_delay(monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    for delay_seconds, expected in ((60, False), (0, True)):
        monkeypatch.setattr(output, "_PROGRESS_DELAY_SECONDS", delay_seconds)
        with output.show_progress() as progress:
            progress("sampling", 1, 4)
            time.sleep(0.3)
        out, err = capsys.readouterr()
        assert (out, "Sampling" in err) == ("", expected)


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("fit", MODELS),
        ("simulate", [name for name, model in MODELS.items() if model.gives_probabilities]),
        ("assign", POLICIES),
        ("sweep", MODELS),
        ("sweep", POLICIES),
    ],
)
def test_command_help_lists_the_registries(command, expected, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.run([command, "--help"])
    assert f"{','.join(expected)}." in "".join(capsys.readouterr().out.split())


def test_undefined_column_is_blank(run_fit):
    assert {
        row["sd"] + row["rank_low"] for row in run_fit("one.csv --model rank-average").rows
    } == {""}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("missing.csv", "cannot read 'missing.csv'"),
        ("two.csv", "two.csv: column 'task'"),
        ("one.csv --by week", "no column 'week'"),
        ("one.csv --column rank=note", "line 2, column 'note'"),
        ("two.csv --by task --model rbtl", "task 'x': no grader is the author"),
        ("one.csv --model elo", "choose from bayesrank, btl"),
        ("one.csv --method map", "choose from auto"),
        ("one.csv --model rank-average --prior-sd 1", "no prior"),
        ("one.csv --prior-sd -1", "prior_sd must"),
        ("one.csv --bands A=70,B=0", "--staff-marks"),
        ("one.csv --out one.csv/results", "one.csv is a file"),
        ("one.csv --out all --feedback all", "names every student"),
        ("one.csv --staff list.csv", "list.csv: none of the staff"),
        ("one.csv --roster list.csv", "is on the roster"),
        ("one.csv --staff-marks list.csv", "list.csv: 'typo' is not in the export"),
    ],
)
def test_invalid_input_exits_with_status_2_and_one_message(line, message, run_fit):
    write_csv("list.csv", ["item", "score", "grader"], ["typo", 50, "ta"])
    result = run_fit(line, status=2)
    assert (result.out, len(result.err.splitlines())) == ("", 1)
    assert message in result.err


def test_by_matches_separate_fits(run_fit):
    rows = run_fit("two.csv --by task").rows
    assert list(rows[0]) == [*HEADER, "task"]
    for task in "xy":
        grouped = {row["item"]: float(row["score"]) for row in rows if row["task"] == task}
        separate = {
            row["item"]: float(row["score"]) for row in run_fit(f"two.csv --where task={task}").rows
        }
        assert grouped == pytest.approx(separate, abs=0.02)
    assert {row["judgements"] for row in run_fit("two.csv --pool --model rank-average").rows} == {
        "10"
    }


def test_roster_lists_unjudged_items_last(run_fit):
    write_csv("roster.csv", ["student"], *([student] for student in ["late", *STUDENTS[:-1]]))
    result = run_fit("one.csv --roster roster.csv")
    assert list(result.rows[-1].values()) == ["late", "", "", "", "", "", "0"]
    assert "not on the roster: 's21'" in result.err


def test_staff_marks_give_every_item_a_mark_and_a_band(run_fit):
    tasks = (("x", 1), ("y", -1))
    marks = (
        [item, 60 + 8 * sign * TRUTH[item], task] for item in STUDENTS[2::5] for task, sign in tasks
    )
    write_csv("staff.csv", ["item", "mark", "task"], *marks)
    rows = run_fit(
        "two.csv --by task --staff-marks staff.csv --bands A=70,B=50,C=0 --feedback pages"
    ).rows
    for task, sign in tasks:
        known = [row for row in rows if row["task"] == task and row["item"] in TRUTH]
        assert (
            np.mean([abs(float(row["mark"]) - 60 - 8 * sign * TRUTH[row["item"]]) for row in known])
            < 5
        )
    for row in rows:
        assert row["band"] == "CBA"[(float(row["mark"]) >= 50) + (float(row["mark"]) >= 70)]
        assert sum(float(row[f"p_{band}"]) for band in "ABC") == pytest.approx(1, abs=1e-5)
    assert Path("pages/s00.html").read_text("utf-8").count("Estimated mark") == 2


def test_staff_graders_are_trusted(run_fit):
    write_csv("staff.csv", ["grader"], ["grader-3"], ["absent"])
    result, fit = (
        run_fit("one.csv --staff staff.csv"),
        jaxrank.fit(jaxrank.read("one.csv"), staff=["grader-3"]),
    )
    np.testing.assert_allclose(
        [float(row["score"]) for row in result.rows], fit.table()["score"], rtol=1e-6
    )
    assert "'absent'" in result.err


def test_out_writes_three_files_and_replaces_them_only_with_overwrite(run_fit):
    result = run_fit("two.csv --by task --out results")
    assert sorted(path.name for path in Path("results").iterdir()) == [
        "graders.csv",
        "items.csv",
        "report.html",
    ]
    assert Path("results/items.csv").read_text("utf-8") == result.out
    graders = list(csv.DictReader(Path("results/graders.csv").read_text("utf-8").splitlines()))
    assert (len(graders), list(graders[0])[:2], list(graders[0])[-2:]) == (
        60,
        ["grader", "reliability"],
        ["flag", "task"],
    )
    assert Path("results/report.html").read_text("utf-8").count("<section") == 2
    Path("results/items.csv").write_text("existing")
    assert "--overwrite" in run_fit("one.csv --out results", status=2).err
    assert "is an input" in run_fit("results/items.csv --out results --overwrite", status=2).err
    assert Path("results/items.csv").read_text() == "existing"
    assert run_fit("one.csv --out results --overwrite").out == Path("results/items.csv").read_text(
        "utf-8"
    )


def test_write_failure_leaves_no_file(run_fit):
    Path("pages").mkdir()
    Path("pages/s05.html").write_text("existing")
    run_fit("one.csv --out results --feedback pages", status=2)
    assert [*Path("results").iterdir(), *Path("pages").iterdir()] == [Path("pages/s05.html")]
    assert Path("pages/s05.html").read_text() == "existing"


def test_comments_are_included_only_when_requested(run_fit):
    run_fit("one.csv --feedback plain")
    run_fit("one.csv --feedback full --comments note")
    assert len(list(Path("plain").iterdir())) == 30
    assert "on piece" not in Path("plain/s00.html").read_text("utf-8")
    page = Path("full/s00.html").read_text("utf-8")
    assert page.count("on piece") == page.count("on piece 8.") == 5
    assert "grader-" not in page


def test_non_convergence_is_reported_in_every_output(run_fit, monkeypatch):
    def create_failed_record(**fields):
        return replace(FitRecord(**fields), converged=False, convergence_message="cut short")

    monkeypatch.setattr("jaxrank.fitting.api.FitRecord", create_failed_record)
    result = run_fit("one.csv --out results --feedback pages", status=3)
    assert len(result.rows) == 30
    assert "cut short" in result.err
    assert "did not converge" in result.err.splitlines()[-1]
    assert "did not converge" in Path("results/report.html").read_text("utf-8")
    assert "provisional" in Path("pages/s00.html").read_text("utf-8")


@pytest.mark.parametrize("model", ["btl", "rbtl", "bayesrank"])
def test_real_data_ranking_agrees_with_experts(model, run_fit, real_data):
    directory = real_data / "jones-alcock-calculus"
    truth = {
        row["item"]: row["truth"]
        for row in csv.DictReader((directory / "truth.csv").read_text().splitlines())
    }
    Path("class.csv").symlink_to(directory / "comparisons.csv")
    rows = run_fit(f"class.csv --model {model}").rows
    assert (
        kendalltau(
            [float(row["score"]) for row in rows], [float(truth[row["item"]]) for row in rows]
        )[0]
        >= 0.52
    )


@pytest.mark.parametrize(
    ("arguments", "status", "unused_packages"),
    [
        ("--help", 0, {"jax", "numpy", "pandas", "pyarrow"}),
        ("--version", 0, {"jax", "numpy", "pandas", "pyarrow"}),
        ("fit missing.csv", 2, {"jax"}),
    ],
)
def test_startup_does_not_import_unused_packages(arguments, status, unused_packages, tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "jaxrank", *arguments.split()]
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    process = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert process.returncode == status
    modules = {line.split("|")[-1].strip() for line in process.stderr.splitlines()}
    assert not unused_packages & {module.partition(".")[0] for module in modules}


@pytest.mark.skipif(sys.platform != "linux", reason="the cache is located by XDG_CACHE_HOME")
def test_compilation_cache_is_private_or_disabled(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {"XDG_CACHE_HOME": str(tmp_path)})
    enable_compilation_cache()
    directory = Path(os.environ.pop("JAX_COMPILATION_CACHE_DIR"))
    assert (directory.parent, stat.S_IMODE(directory.stat().st_mode)) == (tmp_path, 0o700)
    assert int(os.environ["JAX_COMPILATION_CACHE_MAX_SIZE"]) > 0
    directory.chmod(0o777)
    enable_compilation_cache()
    assert "JAX_COMPILATION_CACHE_DIR" not in os.environ


def test_staff_marks_accept_roster_headers(run_fit):
    write_csv("staff.csv", ["Student", "Mark"], ["s00", 80], ["s10", 60], ["s20", 40])
    marks = {row["item"]: row["mark"] for row in run_fit("one.csv --staff-marks staff.csv").rows}
    assert [float(marks[item]) for item in ("s00", "s10", "s20")] == [80, 60, 40]


def test_notes_list_items_and_comments_without_a_page(run_fit):
    write_csv(
        "authors.csv",
        ["item", "author"],
        *([item, f"by {item}"] for item in STUDENTS[:-1]),
        ["typo", "x"],
    )
    rows = [
        [*row, "nobody" if number == 0 else row[1]] for number, row in enumerate(generate_reviews())
    ]
    write_csv("about.csv", ["grader", "item", "rank", "note", "about"], *rows)
    err = run_fit("about.csv --authors authors.csv --feedback pages --comments note=about").err
    assert "No author is listed for 's21'" in err
    assert "not judged or on the roster: 'typo'" in err
    assert "Left out 1 comment about 'nobody'" in err


def test_feedback_directory_with_a_report_is_rejected(run_fit):
    run_fit("one.csv --model median --out results")
    assert "names every student" in run_fit("one.csv --feedback results", 2).err


def test_narrow_terminal_drops_columns_without_wrapping_numbers(monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", "60")
    names = [*HEADER[1:], "mark", "mark_low", "mark_high", *(f"p_{band}" for band in "ABCDF")]
    output.print_table(
        {"item": np.array(["s01"]), **{name: np.array([10.25 + n]) for n, name in enumerate(names)}}
    )
    printed = " ".join(capsys.readouterr().out.split())
    assert "s01 10.25 13.25 to 14.25 16.25 17.25 to 18.25" in printed
    assert "Not shown: p A, p B, p C, p D, p F, sd, score, judgements." in printed


def test_outputs_omit_self_assessments_and_name_graders_to_check(run_fit):
    item, mark, grader = sample_marks(0, size=3)
    mark[60] = 0
    rows = [*zip(grader, item, mark, ["peer"] * len(item), strict=True), (5, 5, 100, "my own")]
    write_csv("marks.csv", ["grader", "item", "score", "note"], *rows)
    options = "--model median --authors same --out out --feedback pages --comments note"
    notes = run_fit(f"marks.csv {options}").err
    assert "Left out 1 self-assessment" in notes
    assert "Graders to check: '20'" in notes
    assert Path("out/graders.csv").read_text("utf-8").splitlines()[1].startswith("20,")
    assert "120 marks" in Path("out/report.html").read_text("utf-8")
    assert "my own" not in Path("pages/5.html").read_text("utf-8")


def test_staff_marks_without_a_grader_are_not_resubmissions():
    dataset = AssignmentDataset([jaxrank.Scores(["x", "y"], [1, 2], ["ann", "ann"])])
    dataset.add_staff_marks(jaxrank.Scores(["x", "x"], [60, 70]))
    assert len(screen_judgements(dataset.create_pool()).scores) == 4
