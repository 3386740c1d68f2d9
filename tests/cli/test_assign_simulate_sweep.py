import io
import re

import pandas as pd
import pytest
from typer.testing import CliRunner

import jaxrank
from jaxrank.cli import app
from jaxrank.data import Pool

STUDENTS = ["007", "7", "NA", "=1+1", *(f"s{number:02}" for number in range(8))]
SWEEP = "sweep --students 23 --size 3 --model btl --prior-sd 3 --trials 50"


@pytest.fixture
def run_cli(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "roster.csv").write_text("\n".join(["student", *STUDENTS]))
    return lambda line: CliRunner().invoke(app, line.split(), catch_exceptions=False)


def parse_output(result):
    assert result.exit_code == 0, result.stderr
    return pd.read_csv(io.StringIO(result.stdout), dtype=str, keep_default_na=False)


def test_assign_prints_bundles_and_a_seed_that_reproduces_them(run_cli):
    result = run_cli("assign roster.csv --authors same --size 3")
    rows = parse_output(result)
    assert list(rows) == ["grader", "bundle", "item"]
    assert rows["item"].value_counts().to_dict() == {
        name.replace("=", "'="): 3 for name in STUDENTS
    }
    assert (rows["grader"] != rows["item"]).all()
    seed = re.search(r"--seed \d+", result.stderr)[0]
    assert run_cli(f"assign roster.csv --authors same --size 3 {seed}").stdout == result.stdout


def test_assign_excludes_teammates_items(run_cli, tmp_path):
    team = {name: number // 3 for number, name in enumerate(STUDENTS)}
    (tmp_path / "teams.csv").write_text(
        "\n".join(["student,team", *(f"{name},t{n}" for name, n in team.items())])
    )
    rows = parse_output(run_cli("assign roster.csv --authors same --teams teams.csv --size 9"))
    assert len(rows) == 12 * 9
    assert all(
        team[grader.lstrip("'")] != team[item.lstrip("'")] for grader, _, item in rows.to_numpy()
    )

    (tmp_path / "work.csv").write_text("team\nt0\nt1\nt2\nt3")
    rows = parse_output(run_cli("assign work.csv --authors teams.csv --size 3"))
    assert len(rows) == 12 * 3
    assert all(f"t{team[grader.lstrip(chr(39))]}" != item for grader, _, item in rows.to_numpy())


def test_assign_counts_pending_output_and_history(run_cli, tmp_path):
    run_cli("assign roster.csv --authors same --size 8 --out first.csv")
    first = pd.read_csv("first.csv", dtype=str, keep_default_na=False)
    both = pd.concat(
        [
            first,
            parse_output(run_cli("assign roster.csv --authors same --size 3 --pending first.csv")),
        ]
    )
    assert not both.duplicated(["grader", "item"]).any()

    (tmp_path / "history.csv").write_text(
        "\n".join(["grader,item,rank", *(f"ta,{s},{n}" for n, s in enumerate(STUDENTS[2:]))])
    )
    rows = parse_output(
        run_cli(
            "assign roster.csv --authors none --grader ta --size 2 "
            "--history history.csv --policy random"
        )
    )
    assert set(rows["item"]) == {"007", "7"}


def test_assign_gives_several_bundles_with_one_anchor_each(run_cli, tmp_path):
    (tmp_path / "judges.csv").write_text("grader\nj1\nj2")
    (tmp_path / "anchors.csv").write_text("item\nmodel-answer")
    rows = parse_output(
        run_cli(
            "assign roster.csv --authors none --graders judges.csv "
            "--bundles 3 --size 3 --anchors anchors.csv"
        )
    )
    assert rows["item"].value_counts().to_dict() == {"model-answer": 6} | {
        s.replace("=", "'="): 1 for s in STUDENTS
    }


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("assign roster.csv --authors same --out roster.csv --overwrite", "is an input"),
        ("assign roster.csv --authors same --out nowhere/a.csv", "does not exist"),
        ("assign roster.csv --authors same --size 12", "too large"),
        (
            "assign roster.csv --authors same --pending roster.csv",
            "roster.csv: .*none is the grader",
        ),
        ("simulate --out roster.csv", "exists"),
        ("simulate --out a.csv --truth a.csv", "another output"),
        ("simulate --model median", "cannot simulate"),
    ],
)
def test_invalid_request_changes_no_file(run_cli, tmp_path, line, message):
    before = (tmp_path / "roster.csv").read_text()
    with pytest.raises(jaxrank.DataError, match=message):
        run_cli(line)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"roster.csv": before}


@pytest.mark.parametrize(
    "line",
    [
        "assign roster.csv",
        "assign roster.csv --authors none",
        "simulate --set colour=1",
        "simulate --set alpha=1,2",
        "sweep --students many",
        "sweep --tau 0.8 --reviews 3",
    ],
)
def test_invalid_options_exit_with_status_2(run_cli, line):
    assert run_cli(line).exit_code == 2


@pytest.mark.parametrize(
    ("options", "size", "reviews"), [("--reviews 10", 5, 10), ("--size 2 --reviews 4", 2, 4)]
)
def test_simulated_file_round_trips(run_cli, options, size, reviews):
    model = "--model rbtl --prior-sd 2 --set a=0.5"
    run_cli(f"simulate --students 50 {model} --seed 4 --out class.csv --truth truth.csv {options}")
    expected = jaxrank.simulate(
        50, jaxrank.RBTL(prior_sd=2, a=0.5), size=size, reviews=reviews, seed=4
    )
    data, truth = jaxrank.read("class.csv"), pd.read_csv("truth.csv")
    assert type(data) is type(expected.data)
    (data,), (expected_data,) = (Pool.of(part).canonical.parts for part in (data, expected.data))
    assert data.get_entries()[1].tolist() == expected_data.get_entries()[1].tolist()
    assert data.grader.tolist() == expected_data.grader.tolist()
    assert truth["student"].tolist() == data.items.tolist()
    assert truth["score"].to_numpy() == pytest.approx(expected.score)


def test_sweep_writes_files_and_resumes_only_a_matching_checkpoint(run_cli, tmp_path):
    result = run_cli(f"{SWEEP} --reviews 2,3 --out results")
    expected = jaxrank.sweep(
        23, size=3, reviews=[2, 3], model=jaxrank.BTL(prior_sd=3.0), trials=50
    ).table
    assert parse_output(result)["tau"].astype(float).tolist() == pytest.approx(
        expected["tau"].tolist()
    )
    assert (tmp_path / "results/sweep.csv").read_text() == result.stdout
    assert len(pd.read_csv("results/trials.csv")) == 100
    assert (tmp_path / "results/sweep.png").read_bytes().startswith(b"\x89PNG")
    assert run_cli(f"{SWEEP} --reviews 2,3 --out results").stdout == result.stdout
    with pytest.raises(jaxrank.DataError, match="never mixed"):
        run_cli(f"{SWEEP} --out results")
    (tmp_path / "results/checkpoint.jsonl").unlink()
    assert run_cli(f"{SWEEP} --out results").exit_code == 2


def test_sweep_finds_review_count_for_tau(run_cli):
    result = run_cli(f"{SWEEP} --tau 0.45")
    (row,) = parse_output(result).itertuples()
    assert float(row.tau) >= 0.45
    assert f"each student needs {row.reviews} reviews" in result.stderr


def test_assign_lists_unmatched_ids(run_cli, tmp_path):
    (tmp_path / "teams.csv").write_text("student,team\ns00,a\ns01,a\ns2,a\ns03,")
    notes = run_cli("assign roster.csv --authors same --teams teams.csv").stderr
    assert "neither an author nor a grader: 's2'" in notes
    assert "In no team: " in notes
    with pytest.raises(jaxrank.DataError, match="'S01' also occurs with different letter case"):
        run_cli("assign roster.csv --authors same --grader S01 --grader s02")


def test_assign_applies_read_options_to_history(run_cli, tmp_path):
    rows = (
        f"{task},ta,{s},{n}"
        for task, items in (("x", STUDENTS[2:]), ("y", STUDENTS))
        for n, s in enumerate(items)
    )
    (tmp_path / "history.csv").write_text("\n".join(["task,who,item,rank", *rows]))
    line = (
        "assign roster.csv --authors none --grader ta --size 2 --policy random"
        " --history history.csv"
    )
    assert set(parse_output(run_cli(f"{line} --where task=x --column grader=who"))["item"]) == {
        "007",
        "7",
    }


def test_sweep_of_a_baseline_simulates_the_default_model(run_cli):
    row = parse_output(run_cli("sweep --students 23 --size 3 --model median --trials 2")).iloc[0]
    assert (row["truth"], row["model"]) == ("BayesRank()", "Median()")


def test_empty_students_option_exits_with_status_2(run_cli):
    assert run_cli("sweep --students=").exit_code == 2


def test_pending_file_may_have_no_rows(run_cli, tmp_path):
    (tmp_path / "pending.csv").write_text("grader,bundle,item\n")
    assert (
        len(
            parse_output(
                run_cli("assign roster.csv --authors same --grader s01 --pending pending.csv")
            )
        )
        == 5
    )
