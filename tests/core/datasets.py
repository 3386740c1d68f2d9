"""Simulated blocks of judgements, and comparisons of the estimates fitted to them."""

import jax
import numpy as np

from jaxrank.arrays import Marks, Orders, Pairs
from tests.reference.btl import sample_rbtl_class

ITEM_COUNT = 24


def simulate_pairs(seed=0, item_count=ITEM_COUNT, per_grader=5):
    columns, _ = sample_rbtl_class(seed, item_count, per_grader, a=0.5)
    return Pairs(*(column.astype(np.int32) for column in columns))


def simulate_orders(seed=0, item_count=ITEM_COUNT, *, has_ties=False):
    """Return two rankings of 4 items per grader. With `has_ties`, a third have a tie group."""
    rng, row_count = np.random.default_rng(seed), 2 * item_count
    bundles = np.concatenate([rng.permutation(item_count) for _ in range(8)]).reshape(-1, 4)
    latent_utility = rng.normal(rng.normal(size=item_count)[bundles])
    item = np.take_along_axis(bundles, np.argsort(-latent_utility, axis=1), axis=1)
    level = np.where(np.arange(row_count)[:, None] % 3 == 0, [0, 1, 1, 2], [0, 1, 2, 3])
    grader = np.arange(row_count, dtype=np.int32) % item_count
    return Orders(item.astype(np.int32), grader, level=level.astype(np.int32) if has_ties else None)


def simulate_marks(seed=0, item_count=ITEM_COUNT):
    rng = np.random.default_rng(seed)
    grader = np.arange(item_count, dtype=np.int32).repeat(5)
    item = (grader + np.tile(np.int32([1, 3, 7, 12, 20]), item_count)) % item_count
    value = rng.normal(rng.normal(60, 10, item_count)[item], 5).round()
    return Marks(item, value.astype(np.float32), grader)


def stack_trees(trees):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def assert_estimates_close(actual, expected):
    """Compare two estimates, up to the optimizers' tolerance."""
    for name in ("score", "sd", "reliability"):
        np.testing.assert_allclose(
            getattr(actual, name), getattr(expected, name), atol=2e-3, err_msg=name
        )
    # Rounding can swap two adjacent items, or move a quantile across an integer.
    for name in ("rank", "rank_low", "rank_high"):
        np.testing.assert_allclose(
            getattr(actual, name), getattr(expected, name), atol=1, err_msg=name
        )
    np.testing.assert_array_equal(actual.judgements, expected.judgements)
    np.testing.assert_array_equal(actual.converged, expected.converged)
    for name, value in actual.params.items():
        # `Fit.params` omits a parameter that does not apply.
        np.testing.assert_allclose(
            value, expected.params.get(name, np.nan), rtol=2e-3, atol=2e-3, err_msg=name
        )
