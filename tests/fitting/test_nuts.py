import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer.util import log_density
from scipy import integrate, stats
from scipy.special import expit, ndtr

import jaxrank
from jaxrank import (
    BTL,
    RBTL,
    BayesRank,
    Comparisons,
    ConvergenceWarning,
    DataError,
    PlackettLuce,
    Rankings,
    Scores,
)
from jaxrank.inference.nuts import sample_chain
from tests.reference import orders as reference

SEVEN_TO_THREE = Comparisons(["a", "b"], ["b", "a"], weight=[7, 3], items=["unjudged"])


def compute_log_likelihood(target, score, values=None, **given):
    """Return the log density that `observe` adds."""
    return log_density(lambda: target.observe(score, **given), (), {}, values or {})[0]


def compute_rms(values):
    return np.sqrt(np.mean(np.square(values)))


@pytest.fixture(scope="module")
def two_items():
    return jaxrank.fit(SEVEN_TO_THREE, BTL(), "nuts", keep_draws=True, draws=2000)


def test_two_items_match_the_integral(two_items):
    difference, log_sd = np.meshgrid(np.linspace(-6, 8, 4001), np.linspace(-4.5, 4.5, 301))
    mass = (
        stats.norm.pdf(log_sd)
        * stats.norm.pdf(difference, 0, 2**0.5 * np.exp(log_sd))
        * expit(difference) ** 7
        * expit(-difference) ** 3
    )
    mean = np.average(difference, weights=mass)
    sd, error = (
        np.average((difference - mean) ** 2, weights=mass) ** 0.5,
        4 / two_items.diagnostics["ess_bulk"] ** 0.5,
    )
    assert two_items.difference("a", "b") == pytest.approx((mean, sd), abs=error * sd)
    assert np.log(two_items.draws["prior_sd"]).mean() == pytest.approx(
        np.average(log_sd, weights=mass), abs=error
    )
    np.testing.assert_allclose(two_items.draws["score"][..., :2].sum(-1), 0, atol=1e-5)
    assert two_items.score[2] == 0
    assert np.isnan(two_items.rank[2])


def test_seed_determines_the_result_and_draws_are_kept_only_on_request(two_items):
    repeated = jaxrank.fit(SEVEN_TO_THREE, BTL(), "nuts", draws=2000)
    np.testing.assert_array_equal(repeated.score, two_items.score)
    assert not hasattr(repeated, "draws")


def test_one_short_chain_is_not_converged():
    with pytest.warns(ConvergenceWarning, match="effective draws"):
        assert not jaxrank.fit(
            SEVEN_TO_THREE, BTL(1.0), "nuts", chains=1, warmup=20, draws=20
        ).converged


@pytest.mark.filterwarnings(r"ignore:\s*ArviZ is undergoing:FutureWarning")
def test_arviz_gets_labelled_draws(two_items):
    arviz = pytest.importorskip("arviz")
    exported = two_items.to_arviz()
    assert float(exported.posterior["score"].sel(item="a").mean()) == pytest.approx(
        two_items.score[0], abs=1e-5
    )
    worst = max(float(values.max()) for values in arviz.rhat(exported).data_vars.values())
    assert two_items.diagnostics["r_hat"] == pytest.approx(worst, abs=1e-3)


def test_smooth_likelihoods_match_the_reference():
    score, eta = np.array([0.3, -1.0, 2.0]), np.array([0.5, 2.0])
    luce = jaxrank.numpyro_model(
        Rankings([[0, 1, 2], [2, 0]], ["g", "h"], weight=[1, 0.3]), PlackettLuce(None, True)
    )
    expected = reference.plackett_luce(0.5 * score) + 0.3 * reference.plackett_luce(
        2 * score[[2, 0]]
    )
    assert compute_log_likelihood(luce, score, reliability=eta) == pytest.approx(expected, abs=1e-5)
    refereed = jaxrank.numpyro_model(Comparisons([0, 1], [1, 0], [9, 0]), RBTL())
    assert refereed.n_scores == 3
    expected = np.log(expit((0.4 * 2.0 + 1) * 1.3) * expit((0.4 * 0.3 + 1) * -1.3))
    assert compute_log_likelihood(refereed, score, a=0.4) == pytest.approx(expected, abs=1e-5)


def test_bayesrank_pairs_with_draws_and_an_extreme_score_difference():
    target = jaxrank.numpyro_model(
        Comparisons([0, 0], [1, 1], tie=[False, True], weight=[0.3, 1]), BayesRank(beta=10)
    )
    expected = 0.3 * np.log(ndtr((0.7 - 0.5) / 2)) + np.log(
        ndtr((0.5 - 0.7) / 2) - ndtr((-0.5 - 0.7) / 2)
    )
    value_and_gradient = jax.jit(
        jax.value_and_grad(lambda score: compute_log_likelihood(target, score, tie=0.5))
    )
    assert value_and_gradient(jnp.array([0.7, 0]))[0] == pytest.approx(expected, abs=1e-5)
    np.testing.assert_allclose(value_and_gradient(jnp.array([-80.0, 0]))[1], [26, -26], rtol=0.01)


@pytest.mark.parametrize("order", [[0, 1, 2], [{0, 1}, 2], [0, {1, 2}]], ids=str)
def test_latent_utility_density_integrates_to_the_order_probability(order):
    score, target = np.array([0.2, 1.0, -0.4]), jaxrank.numpyro_model(Rankings([order]))
    axis = np.linspace(-8, 14, 56)
    noise = np.stack(np.meshgrid(axis, axis, axis), -1).reshape(-1, 3, 1)
    log_mass = jax.jit(
        jax.vmap(
            lambda utility: compute_log_likelihood(target, score, {"utility_noise_0": utility})
        )
    )(noise)
    total = np.exp(log_mass).sum() * ((axis[1] - axis[0]) ** 2 / (2 * np.pi)) ** 1.5

    def compute_density(utility):
        pivot = next(index for index in (1, 2, 0) if index in order)
        return (
            stats.norm.pdf(utility - score[pivot])
            * ndtr(score[:pivot] - utility).prod()
            * ndtr(utility - score[pivot + 1 :]).prod()
        )

    assert total == pytest.approx(integrate.quad(compute_density, -9, 9)[0], rel=2e-3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jaxrank.fit(SEVEN_TO_THREE, BTL(np.inf), "nuts"), "no posterior"),
        (lambda: jaxrank.fit(SEVEN_TO_THREE, BTL(), "nuts", chains=0), "chains"),
        (lambda: jaxrank.fit(SEVEN_TO_THREE, BTL(), "nuts", draws=10**9), "request fewer"),
        (
            lambda: jaxrank.fit(Comparisons.from_indices([0], [10_000]), method="nuts"),
            "up to 10,000 items",
        ),
        (lambda: jaxrank.fit(Rankings([[0, 1, 2]], weight=[0.5]), method="nuts"), "whole-number"),
        (lambda: jaxrank.fit(Scores([0, 1], [3, 4]), method="nuts"), "not marks"),
        (lambda: jaxrank.numpyro_model(SEVEN_TO_THREE, jaxrank.Mallows()), "no NumPyro form"),
        (lambda: jaxrank.numpyro_model(SEVEN_TO_THREE).observe(np.zeros(2)), r"shape \(3,\)"),
        (
            lambda: jaxrank.numpyro_model(SEVEN_TO_THREE, BTL()).observe(np.zeros(3), a=1.0),
            "learns no a",
        ),
    ],
)
def test_invalid_input_raises_data_error(call, message):
    with pytest.raises(DataError, match=message):
        call()


def test_loading_numpyro_changes_no_jax_setting():
    code = "import jax; old = dict(jax.config.values); import jaxrank.inference.numpyro_models\n"
    code += "new = jax.config.values\n"
    code += "print([name for name in old if old[name] != new[name]], end='')"
    assert (
        subprocess.run(
            [sys.executable, "-c", code], capture_output=True, text=True, check=True
        ).stdout
        == "[]"
    )


@pytest.mark.slow
def test_nuts_gibbs_and_ep_agree_on_one_posterior():
    orders = jaxrank.simulate(60, reviews=8).data.item.reshape(-1, 5).tolist()
    mixed = [
        [order, order[:4], [*order[:2], set(order[2:])]][row % 3]
        for row, order in enumerate(orders)
    ]
    rankings = Rankings(mixed, np.arange(len(mixed)) % 30, weight=[2] * 3 + [1] * (len(mixed) - 3))
    pairs = Comparisons(range(40), range(20, 60), np.arange(40) % 30, tie=np.arange(40) % 4 == 0)
    paper = jaxrank.BayesRank(alpha=5, beta=5, sections=False, item_effects=False)
    nuts, gibbs, ep = (
        jaxrank.fit([rankings, pairs], paper, method, staff=[0], **options)
        for method, options in (("nuts", {}), ("gibbs", {"draws": 4000}), ("ep", {}))
    )
    noise = np.hypot(nuts.diagnostics["ess_bulk"] ** -0.5, gibbs.diagnostics["ess_bulk"] ** -0.5)
    for other, error in (gibbs, 2 * noise), (ep, 0.15):
        assert compute_rms((other.score - nuts.score) / nuts.sd) < error
        assert compute_rms(other.sd / nuts.sd - 1) < error
        assert compute_rms(other.reliability / nuts.reliability - 1) < error
        assert other.params == pytest.approx(nuts.params, rel=error)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "size", "reviews"),
    [(PlackettLuce(reliability=True), 5, 10), (PlackettLuce(), 30, 3), (RBTL(a=0.5), 2, 30)],
)
def test_the_variational_fit_is_near_the_exact_posterior(model, size, reviews):
    data = jaxrank.simulate(200, model, size=size, reviews=reviews).data
    nuts, vi = jaxrank.fit(data, model, "nuts", warmup=300, draws=600), jaxrank.fit(data, model)
    assert compute_rms((vi.score - vi.score.mean() - nuts.score) / nuts.sd) < 0.15
    assert compute_rms(vi.sd / nuts.sd - 1) < 0.1
    assert vi.params["prior_sd"] == pytest.approx(nuts.params["prior_sd"], rel=0.1)
    np.testing.assert_allclose(vi.reliability, nuts.reliability, atol=0.15)


@pytest.mark.slow
def test_a_covariate_is_recovered():
    rng = np.random.default_rng(0)
    length = rng.standard_normal(100)
    score, (first, second) = (
        0.8 * length + 0.5 * rng.standard_normal(100),
        rng.integers(100, size=(2, 2000)),
    )
    won = rng.random(2000) < expit(score[first] - score[second])
    target = jaxrank.numpyro_model(
        Comparisons(np.where(won, first, second), np.where(won, second, first)), BTL()
    )

    def model():
        target.observe(target.sample_scores(numpyro.sample("a", dist.Normal(0, 2)) * length))

    sites, diverged = sample_chain(jax.random.key(0), jax.tree_util.Partial(model), 300, 600)
    assert not diverged.any()
    assert sites["a"].std() < 0.1
    assert abs(sites["a"].mean() - 0.8) < 3 * sites["a"].std()
