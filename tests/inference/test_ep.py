"""Expectation propagation value the array level, against exact posteriors."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import ndtr

from jaxrank.errors import DataError
from jaxrank.inference.ep import Prior, expectation_propagation, initial_state, sweep
from jaxrank.inference.ep.factors import tilt_pairs
from jaxrank.inference.ep.orders import tilt_orders
from jaxrank.inference.ep.state import Graph
from jaxrank.numerics.reductions import use_exact_sums
from jaxrank.types import Marks, Orders, Pairs

N = 40


def sample_rankings(seed, rows=N, size=4):
    rng = np.random.default_rng(seed)
    bundles = rng.random((rows, N)).argsort(1)[:, :size]
    latent_utility = rng.normal(size=N)[bundles] + rng.normal(size=bundles.shape)
    orders = np.take_along_axis(bundles, np.argsort(-latent_utility, 1), 1).astype(np.int32)
    return Orders(orders, np.arange(rows, dtype=np.int32) % N, np.ones(rows, np.float32))


@pytest.mark.parametrize("is_draw", [False, True])
def test_a_pair_has_the_derivatives_of_its_probability(is_draw):
    def log_probability(difference=0.7, log_precision=0.0, log_tie=-1.0):
        sd, tie = np.sqrt(0.8 + 2 * np.exp(-log_precision)), np.exp(log_tie)
        win = ndtr((difference - tie) / sd)
        return np.log(ndtr((difference + tie) / sd) - win if is_draw else win)

    def compute_derivative(name, value):
        return (
            log_probability(**{name: value + 1e-5}) - log_probability(**{name: value - 1e-5})
        ) / 2e-5

    tilt = tilt_pairs(
        jnp.array([0.9, 0.2]), jnp.array([0.5, 0.3]), 1.0, jnp.array(is_draw), np.exp(-1.0)
    )
    curvature = (2 * log_probability() - log_probability(0.701) - log_probability(0.699)) / 1e-6
    actual = [
        tilt.gradient[0],
        -tilt.gradient[1],
        tilt.curvature[0],
        tilt.noise.gradient,
        tilt.shared["tie"].gradient,
    ]
    expected = [
        compute_derivative("difference", 0.7),
        compute_derivative("difference", 0.7),
        curvature,
        compute_derivative("log_precision", 0),
        compute_derivative("log_tie", -1),
    ]
    np.testing.assert_allclose(actual, expected, rtol=1e-4)


@jax.jit
def compute_tilted_moments(mean, variance, level):
    block = Orders(jnp.zeros((1, 5), int), level=None if level is None else level[None])

    def refine_messages(messages, _):
        tilt = tilt_orders(mean[:, None], variance[:, None], 0.5, block, messages)
        return tilt.messages, (tilt.gradient[:, 0], tilt.curvature[:, 0])

    gradient, curvature = jax.lax.scan(
        refine_messages, initial_state([block], 1).sites[0].messages, length=15
    )[1]
    return mean + variance * gradient[-1], jnp.sqrt(variance - variance**2 * curvature[-1])


@pytest.mark.parametrize(
    "level",
    [
        None,
        [0, 1, 2, 3, 4],
        [0, 1, 1, 1, 1],
        [0, 0, 0, 0, 1],
        [0, 0, 1, 1, 1],
        [0, 1, 1, 2, 2],
        [0, 0, 1, 2, 2],
    ],
)
def test_one_ranking_matches_rejection_sampling(level):
    mean, variance = np.array([0.3, 1.0, -0.5, 0.4, -0.8]), np.array([1.0, 0.3, 0.6, 0.2, 0.9])
    rng, group_index = np.random.default_rng(0), np.arange(5) if level is None else np.array(level)
    score = rng.normal(mean, np.sqrt(variance), (600_000, 5))
    latent_utility, (upper, lower) = (
        rng.normal(score, np.sqrt(0.5)),
        np.nonzero(group_index[:, None] < group_index),
    )
    accepted = score[(latent_utility[:, upper] > latent_utility[:, lower]).all(1)]
    actual_mean, actual_sd = compute_tilted_moments(
        mean, variance, None if level is None else group_index
    )
    np.testing.assert_allclose(actual_mean, accepted.mean(0), atol=0.03)
    np.testing.assert_allclose(actual_sd, accepted.std(0), rtol=0.04)


def test_marks_give_the_exact_normal_means():
    rng = np.random.default_rng(0)
    item, grader = rng.integers(N, size=(2, 200), dtype=np.int32)
    value = rng.normal(0, 0.7, N)[item] + rng.normal(0, 0.4, N)[grader] + rng.normal(0, 0.5, 200)
    posterior = expectation_propagation(
        [Marks(item, value, grader)], N, N, Prior(alpha=1e5, beta=1e5), tolerance=1e-4
    )
    params = {name: float(x) for name, x in posterior.params.items()}
    design = (
        np.hstack([params["mark_scale"] * np.eye(N)[item], np.eye(N)[grader]])
        / params["mark_noise_sd"]
    )
    precision = design.T @ design + np.diag(
        np.repeat([params["prior_sd"], params["bias_sd"]], N) ** -2.0
        * np.asarray(posterior.state.marks.prior_precision)
    )
    exact = np.linalg.solve(
        precision, design.T @ (value - params["mark_offset"]) / params["mark_noise_sd"]
    )
    assert posterior.converged
    np.testing.assert_allclose(np.concatenate([posterior.mean, posterior.bias]), exact, atol=2e-3)


def test_incremental_fits_under_vmap_and_scan_match_direct_fits():
    classes = [sample_rankings(seed) for seed in range(2)]

    def fit_incrementally(block):
        def add_rows(state, row_count):
            is_observed = jnp.arange(N) < row_count
            observed = block._replace(
                item=jnp.where(is_observed[:, None], block.item, 0), weight=1.0 * is_observed
            )
            posterior = expectation_propagation([observed], N, N, state=state, tolerance=1e-4)
            return posterior.state, (posterior.mean, posterior.converged)

        return jax.lax.scan(add_rows, initial_state([block], N, N), jnp.array([0, 10, 25, N]))[1]

    means, converged = jax.jit(jax.vmap(fit_incrementally))(
        jax.tree.map(lambda *x: np.stack(x), *classes)
    )
    assert converged.all()
    assert not means[:, 0].any()
    for block, mean in zip(classes, means, strict=True):
        np.testing.assert_allclose(
            mean[-1], expectation_propagation([block], N, N, tolerance=1e-4).mean, atol=1e-3
        )


def test_chunked_sweep_matches_unchunked(monkeypatch):
    block = sample_rankings(0, rows=3 * 2**12, size=2)
    block = Pairs(*block.item.T, block.grader)
    state = initial_state([block], N, N)
    state = state._replace(point=state.point._replace(mean=jnp.linspace(-1, 1, N)))

    def run_sweep():
        return jax.jit(
            lambda: sweep.run_sweep(Graph((block,), (jnp.stack(block[:2]),)), state, Prior(), 1.0)
        )()

    unchunked = run_sweep()
    monkeypatch.setattr(sweep, "_CHUNK_ROW_COUNT", 2**12)
    jax.tree.map(
        lambda x, y: np.testing.assert_allclose(x, y, rtol=1e-4, atol=1e-4), unchunked, run_sweep()
    )


@pytest.mark.parametrize("x64", [False, True])
def test_cuda_lowering_does_not_call_the_host(x64):
    block = sample_rankings(0)
    pairs = Pairs(*block.item.T[:2], tie=np.arange(N) < 5)
    blocks = [
        block,
        block._replace(level=np.zeros_like(block.item)),
        pairs,
        Marks(pairs.winner, np.ones(N), block.grader),
    ]
    with jax.enable_x64(x64):
        function = jax.jit(lambda blocks: expectation_propagation(blocks, N, N).mean)
        exported = jax.export.export(function, platforms=["cuda"])(blocks)
    assert "callback" not in exported.mlir_module()
    assert exported.out_avals[0].dtype == (np.float64 if x64 else np.float32)


def test_posterior_is_bitwise_independent_of_row_order_with_exact_sums():
    rng, row_count = np.random.default_rng(0), 192  # fit_arrays pads to a multiple of 64
    strict, grouped, binary = (sample_rankings(seed, row_count) for seed in range(3))
    level = np.cumsum(rng.random((row_count, 4)) < [0, 0.5, 1, 0.5], axis=1)
    blocks = [
        strict._replace(weight=rng.uniform(0, 2, row_count)),
        grouped._replace(level=level),
        Pairs(*binary.item.T[:2], tie=rng.random(row_count) < 0.2),
        Marks(binary.item[:, 2], rng.normal(size=row_count), binary.grader),
    ]
    rows = rng.permutation(row_count)
    with use_exact_sums():
        expected = expectation_propagation(blocks, N)
        actual = expectation_propagation(jax.tree.map(lambda column: column[rows], blocks), N)
    assert expected.converged
    chex.assert_trees_all_equal(actual._replace(state=None), expected._replace(state=None))


def test_omitted_grader_count_is_inferred_or_raises():
    block = sample_rankings(0)
    np.testing.assert_array_equal(
        expectation_propagation([block], N).mean, expectation_propagation([block], N, N).mean
    )
    with pytest.raises(DataError, match="pass n_graders"):
        jax.jit(lambda block: expectation_propagation([block], N))(block)
    with pytest.raises(DataError, match="out of range"):
        expectation_propagation([block], N, N - 1)
