import warnings

import jax
import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from scipy.signal import lfilter

from jaxrank.numerics.chains import diagnose

with warnings.catch_warnings(action="ignore"):
    import arviz


def sample_autoregressive(correlation, shape, seed=0):
    return lfilter(
        [1], [1, -correlation], np.random.default_rng(seed).standard_normal(shape), axis=1
    )


@given(
    correlation=st.floats(-0.95, 0.99),
    chain_count=st.integers(2, 4),
    draw_count=st.integers(30, 400),
    defect=st.sampled_from(["none", "shifted", "wider", "repeats"]),
    seed=st.integers(0, 1000),
)
def test_agrees_with_arviz(correlation, chain_count, draw_count, defect, seed):
    draws = sample_autoregressive(correlation, (chain_count, draw_count), seed)
    # If a tail quantile equals a draw, ArviZ's interpolation can round below it and exclude it.
    assume(draws.size % 20 != 1)
    low, high = np.quantile(draws, [0.1, 0.9])
    repeats = np.where(
        (low < draws[0]) & (draws[0] < high), draws[0].round(1).clip(low, high), draws[0]
    )
    draws[0] = {"shifted": draws[0] + 2, "wider": 4 * draws[0], "repeats": repeats}.get(
        defect, draws[0]
    )
    expected = (
        arviz.rhat(draws),
        arviz.ess(draws, method="bulk"),
        arviz.ess(draws, method="tail", prob=(0.05, 0.95)),
    )
    np.testing.assert_allclose(diagnose(draws), expected, rtol=1e-3)


def test_finds_the_known_effective_size_of_every_variable():
    mixing = diagnose(sample_autoregressive(0.5, (4, 5000, 3, 4)).astype(np.float32))
    assert mixing.r_hat.shape == (3, 4)
    assert mixing.r_hat.max() < 1.003
    np.testing.assert_allclose(mixing.ess_bulk, 20_000 / 3, rtol=0.12)


def test_detects_drift_in_a_single_chain():
    assert diagnose(sample_autoregressive(0, (1, 500)) + np.linspace(0, 4, 500)).r_hat > 1.2


@pytest.mark.parametrize(
    "draws", [np.ones((2, 50)), np.full((2, 50), np.nan), sample_autoregressive(0, (4, 7))]
)
@pytest.mark.parametrize("function", [diagnose, jax.jit(diagnose)], ids=["numpy", "jit"])
def test_degenerate_draws_never_pass(draws, function):
    assert function(draws) == (np.inf, 0, 0)


def test_jit_and_vmap_agree_with_numpy():
    draws = sample_autoregressive(0.7, (3, 301, 2, 4)).astype(np.float32)
    draws[..., 0] = draws[..., 0].round(1)
    actual = jax.jit(jax.vmap(diagnose, in_axes=2))(draws)
    np.testing.assert_allclose(actual, diagnose(draws), rtol=1e-3)
