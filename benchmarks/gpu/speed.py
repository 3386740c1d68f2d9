"""The time of `from_indices`, `fit` and `fit.table()`, from host arrays to host columns."""

from collections.abc import Collection, Sequence
from functools import partial
from importlib.util import find_spec
from itertools import product

import jax
import numpy as np

import jaxrank
from benchmarks.console import Row, print_table
from benchmarks.datasets import IndexArrays, sample_comparisons, sample_rankings
from benchmarks.gpu.workers import DEVICE_ENVIRONMENT, WorkerError, create_pool, wait_for_result
from benchmarks.timing import time_call
from jaxrank.models import Model

WORKLOADS = {
    "btl-map": (jaxrank.BTL(prior_sd=1.0), "map", sample_comparisons),
    "bayesrank-ep": (jaxrank.BayesRank(), "ep", sample_rankings),
}
TARGET_MILLISECONDS = {1_000_000: 100, 10_000_000: 1000}


def time_stages(arrays: IndexArrays, model: Model, method: str) -> tuple[list[float], jaxrank.Fit]:
    """Return the seconds of build, fit and table. Device work still queued counts as table time."""
    build_seconds, data = time_call(arrays.build_data)
    fit_seconds, fit = time_call(partial(jaxrank.fit, data, model, method))
    table_seconds, _ = time_call(lambda: [np.asarray(column) for column in fit.table().values()])
    return [build_seconds, fit_seconds, table_seconds], fit


def measure_workload(name: str, student_count: int) -> tuple[Row, np.ndarray]:
    """Return a row of timings, and the fitted scores."""
    model, method, sample_arrays = WORKLOADS[name]
    arrays = sample_arrays(student_count)
    device = jax.devices()[0]  # initializes the backend before the first timed call
    durations, fit = [], None
    for _ in range(1 + (3 if student_count > 1_000_000 else 7)):
        fit = None  # releases the previous fit's device memory
        stage_seconds, fit = time_stages(arrays, model, method)
        durations.append([*stage_seconds, sum(stage_seconds)])
    assert fit is not None
    build, fitting, table, total = 1000 * np.median(durations[1:], axis=0)
    memory = device.memory_stats() or {}
    row: Row = {
        "case": name,
        "students": f"{student_count:,}",
        "build, ms": build,
        "fit, ms": fitting,
        "table, ms": table,
        "total, ms": total,
        "H100 target, ms": TARGET_MILLISECONDS.get(student_count, ""),
        "first call, s": durations[0][-1],
        "process's device peak, GB": memory.get("peak_bytes_in_use", np.nan) / 1e9,
        "converged": fit.converged,
    }
    return row, np.asarray(fit.score, np.float32)


def measure_pytorch(jaxrank_score: np.ndarray) -> Row:
    from benchmarks.gpu import pytorch_peer  # PyTorch is optional, and only this worker loads it

    return pytorch_peer.measure_lbfgs(sample_comparisons(len(jaxrank_score)), jaxrank_score)


def run_section(names: Collection[str], sizes: Sequence[int], deadline: float) -> list[str]:
    """Print the timings of jaxrank and then those of PyTorch. Return the failures."""
    failures, btl_results = [], []

    def generate_jaxrank_rows():
        with create_pool(DEVICE_ENVIRONMENT, 1) as pool:
            for size, name in product(sizes, filter(names.__contains__, WORKLOADS)):
                try:
                    task = pool.apply_async(measure_workload, (name, size))
                    row, score = wait_for_result(task, deadline)
                except WorkerError as error:
                    failures.append(f"speed, {name} at {size:,} students: {error}")
                    continue
                if not row["converged"]:
                    failures.append(f"speed, {name} at {size:,} students: did not converge")
                if name == "btl-map":
                    btl_results.append((row["total, ms"], score))
                yield row

    def generate_pytorch_rows():
        with create_pool(DEVICE_ENVIRONMENT, 1) as pool:
            for milliseconds, score in btl_results:
                try:
                    row = wait_for_result(pool.apply_async(measure_pytorch, (score,)), deadline)
                except WorkerError as error:
                    failures.append(f"speed, PyTorch at {len(score):,} students: {error}")
                    continue
                yield row | {"over jaxrank's total": row["PyTorch scores, ms"] / milliseconds}

    print_table(generate_jaxrank_rows())
    if find_spec("torch") is None:
        print("Skipped the L-BFGS peer: PyTorch is not installed.\n", flush=True)
    elif btl_results:
        print_table(generate_pytorch_rows())
    return failures
