"""Covariates and several criteria of comparisons on the command line."""

from pathlib import Path

import numpy as np
import pytest

import jaxrank
from tests.cli.reviews import read_csv, write_csv


@pytest.fixture
def export(run_fit):
    """Write comparisons on two criteria, in which a unit of length is worth 1."""
    rng = np.random.default_rng(0)
    quality, rows = rng.normal(size=(20, 1)) + 0.5 * rng.normal(size=(20, 2)), []
    for index in range(300):
        pair, length = rng.choice(20, 2, replace=False), rng.normal(size=2).round(2)
        for name, values in zip(("Logic", "Style"), quality.T, strict=True):
            winner = pair[np.argmax(values[pair] + length + rng.gumbel(size=2))]
            rows.append([f"g{index % 15}", name, *(f"s{x}" for x in (*pair, winner)), *length])
    header = "grader", "Criterion", "left", "right", "winner", "length_a", "length_b"
    write_csv("pairs.csv", header, *rows)
    return "pairs.csv --model btl --covariate length"


def test_covariate_coefficient_is_recovered(run_fit, export):
    result = run_fit(f"{export} --where Criterion=Style")
    estimate = float(result.err.split("Coefficient of length: ")[1].split()[0])
    assert estimate == pytest.approx(1, abs=0.4)


def test_criteria_give_the_joint_fit_and_a_report(run_fit, export):
    options = "--rubric --weight logic=2 --weight style=1 --out out --feedback pages"
    result = run_fit(f"{export} {options}")
    data = jaxrank.read("pairs.csv", criteria=True, covariates="length")
    fit = jaxrank.fit(data, jaxrank.BTL(), criterion_weights={"Logic": 2, "Style": 1})
    expected = {"score": fit.score} | {f"score: {x}": fit.criteria[x].score for x in fit.criteria}
    for name, values in expected.items():
        actual = [float(row[name]) for row in result.rows]
        np.testing.assert_allclose(actual, values[fit.order], atol=2e-3)
    assert read_csv("out/items.csv") == result.rows
    assert not any(row["flag"] for row in read_csv("out/graders.csv"))
    report = Path("out/report.html").read_text("utf-8")
    assert "Style: Coefficient of length" in report and "Logic: above s" in report
    assert len(list(Path("pages").glob("*.html"))) == 20


def test_total_of_criteria_has_no_sandwich_interval(run_fit, export):
    assert "total of criteria" in run_fit(f"{export} --rubric --interval sandwich", 2).err
