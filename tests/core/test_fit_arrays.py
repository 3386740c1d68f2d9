"""`fit_arrays` agrees with `fit`, composes with JAX's transformations and validates its input."""

from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrank
from jaxrank import (
    BTL,
    RBTL,
    BayesRank,
    Comparisons,
    DataError,
    Mallows,
    Median,
    PlackettLuce,
    RankAverage,
    Rankings,
    ScoreMallows,
    Scores,
)
from jaxrank.arrays import NUTS, Estimate, Gibbs, Marks, Orders, Pairs, fit_arrays, pack_pairs
from jaxrank.models import MODELS
from tests.core.datasets import (
    ITEM_COUNT,
    assert_estimates_close,
    simulate_marks,
    simulate_orders,
    simulate_pairs,
    stack_trees,
)
from tests.reference.btl import compute_btl_maximum

PAIRS, ORDERS, MARKS = simulate_pairs(), simulate_orders(), simulate_marks()
BLOCKS = {"pairs": PAIRS, "orders": ORDERS, "marks": MARKS}
FAST_CASES = [
    (BTL(1.0), "map", "pairs"),
    (BayesRank(), "ep", "orders"),
    (RankAverage(), "rule", "orders"),
    (Median(), "rule", "marks"),
]
SLOW_CASES = [
    (BTL(), "map", "pairs"),
    (BTL(), "vi", "orders"),
    (BayesRank(), "ep", "pairs"),
    (BayesRank(), "ep", "marks"),
    (RBTL(), "map", "pairs"),
    (RBTL(), "vi", "pairs"),
    (PlackettLuce(1.0), "map", "orders"),
    (PlackettLuce(reliability=True), "vi", "orders"),
    (ScoreMallows(1.0), "map", "orders"),
    (ScoreMallows(), "vi", "orders"),
    (Mallows(), "map", "orders"),
    (Mallows(reliability=True), "map", "orders"),
]

fit_class = partial(fit_arrays, n_items=ITEM_COUNT, n_graders=ITEM_COUNT)


def convert_to_data(block):
    if isinstance(block, Pairs):
        return Comparisons.from_indices(block.winner, block.loser, block.grader, ITEM_COUNT)
    if isinstance(block, Orders):
        return Rankings.from_indices(block.item, block.grader, ITEM_COUNT)
    return Scores.from_indices(block.item, block.value, block.grader, ITEM_COUNT)


def convert_to_estimate(fit):
    columns = fit.score, fit.sd, fit.rank, *fit.rank_interval(), fit.reliability
    return Estimate(*columns, fit.converged, fit.judgements, fit.params, fit.diagnostics)


def test_cases_cover_every_model_and_deterministic_method():
    expected = {(model, method) for model in MODELS.values() for method in model.methods}
    covered = {(type(model), method) for model, method, _ in FAST_CASES + SLOW_CASES}
    assert {method for _, method in expected - covered} == {"gibbs", "nuts"}


@pytest.mark.parametrize(
    ("model", "method", "kind"),
    [*FAST_CASES, *(pytest.param(*case, marks=pytest.mark.slow) for case in SLOW_CASES)],
    ids=str,
)
def test_fit_arrays_equals_fit(model, method, kind):
    estimate = fit_class(model, BLOCKS[kind], method=method)
    expected = jaxrank.fit(convert_to_data(BLOCKS[kind]), model, method)
    assert estimate.converged
    assert_estimates_close(estimate, convert_to_estimate(expected))


def test_padding_rows_and_unjudged_items_change_nothing():
    estimate = fit_arrays(BTL(1.0), pack_pairs(convert_to_data(PAIRS)), 128)
    expected = fit_class(BTL(1.0), PAIRS)
    np.testing.assert_allclose(estimate.score[:ITEM_COUNT], expected.score, atol=1e-4)
    np.testing.assert_allclose(estimate.sd[:ITEM_COUNT], expected.sd, atol=1e-4)
    for name in ("rank", "rank_low", "rank_high"):
        assert np.isnan(getattr(estimate, name)[ITEM_COUNT:]).all()
    assert not estimate.score[ITEM_COUNT:].any()
    assert not estimate.judgements[ITEM_COUNT:].any()


def test_jit_does_not_retrace_for_a_new_setting_or_class_size():
    @jax.jit
    @chex.assert_max_traces(n=1)
    def fit_padded(model, block, level):
        return fit_arrays(model, block, 128, level=level)

    for item_count, prior_sd, level in ((20, 1, 0.9), (25, 2.0, 0.5)):
        data = Comparisons.from_indices(*simulate_pairs(0, item_count)[:2], n_items=item_count)
        estimate = fit_padded(BTL(prior_sd), pack_pairs(data), level)
        expected, _ = compute_btl_maximum(data.winner, data.loser, item_count, prior_sd)
        assert estimate.converged
        np.testing.assert_allclose(estimate.score[:item_count], expected, atol=2e-4)


@pytest.mark.parametrize(
    ("model", "simulate_block"),
    [
        (BTL(1.0), simulate_pairs),
        pytest.param(BayesRank(), simulate_orders, marks=pytest.mark.slow),
    ],
    ids=["btl", "bayesrank"],
)
def test_vmap_over_data_equals_separate_calls(model, simulate_block):
    blocks, fit_block = [simulate_block(seed) for seed in range(3)], partial(fit_class, model)
    estimates = jax.jit(jax.vmap(fit_block))(stack_trees(blocks))
    assert estimates.converged.all()
    assert_estimates_close(estimates, stack_trees(map(fit_block, blocks)))


@pytest.mark.slow
def test_vmap_over_prior_sd_equals_separate_calls():
    def fit_with_prior(prior_sd):
        return fit_class(BayesRank(prior_sd), ORDERS)

    values = [0.5, 1.0, 2.0]
    estimates = jax.vmap(fit_with_prior)(jnp.array(values))
    assert estimates.converged.all()
    assert_estimates_close(estimates, stack_trees(map(fit_with_prior, values)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "sampler", "block"),
    [(BayesRank(1.0), Gibbs(draws=2000), ORDERS), (BTL(1.0), NUTS(), PAIRS)],
    ids=["gibbs", "nuts"],
)
def test_sampler_instance_agrees_with_the_deterministic_method(model, sampler, block):
    sample = jax.jit(lambda key: fit_class(model, block, method=sampler, key=key))
    estimate, expected = sample(jax.random.key(0)), fit_class(model, block)
    assert estimate.converged
    assert np.sqrt(np.mean(np.square((estimate.score - expected.score) / expected.sd))) < 0.15
    assert np.mean(estimate.sd / expected.sd) == pytest.approx(1, abs=0.1)
    assert np.all((estimate.rank_low <= estimate.rank) & (estimate.rank <= estimate.rank_high))
    np.testing.assert_array_equal(sample(jax.random.key(0)).score, estimate.score)
    assert not np.array_equal(sample(jax.random.key(1)).score, estimate.score)


def test_score_gradient_matches_finite_differences_in_the_callers_rows():
    winner, loser, dropped_row = PAIRS.winner, PAIRS.loser.copy(), 3
    loser[dropped_row] = winner[dropped_row]
    block = pack_pairs(Comparisons.from_indices(winner, loser, n_items=ITEM_COUNT))
    is_real = block.row >= 0
    assert dropped_row not in block.row

    def compute_score(weight, prior_sd):
        return fit_arrays(BTL(prior_sd), block._replace(weight=weight), ITEM_COUNT).score[5]

    def compute_reference_score(weight, prior_sd=1.0):
        return compute_btl_maximum(winner, loser, ITEM_COUNT, prior_sd, weight)[0][5]

    by_weight, by_prior_sd = jax.jit(jax.grad(compute_score, (0, 1)))(block.weight, 1.0)
    by_input_row = np.zeros(len(winner))
    by_input_row[block.row[is_real]] = np.asarray(by_weight)[is_real]
    expected = [
        (compute_reference_score(1 + step) - compute_reference_score(1 - step)) / 2e-2
        for step in 1e-2 * np.eye(len(winner))
    ]
    np.testing.assert_allclose(by_input_row, expected, atol=3e-4)
    difference = compute_reference_score(1, 1.001) - compute_reference_score(1, 0.999)
    assert by_prior_sd == pytest.approx(difference / 2e-3, abs=3e-4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"n_items": ITEM_COUNT - 1}, "index 23 is out of range for n_items=23"),
        ({"judgements": PAIRS._replace(loser=PAIRS.loser - 1)}, "'loser': index -1"),
        ({"judgements": ORDERS._replace(item=ORDERS.item + 1)}, "'item': index 24"),
        ({"model": BayesRank(), "n_graders": 5}, "grader index 23 is out of range"),
        ({"model": RBTL(), "judgements": PAIRS._replace(grader=None)}, "grader column"),
        ({"judgements": [np.zeros(3)]}, "must be a Pairs, Orders or Marks"),
        ({"judgements": MARKS}, "cannot take Marks"),
        ({"model": BTL}, "an instance"),
        ({"method": "gibbs"}, "choose from auto, map, vi, nuts"),
        ({"level": 90}, "level must lie between"),
    ],
)
def test_invalid_argument_raises(arguments, message):
    with pytest.raises(DataError, match=message):
        fit_arrays(**{"model": BTL(1.0), "judgements": PAIRS, "n_items": ITEM_COUNT} | arguments)


@pytest.mark.parametrize(
    "block",
    [
        PAIRS._replace(loser=PAIRS.loser[1:]),
        PAIRS._replace(weight=np.ones((len(PAIRS.winner), 1))),
        Orders(ORDERS.item[:, 0]),
        ORDERS._replace(level=ORDERS.grader),
        Marks(MARKS.item, MARKS.value[1:]),
    ],
)
def test_inconsistent_shapes_raise(block):
    with pytest.raises(AssertionError, match="Chex"):
        fit_class(BayesRank(), block)


def test_traced_grader_column_requires_n_graders():
    with pytest.raises(DataError, match="pass n_graders"):
        jax.jit(lambda block: fit_arrays(BayesRank(), block, ITEM_COUNT))(PAIRS)


def test_traced_index_out_of_range_is_not_converged():
    @jax.jit
    def is_converged(index, weight):
        winner = jnp.asarray(PAIRS.winner).at[0].set(index)
        block = PAIRS._replace(winner=winner, weight=jnp.ones(len(winner)).at[0].set(weight))
        return fit_class(BTL(1.0), block).converged

    assert is_converged(int(PAIRS.winner[0]), 1.0)
    assert not is_converged(ITEM_COUNT, 1.0)
    assert not is_converged(-1, 1.0)
    assert is_converged(ITEM_COUNT, 0.0)


@pytest.mark.parametrize(
    ("winner", "loser", "has_maximum"),
    [
        ([0, 1, 2, 3, 0], [1, 2, 3, 0, 2], True),
        ([0, 1, 2, 3, 3], [1, 2, 0, 0, 1], False),
        ([0, 1, 2, 0, 1], [1, 2, 0, 3, 3], False),
        ([0, 1, 2, 3, 0], [1, 0, 3, 2, 1], False),
    ],
    ids=["strongly connected", "undefeated item", "winless item", "two components"],
)
def test_flat_prior_converges_only_if_a_maximum_exists(winner, loser, has_maximum):
    estimate = fit_arrays(BTL(np.inf), Pairs(np.array(winner), np.array(loser)), 4)
    assert bool(estimate.converged) == has_maximum
