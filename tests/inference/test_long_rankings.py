"""EP on long rankings with tie groups, against order statistics and rejection sampling."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import binom, norm

from jaxrank.inference.ep import Prior, expectation_propagation
from jaxrank.inference.ep.orders import tilt_orders
from jaxrank.types import Orders

ITEM_COUNT = 1000
INDEX = np.arange(ITEM_COUNT, dtype=np.int32)
LEVELS = {
    **{f"top {k}": np.minimum(INDEX, k) for k in (1, 10, 500, 900, 998)},
    "last 1": INDEX // (ITEM_COUNT - 1),
    "halves": INDEX // 500,
    "groups of 2": INDEX // 2,
    "growing groups": np.sqrt(INDEX).astype(np.int32),
}


def compute_order_statistics(count):
    """Return the expected standard normal order statistics, largest first, by quadrature."""
    grid = np.linspace(-7, 7, 4001)
    density = binom.pmf(np.arange(count)[:, None], count - 1, norm.sf(grid)) * norm.pdf(grid)
    return density @ grid / density.sum(1)


ORDER_STATISTICS = compute_order_statistics(ITEM_COUNT)


def average_by_group(values, level):
    return (np.bincount(level, values) / np.bincount(level))[level]


def fit_orders(orders, level, learn_sd=True):
    """Pad to four rows, so that all fits share one compiled program."""
    row = np.arange(4, dtype=np.int32)
    item, weight = np.int32(orders)[row % len(orders)], np.float32(row < len(orders))
    block = Orders(item, row, weight, level=np.tile(level, (4, 1)))
    return expectation_propagation([block], ITEM_COUNT, 4, Prior(learn_sd=learn_sd))


@jax.jit
def compute_tilt(mean, variance, level, length):
    """Return the derivatives after a few sweeps, with half of `variance` as the noise."""
    block = Orders(INDEX[None], length=length[None], level=level[None])
    cavity_variance, messages = jnp.full((ITEM_COUNT, 1), variance / 2), jnp.zeros((4, 1000, 1))

    def run_sweep(messages, _):
        tilt = tilt_orders(mean[:, None], cavity_variance, variance / 2, block, messages)
        return tilt.messages, (tilt.gradient[:, 0], tilt.curvature[:, 0], tilt.noise.gradient.sum())

    return [x[-1] for x in jax.lax.scan(run_sweep, messages, length=5)[1]]


@pytest.mark.parametrize("name", LEVELS)
def test_equal_cavities_give_the_normal_order_statistics(name):
    arguments = np.zeros(ITEM_COUNT), 1.0, LEVELS[name], np.int32(ITEM_COUNT)
    gradient, _, noise_gradient = compute_tilt(*arguments)
    expected = average_by_group(ORDER_STATISTICS, LEVELS[name])
    np.testing.assert_allclose(gradient, expected, atol=0.05)
    # The probability does not depend on the noise. Its gradient is a sum of terms near 1/4.
    assert abs(noise_gradient) < 0.05


@pytest.mark.parametrize("name", LEVELS)
def test_sharp_cavities_in_the_right_order_barely_move(name):
    sd = 1e-4
    gradient, curvature, _ = compute_tilt(ORDER_STATISTICS, sd**2, LEVELS[name], np.int32(1000))
    assert np.abs(gradient).max() * sd < 0.05
    assert curvature.max() * sd**2 < 0.01


def test_large_groups_match_rejection_sampling():
    rng, level = np.random.default_rng(0), np.repeat([0, 1, 2], [3, 12, 985])
    mean, length = np.linspace(5, -5, 30), 30
    latent_utility = rng.normal(mean, 1, (400_000, length))
    top, middle, bottom = np.split(latent_utility, [3, 15], axis=1)
    accepted = latent_utility[(top.min(1) > middle.max(1)) & (middle.min(1) > bottom.max(1))]
    arguments = np.resize(mean, ITEM_COUNT), 1.0, level.astype(np.int32), np.int32(length)
    gradient, curvature, _ = compute_tilt(*arguments)
    np.testing.assert_allclose(mean + gradient[:length], accepted.mean(0), atol=0.05)
    np.testing.assert_allclose(np.sqrt(1 - curvature[:length]), accepted.std(0), rtol=0.05)


@pytest.mark.parametrize("learn_sd", [False, True])
@pytest.mark.parametrize("name", LEVELS)
def test_one_grader_gives_scores_proportional_to_the_order_statistics(name, learn_sd):
    posterior = fit_orders([INDEX], LEVELS[name], learn_sd)
    prior_sd, noise = posterior.params["prior_sd"], 1 / posterior.reliability[0]
    expected = average_by_group(ORDER_STATISTICS, LEVELS[name])
    assert posterior.converged
    assert 0.7 < prior_sd < 1.4  # One ranking carries no information on it.
    slope = prior_sd**2 / np.sqrt(prior_sd**2 + noise)
    np.testing.assert_allclose(posterior.mean, slope * expected, rtol=0.06, atol=0.03)


@pytest.mark.parametrize("name", ["top 10", "top 900", "groups of 2", "growing groups"])
@pytest.mark.parametrize("noise_sd", [0.1, 1.0])
def test_several_graders_recover_the_noise(name, noise_sd):
    rng = np.random.default_rng(0)
    orders = np.argsort(-rng.normal(ORDER_STATISTICS, noise_sd, (4, ITEM_COUNT)))
    posterior = fit_orders(orders, LEVELS[name])
    assert posterior.converged
    assert 0.6 < posterior.params["prior_sd"] * noise_sd < 1.4


@pytest.mark.parametrize("name", ["top 900", "groups of 2"])
def test_opposed_graders_give_scores_near_zero(name):
    posterior = fit_orders([INDEX, INDEX[::-1]], LEVELS[name])
    assert posterior.converged
    assert np.abs(posterior.mean).max() < 0.1


@pytest.mark.parametrize("name", ["top 500", "groups of 2"])
def test_identical_graders_give_the_order_statistics(name):
    posterior = fit_orders([INDEX, INDEX], LEVELS[name])
    expected = average_by_group(ORDER_STATISTICS, LEVELS[name])
    assert posterior.converged
    assert np.corrcoef(posterior.mean, expected)[0, 1] > 0.99
    assert np.all(np.diff(average_by_group(posterior.mean, LEVELS[name])) <= 0)
