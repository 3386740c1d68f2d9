"""Check that the device and the CPU give the same results, within rounding or sampling error."""

from collections.abc import Collection
from functools import partial
from typing import NamedTuple

import jax
import numpy as np

import jaxrank
from benchmarks.console import print_table
from benchmarks.gpu import inputs
from benchmarks.gpu.determinism import fit_case
from benchmarks.gpu.workers import (
    CPU_ENVIRONMENT,
    DEVICE_ENVIRONMENT,
    WorkerError,
    create_pool,
    wait_for_result,
)
from benchmarks.timing import time_call
from jaxrank.arrays import Pairs, solve
from jaxrank.numerics.chains import diagnose

MAX_STANDARD_ERRORS = 5.5
"""For a Monte Carlo estimate. Chance almost never exceeds it, even among hundreds of estimates."""


class CheckResult(NamedTuple):
    values: np.ndarray
    margin: np.ndarray | float
    """Two results agree if their values differ by at most the root sum of squared margins."""
    converged: bool = True


def compute_difference_ratio(first: CheckResult, second: CheckResult) -> float:
    """Return the largest difference over the allowed difference; above 1 is a mismatch."""
    if first.values.shape != second.values.shape or not (first.converged and second.converged):
        return np.inf
    ratios = np.abs(first.values - second.values) / np.hypot(first.margin, second.margin)
    return float(np.nan_to_num(ratios, nan=np.inf).max())


def check_fit(name: str, tolerance: float, student_count: int, _seed: int) -> CheckResult:
    """Compare scores within `tolerance`, and sds, reliabilities and parameters within 0.01."""
    fit = fit_case(name, student_count)
    # arcsinh makes the comparison relative for large parameters, such as the range of marks.
    parameters = np.arcsinh([value for value in fit.params.values() if np.isfinite(value)])
    defined = [values for values in (fit.sd, fit.reliability) if not np.isnan(values).all()]
    values = np.concatenate([fit.score, parameters, *defined])
    allowed = np.where(np.arange(len(values)) < len(fit.score), tolerance, 0.01)
    return CheckResult(values, allowed / 2**0.5, fit.converged)


def check_gradient(student_count: int, _seed: int) -> CheckResult:
    data = inputs.build_comparisons(student_count, inputs.keep_order)

    def compute_first_score(weight: jax.Array) -> jax.Array:
        pairs = Pairs(data.winner, data.loser, weight=weight)
        return solve(jaxrank.BTL(1.0), pairs, student_count).mean[0]

    gradient = jax.grad(compute_first_score)(np.ones(len(data), np.float32))
    return CheckResult(np.asarray(gradient), 1e-3 / 2**0.5)


def check_gibbs(_student_count: int, seed: int) -> CheckResult:
    """Compare the posterior means and variances of 60 students."""
    data = inputs.build_rankings(60, inputs.keep_order)
    fit = jaxrank.fit(
        data, method="gibbs", seed=seed, chains=2, warmup=300, draws=2000, keep_draws=True
    )
    draws = np.dstack([fit.draws[name] for name in sorted(fit.draws)])
    draws = np.dstack([draws, np.square(draws - draws.mean((0, 1)))])
    diagnostics = diagnose(draws)
    error = draws.std((0, 1)) / np.sqrt(np.minimum(diagnostics.ess_bulk, diagnostics.ess_tail))
    converged = bool(diagnostics.r_hat.max() < 1.1)
    return CheckResult(draws.mean((0, 1)), MAX_STANDARD_ERRORS * error, converged)


def check_sweep(student_count: int, seed: int) -> CheckResult:
    """An adaptive design amplifies rounding, so only the mean τ is comparable."""
    tau = jaxrank.sweep(60, policy="adaptive", trials=student_count // 10, seed=seed).trials.tau
    return CheckResult(np.array([tau.mean()]), MAX_STANDARD_ERRORS * tau.sem())


_SCORE_TOLERANCES = {
    "btl-map-large": 0.002,
    "bayesrank-ep-large": 0.01,
    "bayesrank-ep-mixture": 0.01,
    "btl-vi": 0.01,
    "rbtl-vi": 0.01,
    "plackett-luce-vi": 0.01,
    "score-mallows-map": 0.01,
    "rank-average": 0.01,
    "median": 0.01,
}
CHECKS = {
    **{name: partial(check_fit, name, tolerance) for name, tolerance in _SCORE_TOLERANCES.items()},
    "bayesrank-gibbs": check_gibbs,
    "gradient": check_gradient,
    "sweep": check_sweep,
}


def run_section(names: Collection[str], student_count: int, deadline: float) -> list[str]:
    """Print a row per check, and return the failures. The two devices use different seeds."""
    failures = []

    def generate_rows():
        for name, pair in tasks.items():
            try:
                durations, results = zip(
                    *(wait_for_result(task, deadline) for task in pair), strict=True
                )
                ratio, seconds = compute_difference_ratio(*results), max(durations)
                status = "agrees" if ratio <= 1 else "MISMATCH"
                if not all(result.converged for result in results):
                    status += ": a fit did not converge"
            except WorkerError as error:
                ratio, seconds, status = np.nan, np.nan, f"FAILED: {error}"
            if status != "agrees":
                failures.append(f"agreement, {name}: {status}")
            yield {"check": name, "difference / allowed": ratio, "status": status, "s": seconds}

    with create_pool(CPU_ENVIRONMENT) as cpu_pool, create_pool(DEVICE_ENVIRONMENT) as device_pool:
        tasks = {
            name: [
                pool.apply_async(time_call, (partial(check, student_count, seed),))
                for seed, pool in enumerate((cpu_pool, device_pool))
            ]
            for name, check in CHECKS.items()
            if name in names
        }
        print_table(generate_rows())
    return failures
