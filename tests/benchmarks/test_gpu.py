import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from benchmarks.gpu import determinism
from benchmarks.gpu.agreement import CheckResult, compute_difference_ratio
from jaxrank.models import MODELS


def run_benchmark(arguments):
    command = [sys.executable, "-m", "benchmarks", "gpu", "--quick", *arguments.split()]
    return subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)


@pytest.mark.parametrize(
    ("other", "expected"),
    [
        (CheckResult(np.array([1.0, 2.4]), 0.4), True),
        (CheckResult(np.array([1.0, 2.6]), 0.4), False),
        (CheckResult(np.array([np.nan, 2.0]), 0.4), False),
        (CheckResult(np.array([1.0, 2.0]), np.nan), False),
        (CheckResult(np.array([1.0]), 9.0), False),
        (CheckResult(np.array([1.0, 2.0]), 0.4, converged=False), False),
    ],
)
def test_agreement_requires_finite_converged_values_within_both_margins(other, expected):
    ratio = compute_difference_ratio(CheckResult(np.array([1.0, 2.0]), 0.3), other)
    assert (ratio <= 1) == expected


def test_determinism_cases_cover_every_model_and_method():
    for name, model in MODELS.items():
        has_one_method = len(model.methods) == 1
        expected = {name if has_one_method else f"{name}-{method}" for method in model.methods}
        assert expected <= set(determinism.CASES)


def test_determinism_check_detects_one_bit_and_accepts_equal_nan():
    expected = {"score": np.array([1.0, 2.0]), "sd": np.full(2, np.nan)}
    actual = expected | {"score": np.array([1.0, np.nextafter(2.0, 3.0)])}
    assert determinism.describe_difference(expected, expected) == "equal"
    assert determinism.describe_difference(expected, actual) == "DIFFERENT: 1 of score"


def test_timeout_is_reported_as_a_failure():
    (failure,) = determinism.run_section(["median"], 30, time.monotonic(), is_cpu=True)
    assert "median" in failure
    assert "--timeout-seconds" in failure


@pytest.mark.slow
def test_quick_run_completes_every_section():
    process = run_benchmark("--sizes 100 --cases btl-map rank-average --timeout-seconds 900")
    assert process.returncode == 0, process.stderr
    assert "| btl-map | 100 |" in process.stdout
    assert "| btl-map | equal | equal |" in process.stdout
    assert "| agrees |" in process.stdout
