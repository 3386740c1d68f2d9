"""The Mallows search as an inference method on padded blocks."""

import jax
import numpy as np
import pytest

from jaxrank.inference import consensus
from jaxrank.inference.consensus import ConsensusSearch
from jaxrank.models import Mallows
from jaxrank.protocols import InferenceMethod
from jaxrank.types import Dataset, Orders, Pairs

ORDERS = Orders(
    item=np.array([[0, 1, 2, 3], [1, 2, 3, 0], [4, 4, 4, 4]]),
    grader=np.array([0, 1, 0]),
    weight=np.float32([2, 1, 0]),
    length=np.array([4, 3, 4]),
    level=np.array([[0, 1, 2, 3], [0, 1, 1, 2], [0, 1, 2, 3]]),
)
PAIRS = Pairs(np.array([3, 4]), np.array([0, 0]), np.array([2, 0]), np.float32([1, 0]))


def run_search(model, dataset, max_steps=50):
    method = ConsensusSearch(max_steps)
    assert isinstance(method, InferenceMethod)
    state = method.init_state(model, dataset, jax.random.key(0), None)
    return method.build_estimate(model, dataset, method.update_state(model, dataset, state))


@pytest.mark.parametrize("chunk_pair_count", [1, 1000])
def test_search_ignores_padding_under_jit(chunk_pair_count, monkeypatch):
    monkeypatch.setattr(consensus, "_CHUNK_PAIR_COUNT", chunk_pair_count)
    summary = jax.jit(run_search)(Mallows(), Dataset((ORDERS, PAIRS), 5, 4))
    np.testing.assert_array_equal(summary.score, [7 / 8, 5 / 8, 3 / 8, 1 / 8, 1 / 2])
    assert summary.converged
    assert summary.reliability is None
    assert summary.diagnostics["inverted_share"] == pytest.approx(1 / 15)


def test_search_under_vmap_matches_separate_calls():
    def run_with_weight(weight):
        dataset = Dataset((ORDERS, PAIRS._replace(weight=weight)), 5, 4)
        return run_search(Mallows(reliability=True, eta=1.5), dataset)

    weights = np.float32([[1, 0], [20, 1]])
    batched = jax.jit(jax.vmap(run_with_weight))(weights)
    for index, weight in enumerate(weights):
        summary = run_with_weight(weight)
        np.testing.assert_array_equal(batched.score[index], summary.score)
        np.testing.assert_array_equal(batched.reliability[index], summary.reliability)
    assert batched.reliability[0, 2] < batched.reliability[0, 3] == pytest.approx(1.5)


def test_dataset_of_only_padding_gives_central_scores():
    dataset = Dataset((PAIRS._replace(weight=np.zeros(2)),), 5, 4)
    np.testing.assert_array_equal(run_search(Mallows(reliability=True), dataset).score, 0.5)


def test_step_limit_is_reported():
    assert not run_search(Mallows(reliability=True), Dataset((ORDERS,), 5, 4), 0).converged
