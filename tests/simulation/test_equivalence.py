"""A sweep gives the results of `fit` on the same trials."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrank
from jaxrank import BTL, RBTL, BayesRank, Mallows, PlackettLuce
from jaxrank.evaluation import kendall_tau
from jaxrank.fitting.api import fit_without_warning
from jaxrank.models import MODELS
from jaxrank.models.smooth import SmoothModel
from jaxrank.simulation import Misfits
from jaxrank.simulation.config import create_config
from jaxrank.simulation.conversion import create_judgements
from jaxrank.simulation.runner import compute_batch_size
from jaxrank.simulation.trials import simulate_trials

SMALL_CLASS = {"students": 23, "size": 3, "truth": BTL(3.0), "misfits": Misfits(absent=0.1)}
PROBE_METRICS = {
    "score": lambda truth, estimate: estimate.score[0],
    "sd": lambda truth, estimate: estimate.sd[0],
    "rank": lambda truth, estimate: estimate.rank[0],
    "rank_low": lambda truth, estimate: estimate.rank_low[0],
    "reliability": lambda truth, estimate: estimate.reliability[0],
    "judgements": lambda truth, estimate: estimate.judgements[0],
}


@dataclass(frozen=True)
class PairsOnlyModel(SmoothModel):
    """Converts rankings in `prepare` only, and not in `convert_block`."""

    name = "pairs-only"

    def prepare(self, pool):
        return pool.as_comparisons()

    def log_likelihood(self, value, shared, row):
        return jax.nn.log_sigmoid(value.score[0] - value.score[1])

    def win_probability(self, gap, variance, params):
        return jax.nn.sigmoid(gap)


def fit_trials(trial_count, **settings):
    config = create_config(**settings)
    indices = np.arange(compute_batch_size(config), dtype=np.uint32)
    batches = (indices + start for start in range(0, trial_count, len(indices)))
    simulated = [simulate_trials(config, 0, batch) for batch in batches]
    trials = jax.tree.map(lambda *columns: np.concatenate(columns), *simulated)
    for index in range(trial_count):
        trial = jax.tree.map(lambda column, index=index: column[index], trials)
        yield (
            trial.truth.score,
            fit_without_warning(
                create_judgements(trial.judgements, config.students, config.students),
                config.estimator.model,
                config.estimator.method,
            ),
        )


def assert_sweep_equals_fit(trial_count=3, **settings):
    trials = jaxrank.sweep(**settings, trials=trial_count).trials
    expected = [
        (kendall_tau(fit.score, score), np.std(fit.score - score), fit.converged)
        for score, fit in fit_trials(trial_count, **settings)
    ]
    actual = trials[["tau", "rmse", "converged"]].astype(float)
    np.testing.assert_allclose(actual, expected, atol=0.01)
    return trials


def mark_slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("model", "method"),
    [
        (BTL(3.0), "map"),
        (jaxrank.RankAverage(), "auto"),
        *(
            mark_slow(model(), method)
            for model in MODELS.values()
            for method in model.methods
            if method != "gibbs"
        ),
        mark_slow(BayesRank(prior_sd=2.0), "ep"),
        mark_slow(PlackettLuce(1.0, reliability=True), "auto"),
        mark_slow(RBTL(prior_sd=1.0, a=0.3), "map"),
        mark_slow(Mallows(reliability=True), "auto"),
        mark_slow(PairsOnlyModel(1.0), "auto"),
    ],
    ids=str,
)
def test_sweep_equals_fit(model, method):
    assert_sweep_equals_fit(**SMALL_CLASS, model=model, method=method)


@pytest.mark.slow
@pytest.mark.parametrize("model", [BayesRank(), PlackettLuce(1.0), Mallows()], ids=str)
def test_sweep_equals_fit_on_pairs(model):
    assert_sweep_equals_fit(**SMALL_CLASS | {"size": 2}, reviews=8, model=model)


@pytest.mark.slow
@pytest.mark.parametrize("model", [BayesRank(), jaxrank.Median(), BTL(1.0)], ids=str)
def test_sweep_equals_fit_on_marks(model):
    assert_sweep_equals_fit(students=23, truth="marks", model=model)


@pytest.mark.slow
def test_sweep_uses_the_multistart_of_rbtl():
    settings = {"students": 60, "size": 2, "reviews": 10, "model": RBTL()}
    settings["truth"] = RBTL(prior_sd=1.0, a=3.0)
    assert_sweep_equals_fit(40, **settings)
    # A few classes favor the mirror image, so the mean of 40 has a standard error of 0.025.
    assert jaxrank.sweep(**settings, trials=400).trials["tau"].mean() > 0.7


@pytest.mark.parametrize(
    ("model", "method"), [(BTL(3.0), "map"), mark_slow(BayesRank(), "ep")], ids=str
)
def test_user_metrics_receive_the_estimate_of_fit(model, method):
    settings = SMALL_CLASS | {"model": model, "method": method}
    trials = jaxrank.sweep(**settings, trials=2, metrics=PROBE_METRICS).trials
    for row, (_, fit) in zip(trials.itertuples(), fit_trials(2, **settings), strict=True):
        actual = row.score, row.sd, row.rank, row.reliability, row.judgements
        expected = fit.score, fit.sd, fit.rank, fit.reliability, fit.judgements
        np.testing.assert_allclose(actual, [column[0] for column in expected], atol=0.01)
        # Rank intervals are Monte Carlo estimates, whose draws depend on the padding.
        assert row.rank_low == pytest.approx(fit.rank_interval()[0][0], abs=1)


@pytest.mark.slow
def test_batched_gibbs_agrees_with_fit_within_monte_carlo_error():
    settings = SMALL_CLASS | {"model": BayesRank(prior_sd=2.0), "method": "gibbs"}
    result = jaxrank.sweep(**settings, trials=7, keep=["score", "sd", "rank_low", "diagnostics"])
    assert result.trials["diagnostics.r_hat"].is_unique
    for row, (_, fit) in zip(result.trials.itertuples(), fit_trials(7, **settings), strict=True):
        # With 400 effective draws in each run, a difference of means has an sd of 0.07 sds.
        assert np.abs((row.score - fit.score) / fit.sd).max() < 4 * 0.07
        np.testing.assert_allclose(row.sd, fit.sd, rtol=4 * 0.05)
        assert np.abs(row.rank_low - fit.rank_interval()[0]).mean() < 0.5


def test_non_finite_scores_raise():
    @dataclass(frozen=True)
    class NonFiniteModel(jaxrank.RankAverage):
        def compute_scores(self, dataset):
            return jnp.full(dataset.n_items, jnp.nan)

    with pytest.raises(FloatingPointError, match="non-finite scores"):
        jaxrank.sweep(**SMALL_CLASS, model=NonFiniteModel(), trials=2)
