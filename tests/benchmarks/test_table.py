import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy.sparse.csgraph import connected_components

from benchmarks import datasets, logistic, table
from tests.reference.btl import compute_btl_maximum


@pytest.mark.parametrize("prior_sd", [1.0, 3.0])
def test_exact_sd_matches_the_dense_reference_and_ignores_unjudged_items(prior_sd):
    winner, loser, *_ = datasets.sample_comparisons(20)
    expected_mode, covariance = compute_btl_maximum(winner, loser, 20, prior_sd)
    regression = logistic.build_regression(winner, loser, 22)
    mode = logistic.solve_exactly(regression, np.zeros(22), prior_sd)
    assert mode[:20] == pytest.approx(expected_mode, abs=1e-6)
    sd = logistic.compute_exact_sd(regression, mode, prior_sd)
    assert sd[:20] == pytest.approx(np.sqrt(covariance.diagonal()), rel=1e-6)


@pytest.mark.parametrize("name", table.GRAPHS)
def test_graph_is_connected_and_has_no_self_comparisons(name):
    first, second = table.GRAPHS[name](150, np.random.default_rng(0)).T
    assert (first != second).all()
    matrix = logistic.build_regression(first, second, 150).matrix
    assert connected_components(matrix.T @ matrix)[0] == 1


def test_adjacent_sections_share_exactly_one_bundle():
    bundles = datasets.sample_section_bundles(4, 25, 100, 5, np.random.default_rng(0))
    assert (np.diff(np.sort(bundles)) > 0).all()
    assert np.count_nonzero(np.ptp(bundles // 25, axis=1)) == 3


@pytest.mark.parametrize("student_count", [60, 61, 64])
def test_rankings_have_distinct_items_at_any_size(student_count):
    orders = datasets.sample_rankings(student_count).orders
    assert orders.shape == (student_count, 5)
    assert (np.diff(np.sort(orders)) > 0).all()


def test_coverage_ranks_only_judged_items():
    low, high = np.array([[np.nan, 1, 1], [np.nan, 1, 1]])
    assert datasets.compute_coverage(low, high, np.array([3.0, 2.0, 1.0])) == 0.5


@pytest.mark.parametrize("section", table.SECTIONS)
def test_section_produces_finite_values(section):
    if section == "peer":
        pytest.importorskip("sklearn", reason="the bench extra is not installed")
    row = next(table.SECTIONS[section].measure([50]))
    assert np.isfinite([value for value in row.values() if isinstance(value, float)]).all()


def test_python_path_selects_the_measured_checkout(tmp_path):
    for package in "jaxrank", "benchmarks":
        (tmp_path / package).mkdir()
        (tmp_path / package / "__init__.py").write_text("")
    root = Path(__file__).parents[2]
    script = "import benchmarks, jaxrank; print(benchmarks.__file__, jaxrank.__file__, sep='\\n')"
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    output = subprocess.check_output(
        [sys.executable, "-c", script], cwd=root, env=environment, text=True
    )
    assert [Path(line).parents[1] for line in output.splitlines()] == [root, tmp_path]
