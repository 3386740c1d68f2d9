"""User-defined pairwise models, compared with the equivalent built-in models."""

from dataclasses import dataclass

import jax
import numpy as np
import pytest
from jax.scipy.special import log_ndtr
from scipy.special import ndtr

import jaxrank
from jaxrank import BTL, RBTL, Comparisons, DataError, Fit, fit, simulate
from jaxrank.arrays import PairwiseModel, SmoothModel


@dataclass(frozen=True)
class Logistic(PairwiseModel):
    def log_win(self, gap, skill):
        return jax.nn.log_sigmoid(gap)


@dataclass(frozen=True)
class Probit(PairwiseModel):
    def log_win(self, gap, skill):
        return log_ndtr(gap)


@dataclass(frozen=True)
class Refereed(PairwiseModel):
    uses_skill = True
    slope: float | None = None

    def log_win(self, gap, skill):
        return jax.nn.log_sigmoid((1 + self.slope * skill) * gap)


@pytest.fixture(scope="module")
def simulated():
    return simulate(60, Refereed(prior_sd=1.0, slope=0.6), size=2, reviews=30)


def test_logistic_log_win_equals_btl(simulated, tmp_path):
    custom, built_in = (fit(simulated.data, model(prior_sd=1.0)) for model in (Logistic, BTL))
    custom.save(tmp_path / "fit")
    custom = Fit.load(tmp_path / "fit")
    np.testing.assert_allclose([custom.score, custom.sd], [built_in.score, built_in.sd], atol=1e-4)
    np.testing.assert_allclose(
        *(result.win_probability(0, [1, 2, 3]) for result in (custom, built_in)), atol=1e-3
    )


def test_none_field_is_learned_like_the_rbtl_slope(simulated):
    custom, built_in = fit(simulated.data, Refereed()), fit(simulated.data, RBTL())
    # RBTL matches two moments of the margin instead of integrating, so the scores differ slightly.
    assert np.abs(custom.score - built_in.score).max() < 0.2 * built_in.sd.min()
    assert custom.params["slope"] == pytest.approx(built_in.params["a"], rel=0.1)
    np.testing.assert_allclose(custom.sd, built_in.sd, rtol=0.1)
    np.testing.assert_allclose(
        custom.reliability, 1 + custom.params["slope"] * custom.score, atol=1e-4
    )
    np.testing.assert_allclose(
        *(result.win_probability(0, [1, 2, 3]) for result in (custom, built_in)), atol=0.02
    )


@pytest.mark.slow
def test_nuts_samples_the_learned_fields(simulated):
    custom, built_in = (
        fit(simulated.data, model, "nuts", keep_draws=True) for model in (Refereed(1.0), RBTL(1.0))
    )
    error = built_in.draws["a"].std() * np.sqrt(
        sum(1 / result.diagnostics["ess_bulk"] for result in (custom, built_in))
    )
    assert custom.params["slope"] == pytest.approx(built_in.params["a"], abs=4 * error)
    assert custom.draws["reliability"].shape == built_in.draws["reliability"].shape


def test_simulation_and_prediction_use_log_win():
    simulated = simulate(1000, Probit(), size=2, reviews=8)
    difference = simulated.score[simulated.data.winner] - simulated.score[simulated.data.loser]
    expected = ndtr(np.abs(difference))
    assert abs((difference > 0).sum() - expected.sum()) < 4 * np.sqrt(
        (expected * (1 - expected)).sum()
    )
    np.testing.assert_allclose(simulated.reliability, np.sqrt(8 / np.pi), rtol=1e-5)
    probability = Probit().win_probability(difference[:9], np.full(9, 0.5), {"prior_sd": 1.0})
    np.testing.assert_allclose(probability, ndtr(difference[:9] / np.sqrt(1.5)), atol=1e-5)


def test_unsupported_judgements_raise():
    with pytest.raises(DataError, match="only size=2"):
        simulate(9, Logistic())
    with pytest.raises(DataError, match="draw zero probability"):
        fit(Comparisons([0, 1], [1, 2], tie=[True, False]), Logistic())


@dataclass(frozen=True)
class MinimalBTL(SmoothModel):
    name = "bare-btl"

    def prepare(self, pool):
        return pool.as_comparisons()

    def log_likelihood(self, value, shared, row):
        return jax.nn.log_sigmoid(value.score[0] - value.score[1])

    def win_probability(self, gap, variance, params):
        return jaxrank.BTL().win_probability(gap, variance, params)


def test_smooth_model_derives_sds_from_its_likelihood():
    data = jaxrank.simulate(20, jaxrank.BTL(1.0), size=2, reviews=10).data
    custom, built_in = (jaxrank.fit(data, model(1.0), "map") for model in (MinimalBTL, jaxrank.BTL))
    np.testing.assert_allclose([custom.score, custom.sd], [built_in.score, built_in.sd], atol=1e-4)


def test_smooth_model_converts_rankings_in_prepare():
    data = jaxrank.simulate(12, jaxrank.BTL(1.0), size=3).data
    custom, built_in = (jaxrank.fit(data, model(1.0), "map") for model in (MinimalBTL, jaxrank.BTL))
    np.testing.assert_allclose([custom.score, custom.sd], [built_in.score, built_in.sd], atol=1e-4)
    np.testing.assert_array_equal(custom.judgements, built_in.judgements)


def test_overriding_only_log_likelihood_of_btl_raises():
    with pytest.raises(TypeError, match="would ignore"):
        type("Probit", (jaxrank.BTL,), {"log_likelihood": MinimalBTL.log_likelihood})


def test_nonlinear_ability_reports_no_malicious_share():
    nonlinear_class = type(
        "Curved", (jaxrank.RBTL,), {"ability": lambda self, skill, shared: 1 + skill**2}
    )
    assert "malicious_share" not in nonlinear_class(1.0, a=1.0).compute_params({})


def test_prediction_uses_the_graders_ability(simulated):
    custom, built_in = (
        fit(simulated.data, Refereed(1.0, slope=0.6)),
        fit(simulated.data, RBTL(1.0, a=0.6)),
    )
    best, worst = built_in.order[[0, -1]]
    probabilities = [
        result.win_probability(best, worst, grader=worst) for result in (custom, built_in)
    ]
    assert probabilities[0] == pytest.approx(probabilities[1], abs=0.03)
    assert probabilities[0] < custom.win_probability(best, worst) - 0.1
