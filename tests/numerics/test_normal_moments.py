import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import ndtr, softmax

from jaxrank.numerics.normal_moments import (
    compute_interval_moments,
    compute_normal_cdf,
    compute_tail_moments,
)


def integrate_moments(low, high):
    """Apply the midpoint rule in float64, over the interval that contains all the mass."""
    nearest = np.clip(0, low, high)
    half_width = 40 / max(abs(nearest), 4)
    low, high = max(low, nearest - half_width), min(high, nearest + half_width)
    x = low + (high - low) * (np.arange(40_000) + 0.5) / 40_000
    mass = softmax(-0.5 * x**2)
    return mass @ x, mass @ (x - mass @ x) ** 2


@given(st.floats(-12, 12, width=32) | st.floats(12, 5000, width=32))
def test_a_tail_matches_quadrature(low):
    mean, variance, variance_reduction = map(float, compute_tail_moments(np.float32(low)))
    expected_mean, expected_variance = integrate_moments(low, np.inf)
    assert mean == pytest.approx(expected_mean, rel=1e-5, abs=1e-7)
    assert variance == pytest.approx(expected_variance, rel=1e-5)
    assert variance_reduction == pytest.approx(1 - expected_variance, abs=2e-6)


@given(st.floats(-40, 40), st.floats(-8, 3))
def test_an_interval_matches_quadrature(midpoint, log_width):
    low, high = np.float32(midpoint - np.exp(log_width)), np.float32(midpoint + np.exp(log_width))
    mean, variance = map(float, compute_interval_moments(low, high))
    expected_mean, expected_variance = integrate_moments(float(low), float(high))
    assert mean == pytest.approx(expected_mean, rel=1e-5, abs=1e-4)
    assert variance == pytest.approx(expected_variance, abs=1e-4)


def test_cdf_matches_scipy_in_both_tails():
    x = np.append(np.linspace(-35, 35, 7001), [-np.inf, np.inf, np.nan])
    np.testing.assert_allclose(compute_normal_cdf(x), ndtr(x), rtol=2e-7)
    assert compute_normal_cdf(0.0) == 0.5
