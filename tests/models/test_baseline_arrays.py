"""The baselines on padded blocks, against exact rational arithmetic."""

from fractions import Fraction
from statistics import mean, median

import jax
import numpy as np
import pytest

from jaxrank.models import Median, RankAverage
from jaxrank.types import Dataset, Marks, Orders, Pairs

compute_scores = jax.jit(lambda model, dataset: model.compute_scores(dataset))


def create_orders(rng, item_count, row_count, width=7):
    """Return ragged rankings with tie groups, integer weights and padding rows."""
    item = rng.random((row_count, item_count - 1)).argsort(1)[:, :width]
    length, index = rng.integers(2, width + 1, row_count), np.arange(width)
    is_group_start = (rng.random(item.shape) < 0.8) | (index >= length[:, None])
    level = np.cumsum(is_group_start & (index > 0), axis=1)
    return Orders(item, None, rng.integers(0, 3, row_count).astype(np.float32), length, level)


def collect_win_fractions(orders):
    fractions = {}
    for item, weight, length, level in zip(orders[0], *orders[2:5], strict=True):
        level = level[:length]
        for entry, own_level in zip(item[:length], level, strict=True):
            half_wins = 2 * np.sum(level > own_level) + np.sum(level == own_level) - 1
            for _ in range(int(weight)):
                fraction = Fraction(int(half_wins), 2 * int(length - 1))
                fractions.setdefault(entry, []).append(fraction)
    return fractions


@pytest.mark.parametrize(("model", "statistic"), [(RankAverage(), mean), (Median(), median)])
@pytest.mark.parametrize(("item_count", "row_count"), [(1000, 1500), (12, 3000)])
@pytest.mark.parametrize("weight_scale", [1, 0.1])
def test_scores_are_correctly_rounded_in_any_row_order(
    model, statistic, item_count, row_count, weight_scale
):
    rng = np.random.default_rng(0)
    orders = create_orders(rng, item_count, row_count)
    fractions = collect_win_fractions(orders)
    expected = np.float32([float(statistic(values)) for values in fractions.values()])
    orders = orders._replace(weight=orders.weight * np.float32(weight_scale))
    for rows in np.arange(row_count), rng.permutation(row_count):
        block = jax.tree.map(lambda column, rows=rows: column[rows], orders)
        score = np.asarray(compute_scores(model, Dataset((block,), item_count)))
        np.testing.assert_array_equal(score[list(fractions)], expected)
        assert score[-1] == 0.5


def test_rank_average_pools_pairs_and_rankings():
    pairs = Pairs(np.array([0, 1]), np.array([1, 3]), tie=np.array([False, True]))
    score = compute_scores(RankAverage(), Dataset((pairs, Orders(np.array([[2, 1, 0]]))), 4))
    np.testing.assert_array_equal(score, np.float32([1 / 2, 1 / 3, 1, 1 / 2]))


def test_median_of_marks_under_vmap():
    rng = np.random.default_rng(0)
    item, value = rng.integers(0, 9, (3, 60)), rng.normal(0, 1e6, (3, 60)).astype(np.float32)
    weight = np.tile(np.float32(np.arange(60) < 50), (3, 1))
    dataset = Dataset((Marks(item, value, weight=weight),), 10)
    low, high = jax.jit(jax.vmap(Median().compute_bounds))(dataset)
    for index, (items, values) in enumerate(zip(item[:, :50], value[:, :50], strict=True)):
        groups = [np.sort(values[items == x] if x in items else values) for x in range(10)]
        np.testing.assert_array_equal(low[index], [x[(len(x) - 1) // 2] for x in groups])
        np.testing.assert_array_equal(high[index], [x[len(x) // 2] for x in groups])
    np.testing.assert_array_equal(jax.vmap(Median().compute_scores)(dataset), low / 2 + high / 2)
