"""What every model provides to the core: a pytree, block conversion and traceable results."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import gammaincinv, ndtr

from jaxrank.blocks import expand_pairs
from jaxrank.errors import DataError
from jaxrank.models import BTL, MODELS, RBTL, BayesRank, Mallows, Median, PlackettLuce, RankAverage
from jaxrank.models.pairwise import PairwiseModel
from jaxrank.numerics.quadrature import compute_gamma_nodes
from jaxrank.types import Marks, Orders, Pairs

ORDERS = Orders(np.array([[0, 1, 2], [3, 2, 0]]), np.array([1, 0]))
PAIRS = Pairs(np.array([0, 1]), np.array([1, 2]))
DRAWS = PAIRS._replace(tie=np.array([True, False]))
MARKS = Marks(np.array([0, 1]), np.array([3.0, 4.0]))


@dataclass(frozen=True)
class Linked(PairwiseModel):
    link: Callable = jax.nn.log_sigmoid
    slope: float | None = None
    label: str = "logit"

    def log_win(self, gap, skill):
        return self.link((1 + self.slope) * gap)


@pytest.mark.parametrize("model_class", [*MODELS.values(), Linked])
def test_model_round_trips_as_a_pytree(model_class):
    model = model_class()
    leaves, structure = jax.tree.flatten(model)
    assert all(isinstance(leaf, float) for leaf in leaves)
    assert jax.tree.unflatten(structure, leaves) == model
    assert model.has_traceable_sample
    assert model.choose_method() in model.methods


def test_only_finite_numbers_are_leaves():
    assert jax.tree.leaves(Linked(math.inf, slope=2)) == [2.0]
    assert jax.tree.leaves(Mallows(reliability=True, eta=3.0)) == [3.0]


def test_changing_a_number_does_not_retrace():
    @jax.jit
    @chex.assert_max_traces(n=1)
    def compute_alpha(model):
        return model.compute_noise_prior(np.array([False, True]))[0]

    np.testing.assert_array_equal(compute_alpha(BayesRank(1, alpha=3)), [3, 20])
    np.testing.assert_array_equal(compute_alpha(BayesRank(2.5, alpha=4.0)), [4, 20])


def test_bayesrank_can_be_built_inside_or_outside_vmap():
    def sample_scores(model):
        return model.sample(jax.random.key(0), ORDERS.item, ORDERS.grader, 4, 2).score

    prior_sd = jnp.array([0.5, 2.0])
    expected = prior_sd[:, None] * sample_scores(BayesRank())
    inside = jax.vmap(lambda sd: sample_scores(BayesRank(sd)))(prior_sd)
    outside = jax.vmap(sample_scores)(BayesRank(prior_sd, jnp.full(2, 5.0), jnp.full(2, 5.0)))
    np.testing.assert_allclose([inside, outside], [expected, expected], rtol=1e-6)
    with pytest.raises(DataError, match="prior_sd must lie between"):
        BayesRank(jnp.array([1.0, -1.0]))


def test_subclass_of_a_built_in_model_is_not_assumed_traceable():
    assert not type("Custom", (BayesRank,), {}).has_traceable_sample
    assert type("Custom", (Linked,), {}).has_traceable_sample


def test_replace_settings_copies_without_validation():
    model = BTL(1.0)
    assert model.replace_settings(prior_sd=0.0).prior_sd == 0
    assert model.prior_sd == 1


@pytest.mark.parametrize("model", [BTL(), RBTL(), Linked()], ids=type)
def test_pair_models_expand_rankings(model):
    pairs = jax.jit(model.convert_block)(ORDERS)
    chex.assert_trees_all_equal(pairs, expand_pairs(ORDERS, discount=True))
    assert PlackettLuce().convert_block(ORDERS) is ORDERS


@pytest.mark.parametrize(
    ("model", "block", "message"),
    [
        *((model, MARKS, "Marks") for model in (BTL(), PlackettLuce(), Mallows(), RankAverage())),
        (Linked(), DRAWS, "draw"),
        (Mallows(), DRAWS, "draw"),
        (Median(), PAIRS, "RankAverage"),
    ],
)
def test_unsupported_block_raises(model, block, message):
    with pytest.raises(DataError, match=message):
        model.convert_block(block)


def test_params_and_reliability_can_be_traced():
    def summarize(a):
        shared = {"a": a, "log_prior_sd": jnp.log(2.0), "log_tie": 0.0}
        return RBTL().compute_params(shared), RBTL().compute_reliability(jnp.ones(1), 0.3, shared)

    params, reliability = jax.jit(jax.vmap(summarize))(jnp.array([0.0, -0.5]))
    np.testing.assert_allclose(params["malicious_share"], [0, ndtr(-1)], rtol=1e-6)
    np.testing.assert_allclose(reliability[:, 0], [1, 0.5], rtol=1e-6)


@pytest.mark.parametrize("shape", [0.1, 1.0, 5.0, 1e3, 1e6])
def test_gamma_nodes_are_midpoint_quantiles(shape):
    expected = gammaincinv(shape, (np.arange(32) + 0.5) / 32) / shape
    np.testing.assert_allclose(compute_gamma_nodes(shape, 32), expected, rtol=1e-4)
