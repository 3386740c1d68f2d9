"""The sds and rank intervals of `fit_arrays`, on both sides of the dense limit of 128 items."""

import jax
import numpy as np
import pytest
from scipy.stats import rankdata

from jaxrank import BTL, RBTL, BayesRank
from jaxrank.arrays import Orders, Pairs, fit_arrays
from tests.reference import graphs

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("graph_name", graphs.GRAPH_NAMES)
@pytest.mark.parametrize("item_count", [120, 600])
@pytest.mark.parametrize("slope", [0.0, 0.5], ids=["btl", "rbtl"])
def test_sd_matches_the_dense_inverse_at_the_maximum(slope, item_count, graph_name):
    columns, prior_sd = graphs.create_graph(graph_name, item_count), 2.0
    padding = 0, graphs.MAX_ROWS_PER_ITEM * item_count - len(columns[0])
    weight = np.ones(len(columns[0]), np.float32)
    block = Pairs(*(np.pad(column, padding) for column in (*columns, weight)))
    model = RBTL(prior_sd, a=slope) if slope else BTL(prior_sd)
    estimate = fit_arrays(model, block, item_count, method="map")
    hessians = graphs.compute_row_hessians(np.asarray(estimate.score, float), *columns, slope)
    expected = graphs.compute_centered_sd(*hessians, item_count, prior_sd)
    assert graphs.compute_rms_error(estimate.sd, expected) < 0.02


@pytest.mark.parametrize(("item_count", "trial_count"), [(60, 100), (600, 20)])
@pytest.mark.parametrize(
    ("model", "bundle_size", "round_count"),
    [(BTL(1.0), 2, 16), (BayesRank(1.0), 5, 5)],
    ids=["btl", "bayesrank"],
)
def test_rank_intervals_cover(model, bundle_size, round_count, item_count, trial_count):
    rng = np.random.default_rng(0)
    rounds = [rng.permutation(item_count) for _ in range(round_count)]
    bundles = np.concatenate(rounds).reshape(-1, bundle_size)
    grader = np.arange(len(bundles)) % item_count

    def run_trial(key):
        truth = model.sample(key, bundles, grader, item_count, item_count)
        return truth.score, fit_arrays(model, Orders(truth.orders, grader), item_count, item_count)

    keys = jax.random.split(jax.random.key(0), trial_count)
    score, estimate = jax.device_get(jax.lax.map(run_trial, keys))
    rank = rankdata(-score, axis=1)
    assert estimate.converged.all()
    assert 0.87 <= np.mean((estimate.rank_low <= rank) & (rank <= estimate.rank_high)) <= 0.94
