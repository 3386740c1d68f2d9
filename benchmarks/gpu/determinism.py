"""Check that one seed gives bitwise equal scores, sds and ranks, for every model and method."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

import jaxrank
from benchmarks.console import print_table
from benchmarks.gpu import inputs
from benchmarks.gpu.workers import DEVICE_ENVIRONMENT, WorkerError, create_pool, wait_for_result
from jaxrank.models import Model

COLUMNS = "score", "sd", "rank", "rank_low", "rank_high"
COMPARISONS = "second run", "second process", "shuffled rows"
# Bitwise equality does not need the chains to mix.
SAMPLER_OPTIONS = {"chains": 2, "warmup": 20, "draws": 20}
NUTS_STUDENT_COUNT = 60

type Columns = dict[str, np.ndarray]


class Case(NamedTuple):
    model: Model
    method: str
    build_data: inputs.Builder = inputs.build_rankings
    size_factor: int = 1


CASES = {
    "btl-map": Case(jaxrank.BTL(1.0), "map", inputs.build_comparisons),
    "btl-map-large": Case(jaxrank.BTL(1.0), "map", inputs.build_comparisons, 100),
    "bayesrank-ep": Case(jaxrank.BayesRank(), "ep"),
    "bayesrank-ep-large": Case(jaxrank.BayesRank(), "ep", size_factor=100),
    "bayesrank-ep-mixture": Case(jaxrank.BayesRank(), "ep", inputs.build_mixture),
    "bayesrank-gibbs": Case(jaxrank.BayesRank(), "gibbs"),
    "btl-vi": Case(jaxrank.BTL(), "vi", inputs.build_weighted_ties),
    "rbtl-map": Case(jaxrank.RBTL(prior_sd=1.0, a=1.0), "map", inputs.build_comparisons),
    "rbtl-vi": Case(jaxrank.RBTL(), "vi", inputs.build_comparisons),
    "plackett-luce-map": Case(jaxrank.PlackettLuce(1.0), "map", inputs.build_partial_rankings),
    "plackett-luce-vi": Case(jaxrank.PlackettLuce(reliability=True), "vi"),
    "score-mallows-map": Case(jaxrank.ScoreMallows(1.0), "map"),
    "score-mallows-vi": Case(jaxrank.ScoreMallows(), "vi"),
    "mallows": Case(jaxrank.Mallows(), "auto"),
    "rank-average": Case(jaxrank.RankAverage(), "auto"),
    "median": Case(jaxrank.Median(), "auto"),
    "bayesrank-nuts": Case(jaxrank.BayesRank(), "nuts"),
    "btl-nuts": Case(jaxrank.BTL(), "nuts", inputs.build_comparisons),
    "rbtl-nuts": Case(jaxrank.RBTL(), "nuts", inputs.build_comparisons),
    "plackett-luce-nuts": Case(jaxrank.PlackettLuce(), "nuts"),
    "score-mallows-nuts": Case(jaxrank.ScoreMallows(), "nuts"),
}


def fit_case(
    name: str, student_count: int, reorder: inputs.Reorder = inputs.keep_order
) -> jaxrank.Fit:
    model, method, build_data, size_factor = CASES[name]
    size = NUTS_STUDENT_COUNT if method == "nuts" else size_factor * student_count
    options = SAMPLER_OPTIONS if method in ("gibbs", "nuts") else {}
    return jaxrank.fit(build_data(size, reorder), model, method, seed=0, **options)


def compute_columns(name: str, student_count: int, *reorders: inputs.Reorder) -> list[Columns]:
    """Fit once per element of `reorders`, and return each fit's `COLUMNS` in label order."""
    results = []
    for reorder in reorders:
        table = fit_case(name, student_count, reorder).table()
        order = np.argsort(table["item"])
        results.append({column: np.asarray(table[column])[order] for column in COLUMNS})
    return results


def describe_difference(expected: Columns, actual: Columns) -> str:
    """Return "equal", or the number of values in each column that differ in any bit."""
    differences = []
    for column, values in expected.items():
        bit_type = f"u{values.itemsize}"
        if count := np.count_nonzero(values.view(bit_type) != actual[column].view(bit_type)):
            differences.append(f"{count:,} of {column}")
    return f"DIFFERENT: {', '.join(differences)}" if differences else "equal"


def run_section(
    names: Collection[str], student_count: int, deadline: float, is_cpu: bool
) -> list[str]:
    """Print a row per case. Return the failures; on a CPU, sums may depend on the row order."""
    failures = []
    required = COMPARISONS[:2] if is_cpu else COMPARISONS

    def generate_rows():
        for name, (task, other_task) in tasks.items():
            try:
                expected, repeated, shuffled = wait_for_result(task, deadline)
                (from_other_process,) = wait_for_result(other_task, deadline)
            except WorkerError as error:
                failures.append(f"determinism, {name}: {error}")
                yield {"case": name} | dict.fromkeys(COMPARISONS, "FAILED")
                continue
            results = zip(COMPARISONS, (repeated, from_other_process, shuffled), strict=True)
            row = {key: describe_difference(expected, actual) for key, actual in results}
            failures.extend(
                f"determinism, {name}, {key}: {row[key]}" for key in required if row[key] != "equal"
            )
            yield {"case": name} | row

    reorders = inputs.keep_order, inputs.keep_order, inputs.shuffle_rows
    with create_pool(DEVICE_ENVIRONMENT) as pool, create_pool(DEVICE_ENVIRONMENT) as other_pool:
        tasks = {
            name: (
                pool.apply_async(compute_columns, (name, student_count, *reorders)),
                other_pool.apply_async(compute_columns, (name, student_count, inputs.keep_order)),
            )
            for name in CASES
            if name in names
        }
        print_table(generate_rows())
    return failures
