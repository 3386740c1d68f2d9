"""Reverse-mode gradients through the default model, against central differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrank import BayesRank
from jaxrank.arrays import EP, Marks, Orders, Pairs, fit_arrays
from jaxrank.numerics.implicit import solve_gmres

ITEM_COUNT, ROW_COUNT = 24, 48
RNG = np.random.default_rng(0)
SCORE, PROJECTION = RNG.normal(size=(2, ITEM_COUNT))
GRADER = np.arange(ROW_COUNT) % 12
BUNDLES = RNG.random((ROW_COUNT, ITEM_COUNT)).argsort(1)[:, :4]
ORDERS = np.take_along_axis(BUNDLES, np.argsort(-RNG.normal(SCORE[BUNDLES]), 1), 1)
COVARIATE = RNG.normal(size=(ROW_COUNT, 1))
MARK = RNG.normal(SCORE[BUNDLES], 0.7).ravel()
IS_USED = np.arange(ROW_COUNT) < 44


def create_tied_rankings(weight):
    level = np.minimum(np.arange(4), 1 + GRADER[:, None] % 3)
    return BayesRank(), Orders(ORDERS, GRADER, IS_USED * weight, level=level), {}


def create_pairs_with_covariates(values):
    block = Pairs(
        *ORDERS.T[::3], GRADER, IS_USED * 1.0, GRADER == 0, None, COVARIATE * values[:, None]
    )
    model = BayesRank(prior_sd=1 + values[0], alpha=2 + values[1], item_effects=False)
    return model, block, {"item_covariates": (SCORE + values[:ITEM_COUNT])[:, None]}


def create_two_sections(weight):
    item = ORDERS.argsort(1).argsort(1) * 3 + ORDERS[:, :1] % 3 + 12 * (GRADER[:, None] % 2)
    item[:, 0] += (np.arange(ROW_COUNT) % 4 < 2) * np.where(item[:, 0] % 3 < 2, 1, -2)
    return BayesRank(item_effects=False), Orders(item, GRADER, weight), {}


def create_marks(values):
    block = Marks(BUNDLES.ravel(), MARK + values.repeat(4), np.arange(ROW_COUNT).repeat(4))
    return BayesRank(), block, {}


@pytest.mark.slow
@pytest.mark.parametrize(
    "create_arguments",
    [create_tied_rankings, create_pairs_with_covariates, create_two_sections, create_marks],
)
def test_gradients_match_finite_differences(create_arguments):
    @jax.jit
    @jax.value_and_grad
    def compute_loss(values):
        model, block, options = create_arguments(values)
        estimate = fit_arrays(model, block, ITEM_COUNT, ROW_COUNT, EP(tolerance=1e-5), **options)
        return estimate.score @ PROJECTION + estimate.reliability.sum()

    rng = np.random.default_rng(1)
    values, step = rng.uniform(0.6, 0.9, ROW_COUNT), 0.02
    gradient = np.asarray(compute_loss(values)[1])
    for direction in (np.sign(gradient), rng.uniform(-1, 1, ROW_COUNT)):
        high, low = (compute_loss(values + x * direction)[0] for x in (step, -step))
        tolerance = 0.005 * float(np.abs(gradient).sum())
        expected = float(high - low) / (2 * step)
        assert gradient @ direction == pytest.approx(expected, abs=tolerance)
    assert np.abs(gradient).sum() > 0.1


def test_gmres_matches_a_direct_solve():
    rng = np.random.default_rng(0)
    matrix, right_side = np.eye(200) + rng.normal(size=(200, 200)) / 15, rng.normal(size=200)
    solution = solve_gmres(
        lambda vector: jnp.matmul(matrix, vector, precision="highest"), jnp.array(right_side)
    )
    np.testing.assert_allclose(solution, np.linalg.solve(matrix, right_side), atol=2e-3)
