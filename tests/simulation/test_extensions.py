"""User-defined models, generators, policies and metrics in a sweep."""

import signal
import subprocess
import sys
from dataclasses import dataclass

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import kendalltau

from jaxrank import BTL, DataError, RankAverage, sweep
from jaxrank.models.base import Sample
from jaxrank.simulation import Misfits, Truth
from jaxrank.simulation.config import create_config
from jaxrank.simulation.trials import simulate_trials
from jaxrank.types import Orders

SMALL_SWEEP = {"students": 23, "size": 3, "model": BTL(prior_sd=3.0), "trials": 4}


@dataclass(frozen=True)
class NoiselessGenerator:
    def sample_truth(self, key, n_items, n_graders):
        return Truth(jax.random.uniform(key, (n_items,)), latent={"offset": 7.0})

    def sample_judgements(self, key, truth, bundles, grader):
        order = jnp.argsort(-truth.score[bundles], axis=1)
        return Orders(jnp.take_along_axis(bundles, order, axis=1))


class TransposedGenerator(NoiselessGenerator):
    def sample_judgements(self, key, truth, bundles, grader):
        return Orders(bundles.T)


@dataclass(frozen=True)
class LowestIndexPolicy:
    is_adaptive = False

    def propose_bundles(self, key, estimate, review_counts, bundle_count, bundle_size):
        return np.arange(bundle_count * bundle_size).reshape(bundle_count, bundle_size)


@dataclass
class UnhashablePolicy:
    is_adaptive = False
    propose_bundles = LowestIndexPolicy.propose_bundles


def test_user_model_is_swept():
    @dataclass(frozen=True)
    class Noiseless(RankAverage):
        is_reversed: bool = False

        def sample(self, key, bundles, grader, n_items, n_graders):
            score = jax.random.normal(key, (n_items,))
            order = jnp.argsort(score[bundles] * (1 if self.is_reversed else -1), axis=1)
            return Sample(score, jnp.ones(n_graders), jnp.take_along_axis(bundles, order, axis=1))

    table = sweep(6, size=5, model=[Noiseless(), Noiseless(is_reversed=True)], trials=3).table
    assert table["model"].tolist() == ["Noiseless()", "Noiseless(is_reversed=True)"]
    assert table["tau"].tolist() == [1, -1]


def test_user_generator_is_swept_with_misfits():
    table = sweep(
        6,
        truth=NoiselessGenerator(),
        model=RankAverage(),
        misfits=[Misfits(), Misfits(reversed=1)],
        trials=3,
        metrics={"offset": lambda truth, estimate: truth.latent["offset"]},
    ).table
    assert table["truth"].tolist() == ["NoiselessGenerator()"] * 2
    assert table["tau"].tolist() == [1, -1]
    assert table["offset"].tolist() == [7, 7]


@pytest.mark.slow
def test_named_generators_draw_the_same_classes():
    metrics = {"first_score": lambda truth, estimate: truth.score[0]}
    trials = sweep(23, truth=["rankings", "marks"], trials=3, metrics=metrics).trials
    np.testing.assert_allclose(*trials["first_score"].to_numpy().reshape(2, 3), rtol=1e-6)
    assert trials["rmse"].is_unique
    assert (trials.groupby("truth")["tau"].mean() > 0.5).all()


def test_user_policy_is_named_in_the_table():
    table = sweep(**SMALL_SWEEP, policy=["random", LowestIndexPolicy()]).table
    assert table["policy"].tolist() == ["random", "LowestIndexPolicy()"]
    assert table["tau"].is_unique


def test_user_metrics_add_columns_and_are_traced_once():
    chex.clear_trace_counter()

    @chex.assert_max_traces(n=1)
    def compute_error(truth, estimate):
        return jnp.std(estimate.score - truth.score)

    def is_best_found(truth, estimate):
        return estimate.score.argmax() == truth.score.argmax()

    metrics = {"error": compute_error, "best_found": is_best_found}
    result = sweep(**SMALL_SWEEP | {"trials": 120}, reviews=[2, 3], metrics=metrics)
    table = result.table
    expected_columns = ["error", "error_se", "best_found", "best_found_se", "converged"]
    assert list(table)[-5:] == expected_columns
    np.testing.assert_allclose(table[["error", "error_se"]], table[["rmse", "rmse_se"]], rtol=1e-5)
    assert set(result.trials["best_found"]) == {0, 1}
    assert result.plot(y="best_found").axes[0].get_ylabel() == "best_found"


def test_checkpoint_rejects_other_metrics(tmp_path):
    options = SMALL_SWEEP | {"checkpoint": tmp_path / "checkpoint"}
    metrics = {"extreme": lambda truth, estimate: estimate.score.max()}
    expected = sweep(**options, metrics=metrics).table
    assert sweep(**options, metrics=metrics).table.equals(expected)
    edited = {"extreme": lambda truth, estimate: estimate.score.min()}
    for other_metrics in None, {"renamed": metrics["extreme"]}, edited:
        with pytest.raises(DataError, match="other metrics"):
            sweep(**options, metrics=other_metrics)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metrics": [max]}, "map names to functions"),
        ({"metrics": {"tau": max}}, "reserved"),
        ({"metrics": {"score": lambda truth, estimate: estimate.score}}, "must return a scalar"),
        ({"truth": "grades"}, "Model or Generator"),
        ({"truth": NoiselessGenerator}, "Model or Generator"),
        ({"truth": TransposedGenerator()}, "sample_judgements must return"),
        ({"policy": UnhashablePolicy()}, "policy must be hashable"),
        ({"policy": object()}, "propose_bundles"),
    ],
)
def test_invalid_extensions_raise_data_error(options, message):
    with pytest.raises(DataError, match=message):
        sweep(**SMALL_SWEEP | options)


@dataclass(frozen=True)
class HostGenerator(NoiselessGenerator):
    """`NoiselessGenerator` in NumPy, which cannot be traced."""

    def sample_judgements(self, key, truth, bundles, grader):
        order = np.argsort(-np.asarray(truth.score)[bundles], axis=1)
        return Orders(np.take_along_axis(bundles, order, axis=1))


@pytest.mark.parametrize("policy", ["random", pytest.param("nearest", marks=pytest.mark.slow)])
def test_untraceable_generator_gives_the_trials_of_its_traceable_equivalent(policy):
    def simulate(truth):
        config = create_config(23, 3, truth=truth, misfits=Misfits(reversed=0.2), policy=policy)
        return simulate_trials(config, 0, np.arange(3, dtype=np.uint32))

    actual, expected = simulate(HostGenerator()), simulate(NoiselessGenerator())
    chex.assert_trees_all_close(actual, expected)


def test_generator_that_ignores_its_key_is_not_compiled_with_one_draw():
    class GlobalStateGenerator(NoiselessGenerator):
        rng = np.random.default_rng(0)

        def sample_truth(self, key, n_items, n_graders):
            return Truth(jnp.asarray(self.rng.normal(size=n_items), jnp.float32))

    config = create_config(23, 3, truth=GlobalStateGenerator())
    score = simulate_trials(config, 0, np.arange(3, dtype=np.uint32)).truth.score
    assert len(np.unique(score[:, 0])) == 3


def test_untraceable_metric_runs_per_trial_and_its_errors_propagate():
    def compute_tau(truth, estimate):
        return kendalltau(truth.score, estimate.score).statistic

    trials = sweep(**SMALL_SWEEP, metrics={"scipy": compute_tau}).trials
    np.testing.assert_allclose(trials["scipy"], trials["tau"], atol=1e-6)
    with pytest.raises(ZeroDivisionError):
        sweep(**SMALL_SWEEP, metrics={"broken": lambda truth, estimate: 1 / 0})


def define_scaled_model(factor):
    @dataclass(frozen=True)
    class Scaled(RankAverage):
        def compute_scores(self, dataset):
            return factor * super().compute_scores(dataset)

    return Scaled()


def test_namesake_models_get_their_own_results_and_checkpoint(tmp_path):
    options = SMALL_SWEEP | {"truth": BTL(3.0), "checkpoint": tmp_path / "checkpoint"}
    models = [define_scaled_model(1), define_scaled_model(-1)]
    table = sweep(**options | {"model": models}).table
    assert table["model"].tolist() == ["Scaled()", "Scaled() #2"]
    assert table["tau"][0] == pytest.approx(-table["tau"][1])
    redefined = [define_scaled_model(1), define_scaled_model(-1)]
    assert sweep(**options | {"model": redefined}).table.equals(table)
    with pytest.raises(DataError, match="other settings"):
        sweep(**options | {"model": [models[0], define_scaled_model(2)]})


@pytest.mark.slow
def test_changed_global_is_not_read_from_a_compiled_program():
    settings = {"value": 1.0}
    metrics = {"value": lambda truth, estimate: settings["value"]}
    for settings["value"] in 1.0, 2.0:
        assert sweep(**SMALL_SWEEP, metrics=metrics).table["value"][0] == settings["value"]


KILLED_SCRIPT = """
import os, runpy, signal, sys
import jaxrank

parts = runpy.run_path(sys.argv[1])

def kill(stage, done_count, trial_count):
    if sys.argv[2] == "kill" and stage == "setting 2 of 2" and done_count:
        os.kill(os.getpid(), signal.SIGKILL)

result = jaxrank.sweep(
    23, size=3, trials=120, truth=parts["NoiselessGenerator"](),
    policy=parts["LowestIndexPolicy"](), keep="score", checkpoint=sys.argv[3], progress=kill,
    estimators={"scaled": parts["define_scaled_model"](2), "first": lambda x, n: x.item[:n, 0]},
    metrics={"best": lambda truth, estimate: float(estimate.score.max()) in {1.0, 22.0}},
)
print(result.table.to_csv(), result.get_kept("score", 1).tolist())
"""


@pytest.mark.slow
def test_killed_process_resumes_with_user_defined_parts(tmp_path):
    def run_script(action, name):
        command = [sys.executable, "-c", KILLED_SCRIPT, __file__, action, tmp_path / name]
        return subprocess.run(command, capture_output=True, text=True)

    assert run_script("kill", "resumed").returncode == -signal.SIGKILL
    assert (tmp_path / "resumed").read_text().count("\n") == 1 + 3 + 1
    resumed, expected = run_script("finish", "resumed"), run_script("finish", "fresh")
    assert (resumed.returncode, resumed.stdout) == (0, expected.stdout), resumed.stderr
    assert (tmp_path / "resumed").read_text().count("\n") == 1 + 3 + 3
