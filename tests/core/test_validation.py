import math

import jax
import numpy as np
import pytest

from jaxrank import BTL, BayesRank, DataError, RankAverage
from jaxrank.arrays import EP, MAP, Orders, Pairs, fit_arrays

FIRST, SECOND = np.array([0, 1, 0]), np.array([1, 0, 1])


@pytest.mark.parametrize(
    ("block", "message"),
    [
        (Pairs(FIRST, SECOND, weight=np.array([1, -1, 1.0])), "'weight': -1.0 is invalid"),
        (Pairs(FIRST, SECOND, weight=np.array([1, np.nan, 1])), "'weight': nan is invalid"),
        (Pairs(FIRST / 2, SECOND), "must be integers"),
        (Pairs(FIRST[:0], SECOND[:0]), "a row or more"),
    ],
)
def test_invalid_columns_raise(block, message):
    with pytest.raises(DataError, match=message):
        fit_arrays(BTL(1.0), block, 2)


@pytest.mark.parametrize(("model", "method"), [(BTL(1.0), EP()), (BayesRank(), MAP())])
def test_method_of_another_family_raises(model, method):
    with pytest.raises(DataError, match="cannot be fitted"):
        fit_arrays(model, Pairs(FIRST, SECOND), 2, method=method)


def test_entries_beyond_length_may_hold_any_index():
    orders = Orders(np.array([[0, 1, 2], [2, 1, -1]]), length=np.array([3, 2]))
    for function in (fit_arrays, jax.jit(fit_arrays, static_argnums=2)):
        estimate = function(RankAverage(), orders, 3)
        assert estimate.converged
        np.testing.assert_array_equal(estimate.score, [1, 0.25, 0.5])


@pytest.mark.parametrize(("tie", "has_maximum"), [([0, 1, 0], False), ([0, 0, 1], True)])
def test_flat_prior_with_draws_converges_only_if_there_is_an_upset(tie, has_maximum):
    estimate = fit_arrays(BTL(math.inf), Pairs(FIRST, SECOND, tie=np.array(tie)), 2)
    assert estimate.converged == has_maximum
