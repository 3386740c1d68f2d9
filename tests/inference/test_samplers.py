"""Gibbs and NUTS as pure inference methods."""

import subprocess
import sys

import chex
import jax
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec

import jaxrank
from jaxrank import BTL, RBTL, BayesRank, DataError
from jaxrank.arrays import fit_arrays
from jaxrank.core.pipeline import compute_summary
from jaxrank.inference.gibbs import prepare
from jaxrank.inference.gibbs.method import Gibbs, select_monitored_variables
from jaxrank.inference.nuts import NUTS
from jaxrank.numerics.reductions import use_exact_sums
from jaxrank.protocols import InferenceMethod
from jaxrank.types import Dataset, Marks, Orders, Pairs

KEY = jax.random.key(0)
ITEM_COUNT = 12
DATA = jaxrank.simulate(ITEM_COUNT, size=3, reviews=6).data
ORDERS = Orders(DATA.item.reshape(-1, 3), DATA.grader, np.ones(len(DATA), np.float32))


def summarize(model, method, block=ORDERS, key=KEY, n_items=ITEM_COUNT + 1):
    return compute_summary(model, Dataset((block,), n_items, ITEM_COUNT), method, key)


@pytest.mark.parametrize(
    ("model", "name", "method"),
    [(BayesRank(), "gibbs", Gibbs(draws=3000)), (RBTL(1.0, a=0.3), "nuts", NUTS(draws=3000))],
)
def test_pure_method_agrees_with_the_host_loop(model, name, method):
    assert isinstance(method, InferenceMethod)
    expected = jaxrank.fit(DATA, model, name, draws=3000)
    actual = jax.jit(fit_arrays, static_argnames=("n_items", "n_graders", "method"))(
        model, ORDERS, n_items=ITEM_COUNT + 1, n_graders=ITEM_COUNT, method=method, key=KEY
    )
    assert actual.converged
    effective_count = min(actual.diagnostics["ess_bulk"], expected.diagnostics["ess_bulk"])
    tolerance = 4 * (2 / effective_count) ** 0.5
    assert np.abs((actual.score[:-1] - expected.score) / expected.sd).max() < tolerance
    np.testing.assert_allclose(actual.sd[:-1], expected.sd, rtol=tolerance)
    np.testing.assert_allclose(actual.reliability, expected.reliability, rtol=tolerance)
    assert actual.params["prior_sd"] == pytest.approx(expected.params["prior_sd"], rel=tolerance)
    assert actual.score[-1] == 0
    assert actual.diagnostics.keys() == expected.diagnostics.keys()


@pytest.mark.parametrize("method", [Gibbs(draws=2000), NUTS()], ids=["gibbs", "nuts"])
def test_vmap_over_priors_and_weights_reports_unsupported_weights(method):
    def summarize_trial(prior_sd, weight):
        return summarize(BayesRank(prior_sd), method, ORDERS._replace(weight=weight))

    weights = np.ones((4, len(DATA)), np.float32)
    weights[2:, 0] = 2, 0.5
    summary = jax.jit(jax.vmap(summarize_trial))(np.float32([0.1, 1, 1, 1]), weights)
    assert summary.converged.tolist() == [True, True, False, False]
    assert summary.sd[0].max() < 0.11 < summary.sd[1].min()


def test_gibbs_thins_its_draws_to_fit_in_memory():
    def summarize_within(memory, **options):
        return summarize(BayesRank(1.0), Gibbs(chains=2, draws=5000, memory=memory, **options))

    bounded, empty = summarize_within(50_000), summarize_within(10_000)
    assert 25_000 <= bounded.draws.nbytes <= 50_000
    np.testing.assert_allclose(bounded.draws.std(0)[:-1], bounded.sd[:-1], rtol=0.15)
    assert empty.draws is None
    np.testing.assert_allclose(empty.score, bounded.score, atol=0.03)
    with pytest.raises(DataError, match="raise memory"):
        summarize_within(50_000, keep_draws=True)


def test_gibbs_runs_under_shard_map():
    mesh, spec = Mesh(jax.devices()[:1], "trials"), PartitionSpec("trials")
    run_trials = jax.vmap(lambda key: summarize(BayesRank(), Gibbs(warmup=0, draws=8), key=key))
    sharded = jax.shard_map(run_trials, mesh=mesh, in_specs=spec, out_specs=spec)
    keys = jax.random.split(KEY)
    np.testing.assert_allclose(jax.jit(sharded)(keys).score, run_trials(keys).score, atol=1e-3)


def test_gibbs_with_exact_sums_gives_the_same_draws():
    method = Gibbs(warmup=0, draws=3)
    default = summarize(BayesRank(), method)
    with use_exact_sums():
        exact = summarize(BayesRank(), method)
    chex.assert_trees_all_close(default.score, exact.score, atol=1e-3)


@pytest.mark.parametrize("judged_count", [2, 31, 100, 128, 129, 500])
def test_monitored_items_are_judged_and_include_the_extremes(judged_count):
    items = np.arange(judged_count)
    posterior = jax.device_get(prepare([Pairs(items[:-1], items[1:])], 512))
    score = np.arange(512.0)
    monitored = select_monitored_variables(posterior, score).score
    assert len(set(monitored)) == min(judged_count, 128)
    assert {*items[:16], *items[-16:]} <= set(monitored) <= set(items)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Gibbs(memory=-1), "memory must be"),
        (lambda: NUTS(draws=None), "draws must be"),
        (lambda: NUTS(target_accept=1), "target_accept must be"),
        (lambda: NUTS(target_accept="high"), "target_accept must be"),
        (lambda: summarize(BayesRank(), Gibbs(checkpoint="run.npz")), "cannot write a checkpoint"),
        (lambda: summarize(BayesRank(), Gibbs(), Marks(np.arange(2), np.ones(2))), "not marks"),
        (lambda: summarize(BayesRank(), NUTS(), Marks(np.arange(2), np.ones(2))), "not marks"),
        (lambda: summarize(BTL(np.inf), NUTS()), "no posterior"),
    ],
)
def test_invalid_input_raises_data_error(call, message):
    with pytest.raises(DataError, match=message):
        call()


def test_numpyro_is_imported_on_first_use_without_leaking_tracers():
    code = """
import sys, jax, numpy as np, jaxrank
from jaxrank.arrays import Pairs, fit_arrays
from jaxrank.inference.nuts import NUTS
assert "numpyro" not in sys.modules
for item_count in 2, 3:
    pairs = Pairs(np.array([0]), np.array([1]))
    run = lambda key: fit_arrays(jaxrank.BTL(), pairs, item_count, method=NUTS(), key=key)
    jax.jit(run).lower(jax.random.key(0))
"""
    subprocess.run([sys.executable, "-c", code], check=True)
