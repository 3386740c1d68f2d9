"""With `exact_sums=True`, an estimate is bitwise independent of the order of the rows."""

import jax
import numpy as np
import pytest

from jaxrank import BTL, RBTL, BayesRank, Median, PlackettLuce, RankAverage
from jaxrank.arrays import Pairs, fit_arrays
from tests.core.datasets import ITEM_COUNT, simulate_marks, simulate_orders, simulate_pairs
from tests.reference.graphs import create_graph

WEIGHT = np.random.default_rng(0).uniform(0.1, 3, 5 * ITEM_COUNT).astype(np.float32)
BLOCKS = {
    "pairs": simulate_pairs()._replace(weight=WEIGHT),
    "orders": simulate_orders(),
    "tie groups": simulate_orders(has_ties=True),
    "marks": simulate_marks(),
}
FAST_CASES = [
    (BTL(1.0), "map", "pairs"),
    (BayesRank(), "ep", "pairs"),
    (RankAverage(), "rule", "pairs"),
    (Median(), "rule", "marks"),
]
SLOW_CASES = [
    (BTL(), "vi", "pairs"),
    (RBTL(), "vi", "pairs"),
    (RBTL(), "map", "pairs"),
    (PlackettLuce(1.0, reliability=True), "map", "orders"),
    (PlackettLuce(reliability=True), "vi", "tie groups"),
    (BayesRank(), "ep", "tie groups"),
    (BayesRank(), "ep", "marks"),
    (RankAverage(), "rule", "tie groups"),
    (Median(), "rule", "tie groups"),
]


def assert_order_independent(model, method, block, item_count):
    def fit_rows(rows):
        reordered = jax.tree.map(lambda column: column[rows], block)
        return fit_arrays(model, reordered, item_count, method=method, exact_sums=True)

    row_count = len(block[0])
    expected = fit_rows(np.arange(row_count))
    assert expected.converged
    for seed in range(2):
        actual = fit_rows(np.random.default_rng(seed).permutation(row_count))
        for (path, value), expected_value in zip(
            jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True
        ):
            assert np.asarray(value).tobytes() == np.asarray(expected_value).tobytes(), path


@pytest.mark.parametrize(
    ("model", "method", "kind"),
    [*FAST_CASES, *(pytest.param(*case, marks=pytest.mark.slow) for case in SLOW_CASES)],
    ids=str,
)
def test_shuffled_rows_give_a_bitwise_equal_estimate(model, method, kind):
    assert_order_independent(model, method, BLOCKS[kind], ITEM_COUNT)


@pytest.mark.slow
@pytest.mark.parametrize("model", [BTL(3.0), BayesRank(1.0)], ids=["btl", "bayesrank"])
@pytest.mark.parametrize("item_count", [200, 4200], ids=["dense fallback", "Monte Carlo fallback"])
def test_shuffled_rows_of_a_weakly_connected_class(model, item_count):
    block = Pairs(*create_graph("linked sections", item_count))
    assert_order_independent(model, "auto", block, item_count)
