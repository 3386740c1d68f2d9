"""User-defined inference methods and models."""

from dataclasses import dataclass

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit

import jaxrank
from jaxrank import BTL, BayesRank, Comparisons, ConvergenceWarning, DataError, RankAverage
from jaxrank.arrays import EP, MAP, InferenceMethod, SmoothModel, Summary, fit_arrays
from tests.core.datasets import ITEM_COUNT, simulate_pairs
from tests.reference.btl import compute_btl_maximum

PAIRS = simulate_pairs()
DATA = Comparisons.from_indices(*PAIRS[:3], n_items=ITEM_COUNT)
COVARIATES = np.random.default_rng(0).normal(size=(len(PAIRS.winner), 2)).astype(np.float32)


@dataclass(frozen=True)
class GradientAscent:
    """BTL's maximum. The state is the scores."""

    step_count: int = 500

    def init_state(self, model, dataset, key, start):
        return jnp.nan_to_num(start.score)

    def update_state(self, model, dataset, state):
        def take_step(_, score):
            return score + 0.1 * self.compute_gradient(model, dataset, score)

        return jax.lax.fori_loop(0, self.step_count, take_step, state)

    def build_estimate(self, model, dataset, state):
        converged = jnp.abs(self.compute_gradient(model, dataset, state)).max() < 1e-4
        return Summary(state, converged, diagnostics={"iterations": self.step_count})

    def compute_gradient(self, model, dataset, score):
        (pairs,) = dataset.blocks

        def compute_log_posterior(score):
            log_likelihood = jax.nn.log_sigmoid(score[pairs.winner] - score[pairs.loser])
            return pairs.weight @ log_likelihood - score @ score / (2 * model.prior_sd**2)

        return jax.grad(compute_log_posterior)(score)


@dataclass(frozen=True)
class CovariateBTL(SmoothModel):
    """BTL in which the first covariate minus the second is added to the score difference."""

    optional_columns = ("covariates",)

    def prepare(self, pool):
        return pool.as_comparisons()

    def log_likelihood(self, value, shared, row):
        advantage = row.covariates[0] - row.covariates[1]
        return jax.nn.log_sigmoid(value.score[0] - value.score[1] + advantage)

    def win_probability(self, gap, variance, params):
        return BTL().win_probability(gap, variance, params)


def test_user_method_works_in_fit_and_fit_arrays():
    method = GradientAscent()
    assert isinstance(method, InferenceMethod)
    expected, _ = compute_btl_maximum(PAIRS.winner, PAIRS.loser, ITEM_COUNT, 1.0)
    fit = jaxrank.fit(DATA, BTL(1.0), method)
    estimate = jax.jit(lambda block: fit_arrays(BTL(1.0), block, ITEM_COUNT, method=method))(PAIRS)
    for result in (fit, estimate):
        assert result.converged
        assert result.diagnostics["iterations"] == 500
        assert np.isnan(result.sd).all()
        np.testing.assert_allclose(result.score, expected, atol=1e-4)
    np.testing.assert_array_equal(fit.table()["rank"], np.sort(estimate.rank))


def test_unconverged_user_method_warns():
    with pytest.warns(ConvergenceWarning, match="gradientascent"):
        assert not jaxrank.fit(DATA, BTL(1.0), GradientAscent(step_count=1)).converged


def test_method_instance_with_keyword_options_raises():
    with pytest.raises(DataError, match="no other options"):
        jaxrank.fit(DATA, BTL(1.0), GradientAscent(), step_count=1)


@pytest.mark.parametrize(("model_class", "method_class"), [(BTL, MAP), (BayesRank, EP)])
def test_fit_does_not_retrace_for_a_new_setting_class_size_or_init(model_class, method_class):
    @dataclass(frozen=True)
    class TraceCountingMethod(method_class):
        @chex.assert_max_traces(n=1)
        def init_state(self, model, dataset, key, start):
            return super().init_state(model, dataset, key, start)

    chex.clear_trace_counter()
    fit = None
    for item_count, prior_sd in ((20, 1.0), (25, 2)):
        data = Comparisons(*simulate_pairs(0, item_count)[:3])
        fit = jaxrank.fit(
            data, model_class(prior_sd), TraceCountingMethod(), seed=item_count, init=fit
        )
        assert fit.params["prior_sd"] == prior_sd


def test_model_receives_the_covariates_that_it_declares():
    estimate = fit_arrays(CovariateBTL(1.0), PAIRS._replace(covariates=COVARIATES), ITEM_COUNT)
    score, design = np.asarray(estimate.score, float), np.eye(ITEM_COUNT)
    design = design[PAIRS.winner] - design[PAIRS.loser]
    loss_probability = expit(-(design @ score + COVARIATES @ [1, -1]))
    assert estimate.converged
    np.testing.assert_allclose(design.T @ loss_probability, score, atol=1e-4)


@pytest.mark.parametrize("model", [RankAverage(), jaxrank.RBTL()], ids=repr)
def test_model_without_regression_rejects_covariates(model):
    with pytest.raises(DataError, match="does not use the column 'covariates'"):
        fit_arrays(model, PAIRS._replace(covariates=COVARIATES), ITEM_COUNT)
