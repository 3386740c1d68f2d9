"""Each likelihood and sampler of whole rankings, against enumeration."""

from functools import cache, partial
from itertools import permutations

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import gammaln
from scipy.stats import chisquare

from jaxrank import Mallows, PlackettLuce, ScoreMallows
from jaxrank.models import plackett_luce, score_mallows
from tests.reference import orders as reference

SMOOTH_MODULES = {"plackett_luce": plackett_luce, "score_mallows": score_mallows}
TYPICAL_SCORES = st.floats(-6, 6, width=32)


@cache
def compile_value_and_grad(name):
    return jax.jit(jax.value_and_grad(SMOOTH_MODULES[name].log_likelihood))


@st.composite
def generate_rows(draw, width, scores=TYPICAL_SCORES):
    """Generate a row of `Orders`: scores, a length, and levels that keep increasing past it."""
    score = np.float32(draw(st.lists(scores, min_size=width, max_size=width)))
    length = draw(st.integers(2, width))
    steps = draw(st.lists(st.booleans(), min_size=length - 1, max_size=length - 1))
    return score, length, np.cumsum([0, *steps, *[1] * (width - length)])


@pytest.mark.parametrize(
    ("name", "width"), [("plackett_luce", 5), ("score_mallows", 5), ("score_mallows", 6)]
)
@given(data=st.data())
def test_tie_groups_and_short_rows_match_enumeration(name, width, data):
    score, length, level = data.draw(generate_rows(width))
    exact = partial(reference.log_probability, getattr(reference, name), level=level[:length])
    value, gradient = compile_value_and_grad(name)(score, length, level)
    assert value == pytest.approx(exact(score[:length]), abs=1e-4)
    direction = np.arange(length) ** 2 % 3 - 0.7
    derivative = reference.slopes(
        lambda step: exact(score[:length] + step * direction), np.zeros(1)
    )
    assert np.dot(gradient[:length], direction) == pytest.approx(derivative[0], abs=5e-4)
    assert not gradient[length:].any()


@pytest.mark.parametrize("width", [5, 43])
@given(data=st.data())
def test_strict_plackett_luce_is_accurate_at_any_score_difference(width, data):
    score, length, _ = data.draw(generate_rows(width, st.floats(-400, 400, width=32)))
    value, gradient = compile_value_and_grad("plackett_luce")(score, length)
    exact = np.float64(score[:length])
    assert value == pytest.approx(reference.plackett_luce(exact), rel=1e-5, abs=1e-5)
    np.testing.assert_allclose(
        gradient[:length], reference.slopes(reference.plackett_luce, exact), atol=2e-4
    )
    assert not gradient[length:].any()


@pytest.mark.parametrize(
    ("name", "width"), [("plackett_luce", 5), ("score_mallows", 5), ("score_mallows", 6)]
)
def test_extremely_improbable_tie_groups_are_exact(name, width):
    score, level = (
        np.float32([-300, -290, 0, 200, 400, 7][:width]),
        np.array([0, 0, 1, 2, 2, 3][:width]),
    )
    exact = partial(reference.log_probability, getattr(reference, name), level=level)
    value, gradient = compile_value_and_grad(name)(score, width, level)
    assert value == pytest.approx(exact(score), rel=1e-5)
    np.testing.assert_allclose(gradient, reference.slopes(exact, np.float64(score)), atol=1e-3)


@pytest.mark.parametrize("size", [12, 200])
@pytest.mark.parametrize("log_odds", [-5.0, 0.0, 3.0, 9.0])
def test_large_tie_group_of_equal_scores_matches_closed_form(size, log_odds):
    """With m equal items of odds r against one more, the probability is Π kr / (kr + 1)."""
    score, level = np.float32([log_odds] * size + [0]), np.array([0] * size + [1])
    value, gradient = compile_value_and_grad("plackett_luce")(score, size + 1, level)
    assert value == pytest.approx(
        -np.log1p(np.exp(-log_odds) / np.arange(1, size + 1)).sum(), abs=1e-4, rel=1e-5
    )
    np.testing.assert_allclose(gradient[:size], gradient[0], rtol=1e-6)


def test_longest_score_mallows_ranking_keeps_precision():
    """The reference normalizer uses dynamic programming over subsets, not enumeration."""
    size = score_mallows.MAX_LENGTH
    likelihood = jax.jit(score_mallows.log_likelihood)
    assert likelihood(np.zeros(size, np.float32)) == pytest.approx(-gammaln(size + 1), abs=1e-5)
    for sd in 0.1, 1, 10:
        score = sd * np.random.default_rng(0).standard_normal(size)
        total = np.zeros(2**size)
        for subset in range(1, 2**size):
            members = [item for item in range(size) if subset >> item & 1]
            terms = [total[subset - 2**item] - (len(members) - 1) * score[item] for item in members]
            total[subset] = np.logaddexp.reduce(terms)
        assert likelihood(np.float32(score)) == pytest.approx(
            -np.arange(size) @ score - total[-1], rel=1e-5
        )


@pytest.mark.parametrize(
    ("model", "log_weight"),
    [
        (
            PlackettLuce(0.7, reliability=True),
            lambda score, eta: reference.plackett_luce(eta * score),
        ),
        (
            ScoreMallows(0.4, reliability=True),
            lambda score, eta: reference.score_mallows(eta * score),
        ),
        (Mallows(reliability=True, eta=0.6), reference.mallows),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_samples_follow_the_likelihood(model, log_weight):
    row_count = 20_000
    bundles, grader = np.tile([2, 0, 3, 1], (row_count, 1)), np.ones(row_count, int)
    sample = jax.device_get(
        jax.jit(model.sample, static_argnums=(3, 4))(jax.random.key(0), bundles, grader, 4, 2)
    )
    orders = np.array(list(permutations(range(4))))
    probability = np.exp(
        [
            log_weight(np.float64(sample.score[order]), float(sample.reliability[1]))
            for order in orders
        ]
    )
    counts = (sample.orders[:, None] == orders).all(2).sum(0)
    assert chisquare(counts, row_count * probability / probability.sum()).pvalue > 1e-3
