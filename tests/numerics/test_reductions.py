import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxrank.numerics.reductions import (
    fold_rows,
    gather,
    scatter_add,
    sum_by_index,
    sum_rows,
    use_exact_sums,
)

BIN_COUNT, MAX_ROW_COUNT = 4, 64
EPSILON = float(np.finfo(np.float32).eps)
MAGNITUDES = st.floats(2.0**-60, 2.0**60, width=32)
VALUES = st.just(0.0) | MAGNITUDES | MAGNITUDES.map(lambda x: -x)
ROWS = st.lists(st.tuples(st.integers(0, BIN_COUNT - 1), VALUES), max_size=MAX_ROW_COUNT)


@jax.jit
def compute_sums(index, values):
    return scatter_add(jnp.zeros(BIN_COUNT), index, values), sum_rows(values)


def pad_columns(rows):
    index, values = zip(*rows, *[(0, 0.0)] * (MAX_ROW_COUNT - len(rows)), strict=True)
    return np.int32(index), np.float32(values)


@given(ROWS)
def test_float_sums_match_fsum(rows):
    index, values = pad_columns(rows)
    by_bin, total = compute_sums(index, values)
    groups = [values[index == bin_index] for bin_index in range(BIN_COUNT)]
    for actual, terms in zip([*by_bin, total], [*groups, values], strict=True):
        bound = len(terms) * EPSILON * math.fsum(np.abs(terms))
        assert abs(float(actual) - math.fsum(terms)) <= bound


@given(ROWS)
def test_exact_sums_match_fsum(rows):
    index, values = pad_columns(rows)
    with use_exact_sums():
        by_bin, total = compute_sums(index, values)
    for bin_index, actual in enumerate(by_bin.tolist()):
        terms = values[index == bin_index].astype(float)
        expected, count = math.fsum(terms), int(np.count_nonzero(terms))
        resolution = np.abs(terms).max(initial=0) * 2.0 ** (count.bit_length() - 30)
        assert abs(actual - expected) <= count * resolution + EPSILON * abs(expected)
    expected, largest = math.fsum(values), float(np.abs(values).max())
    assert abs(float(total) - expected) <= 2 * EPSILON * abs(expected) + 2.0**-40 * largest


@given(ROWS, st.permutations(range(MAX_ROW_COUNT)))
def test_exact_sums_do_not_depend_on_row_order(rows, order):
    index, values = pad_columns(rows)
    with use_exact_sums():
        actual, expected = compute_sums(index[order], values[order]), compute_sums(index, values)
    np.testing.assert_equal(jax.device_get(actual), jax.device_get(expected))


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_nonfinite_value_affects_only_its_bin(value):
    with use_exact_sums():
        by_bin, total = compute_sums(*pad_columns([(1, value), (1, 1.0), (2, 3.0)]))
    assert not np.isfinite([by_bin[1], total]).any()
    assert np.delete(np.asarray(by_bin), 1).tolist() == [0, 3, 0]


@pytest.mark.parametrize("is_exact", [False, True])
def test_crowded_bins_do_not_drift(is_exact):
    row_count = 300_001  # four chunks and a remainder
    index, values = np.arange(row_count, dtype=np.int32) % 2, np.full(row_count, 0.1, np.float32)

    @jax.jit
    def sum_in_chunks(rows):
        return fold_rows(lambda total, rows: scatter_add(total, *rows), jnp.zeros(2), rows)

    with use_exact_sums(is_exact):
        total = sum_in_chunks((index, values))
    np.testing.assert_allclose(total, [math.fsum(values[::2]), math.fsum(values[1::2])], rtol=3e-6)


def test_exact_sums_have_the_gradient_of_float_sums():
    index = np.int32([0, 2, 2, 1, 2])

    @jax.jit
    @jax.grad
    def compute_gradient(table):
        values = jnp.sin(gather(table, index))
        return sum_rows(sum_by_index(index[::-1], values, 3) ** 2)

    table = jnp.array([0.3, -1.0, 2.0])
    expected = compute_gradient(table)
    with use_exact_sums():
        np.testing.assert_allclose(compute_gradient(table), expected, rtol=1e-5)
