import csv
import io
from types import SimpleNamespace

import pytest

from jaxrank import cli
from tests.cli.reviews import generate_reviews, write_csv


@pytest.fixture
def run_fit(tmp_path, monkeypatch, capsys):
    """Run `jaxrank fit` beside one.csv and two.csv, whose second task reverses the first."""
    monkeypatch.chdir(tmp_path)
    columns = ["grader", "item", "rank", "note"]
    write_csv("one.csv", columns, *generate_reviews())
    write_csv(
        "two.csv",
        [*columns, "task"],
        *([*row, "x"] for row in generate_reviews()),
        *([*row, "y"] for row in generate_reviews(-1)),
    )

    def run_fit(line, status=0):
        with pytest.raises(SystemExit) as exit_info:
            cli.run(["fit", *line.split()])
        out, err = capsys.readouterr()
        assert exit_info.value.code == status, err
        return SimpleNamespace(out=out, err=err, rows=list(csv.DictReader(io.StringIO(out))))

    return run_fit
