"""Graders who see an item more than once, learned dispersion, and weights in EP."""

from collections import Counter

import jax
import numpy as np
import pytest
from scipy.optimize import brentq
from scipy.special import ndtr, ndtri

import jaxrank
from benchmarks.item_effects import MODELS, measure_half_agreement
from jaxrank import BayesRank, Comparisons, Fit, Rankings, fit
from jaxrank.arrays import fit_arrays
from jaxrank.evaluation import cross_validate, prediction_errors
from jaxrank.inference.ep.effects import eliminate_cells
from jaxrank.inference.repeats import find_cells, find_repeat_graders, reserve_cells
from jaxrank.types import Dataset, Edges, Marks, Orders, Pairs


def simulate_pairs(item_count, grader_count, row_count, share, seed, alpha=5.0):
    """Return winners, losers, graders and true scores. `share` of the noise is persistent."""
    rng = np.random.default_rng(seed)
    score, noise = rng.normal(size=item_count), rng.gamma(alpha, 1 / alpha, grader_count) ** -0.5
    grader, first = np.arange(row_count) % grader_count, rng.integers(item_count, size=row_count)
    second = (first + rng.integers(1, item_count, row_count)) % item_count
    effect = share**0.5 * rng.normal(size=(grader_count, item_count))
    error = effect[grader, first] - effect[grader, second]
    error += (2 - 2 * share) ** 0.5 * rng.normal(size=row_count)
    is_won = score[first] - score[second] + noise[grader] * error > 0
    return np.where(is_won, first, second), np.where(is_won, second, first), grader, score


def build_cells(*blocks, n_items=30, n_graders=30):
    dataset = Dataset(blocks, n_items, n_graders)
    dataset = reserve_cells(dataset, *find_repeat_graders(dataset))
    return jax.device_get(jax.jit(find_cells)(dataset))


def test_cells_match_a_count_of_views():
    rng = np.random.default_rng(0)
    pairs = Pairs(*simulate_pairs(30, 30, 60, 0, 0)[:3], weight=rng.choice([0.0, 1.0, 2.0], 60))
    orders = Orders(rng.random((10, 30)).argsort(1)[:, :4], np.arange(10), np.full(10, 3.0))
    marks = Marks(pairs.winner[:5], np.ones(5), pairs.grader[:5])
    views = Counter()
    for winner, loser, grader, weight in zip(*pairs[:4], strict=True):
        views.update({(grader, winner): weight, (grader, loser): weight})
    views.update((grader, item) for grader, row in enumerate(orders.item) for item in row)
    views = +views
    views.update(key for key in zip(marks.grader, marks.item, strict=True) if key in views)
    repeating = {grader for (grader, _), count in views.items() if count > 1}
    expected = {key: count for key, count in views.items() if key[0] in repeating}

    cells = build_cells(pairs, orders, marks)
    columns = zip(cells.grader, cells.item, cells.view_count, strict=True)
    assert {(grader, item): count for grader, item, count in columns if count} == expected
    assert 0 < len(repeating) < 30
    has_cell = cells.entry_cells[0][1] >= 0
    np.testing.assert_array_equal(
        has_cell, np.isin(pairs.grader, [*repeating]) & (pairs.weight > 0)
    )
    np.testing.assert_array_equal(
        cells.item[cells.entry_cells[0][1]][has_cell], pairs.loser[has_cell]
    )


@pytest.mark.parametrize("effect_variance", [0.3, 3.0])
@pytest.mark.parametrize("grader_count", [3, 10, 30])
def test_eliminated_cells_give_the_sds_of_the_exact_schur_complement(grader_count, effect_variance):
    cells = build_cells(Pairs(*simulate_pairs(30, grader_count, 400, 0, 0)[:3]))
    (first, second), cell_count = cells.entry_cells[0] + 30, len(cells.item)
    rows = Edges(first, second, np.where(cells.entry_cells[0][0] >= 0, np.float32(0.5), 0))

    def compute_sds(edge_lists, node_count):
        precision = np.diag(np.where(np.arange(node_count) < 30, 1.0, 0))
        for one, other, weight in jax.device_get(edge_lists):
            for row, column in ((one, other), (other, one)):
                np.add.at(precision, (row, row), weight)
                np.add.at(precision, (row, column), -weight)
        covariance = np.linalg.inv(precision)[:30, :30]
        return np.sqrt(covariance.diagonal() - covariance.mean())

    stars = Edges(cells.item, 30 + np.arange(cell_count), np.full(cell_count, 1 / effect_variance))
    variance = np.full(cell_count, effect_variance, np.float32)
    eliminated = jax.jit(eliminate_cells, static_argnums=3)(cells, variance, [rows], 30)
    np.testing.assert_allclose(
        compute_sds(eliminated, 30), compute_sds([rows, stars], 30 + cell_count), rtol=0.05
    )


def test_share_is_learned_and_widens_the_sds():
    independent, persistent = (
        Comparisons(*simulate_pairs(12, 30, 1000, share, 0)[:3]) for share in (0, 0.7)
    )
    assert fit(independent).params["item_effect_share"] < 0.15
    result = fit(persistent)
    assert result.params["item_effect_share"] == pytest.approx(0.7, abs=0.15)
    assert result.sd.mean() > 1.2 * fit(persistent, MODELS["paper"]).sd.mean()


def test_effects_predict_a_known_grader_and_are_saved(tmp_path):
    columns = simulate_pairs(12, 30, 2000, 0.7, 0)[:3]
    train, test = (
        Comparisons(*(x[rows] for x in columns)) for rows in (np.s_[:1000], np.s_[1000:])
    )
    result = fit(train)
    loss = prediction_errors(result, test)["log_loss"]
    assert loss < prediction_errors(fit(train, MODELS["paper"]), test)["log_loss"] - 0.05
    result.save(tmp_path / "fit.npz")
    assert prediction_errors(Fit.load(tmp_path / "fit.npz"), test)["log_loss"] == pytest.approx(
        loss
    )


def test_traced_rows_get_the_effects_only_if_they_repeat():
    repeated = Pairs(*simulate_pairs(12, 30, 1000, 0.7, 0)[:3], np.ones(1000))
    single = repeated._replace(weight=1.0 * (np.arange(1000) < 30))
    blocks = jax.tree.map(lambda *x: np.stack(x), repeated, single)
    estimate = jax.jit(jax.vmap(lambda block: fit_arrays(BayesRank(), block, 12, 30)))(blocks)
    assert np.isnan(estimate.params["item_effect_share"][1])
    for index, block in enumerate([repeated, single]):
        result = fit(Comparisons(*block[:3], weight=block.weight))
        np.testing.assert_allclose(estimate.score[index], result.score, atol=2e-3)
        np.testing.assert_allclose(estimate.sd[index], result.sd, rtol=0.01)


def test_rankings_that_follow_the_graders_own_marks_add_little_certainty():
    rng = np.random.default_rng(1)
    score, bundles = rng.normal(size=40), rng.random((40, 40)).argsort(1)[:, :4]
    perceived = rng.normal(score[bundles], 0.7)
    marks = jaxrank.Scores(
        bundles.ravel(), np.rint(60 + 10 * perceived).ravel(), np.arange(160) // 4
    )
    rankings = Rankings(np.take_along_axis(bundles, np.argsort(-perceived), 1), np.arange(40))
    alone, both = fit(marks), fit([marks, rankings])
    assert both.converged
    assert both.params["item_effect_share"] > 0.8
    widths = [np.mean(np.diff(x.rank_interval(), axis=0)) for x in (alone, both)]
    assert widths[1] > 0.9 * widths[0]


def test_alpha_is_learned_unless_it_is_given():
    data = {a: Comparisons(*simulate_pairs(100, 100, 8000, 0, 0, a)[:3]) for a in (1.5, 50)}
    model = BayesRank(item_effects=False)
    assert fit(data[1.5], model).params["alpha"] == pytest.approx(1.5, rel=0.4)
    assert fit(data[50], model).params["alpha"] > 12
    params = fit(data[50], BayesRank(alpha=3, item_effects=False)).params
    assert (params["alpha"], params["beta"]) == (3, 5)


@pytest.mark.parametrize("kind", ["pairs", "anonymous pairs", "rankings"])
def test_copies_at_a_fraction_of_the_weight_equal_the_row(kind):
    winner, loser, grader, _ = simulate_pairs(20, 10, 30, 0, 0)
    orders = np.random.default_rng(0).random((30, 20)).argsort(1)[:, :4]

    def fit_copies(count):
        rows = np.arange(30).repeat(count)
        graders = None if kind == "anonymous pairs" else grader[rows]
        weight = (1 + rows % 2) / count
        if kind == "rankings":
            return fit(Rankings(orders[rows], graders, weight=weight))
        return fit(Comparisons(winner[rows], loser[rows], graders, weight=weight))

    whole, quarters = fit_copies(1), fit_copies(4)
    assert quarters.params == pytest.approx(whole.params, rel=2e-3)
    np.testing.assert_allclose(quarters.score, whole.score, atol=2e-3)
    np.testing.assert_allclose(quarters.sd, whole.sd, atol=2e-3)


@pytest.mark.parametrize("weight", [1e4, 1e6, 1e8])
def test_light_rows_beside_heavy_ones_give_the_right_differences(weight):
    weights = [7 * weight, 3 * weight, 7 * weight, 3 * weight, 3]
    result = fit(Comparisons([0, 1, 2, 3, 0], [1, 0, 3, 2, 2], weight=weights), BayesRank(1))
    shift = brentq(
        lambda x: 3 * np.exp(-(x**2) / 4) / (4 * np.pi) ** 0.5 / ndtr(x / 2**0.5) - x, 0, 3
    )
    within = 2**0.5 * ndtri(0.7)
    expected = (shift * np.array([1, 1, -1, -1]) + within * np.array([1, -1, 1, -1])) / 2
    assert result.converged
    np.testing.assert_allclose(result.score, expected, atol=0.03)


def test_heavy_one_sided_rows_give_plausible_scores():
    pairs = [
        "ab",
        "ac",
        "ad",
        "ae",
        "fa",
        "cb",
        "bd",
        "be",
        "bf",
        "dc",
        "ec",
        "cf",
        "ed",
        "df",
        "ef",
    ]
    columns = [pair[0] for pair in pairs], [pair[1] for pair in pairs], [*"uvwxyz" * 3][:15]
    result = fit(Comparisons(*columns, weight=[1000] * 15))
    assert result.converged
    assert result.items[result.order[0]] == "a"
    assert np.abs(result.score).max() < 5


@pytest.mark.slow
@pytest.mark.parametrize("share", [0, 0.6])
@pytest.mark.parametrize(("item_count", "grader_count"), [(12, 30), (100, 10), (100, 100)])
def test_score_intervals_cover(item_count, grader_count, share):
    covered = []
    for seed in range(60):
        *columns, score = simulate_pairs(item_count, grader_count, 1000, share, seed)
        result = fit(Comparisons.from_indices(*columns, item_count))
        error = result.score - result.score.mean() - (score - score.mean())
        covered.append(np.abs(error) < ndtri(0.95) * result.sd)
    assert 0.87 <= np.mean(covered) <= 0.94


@pytest.mark.slow
def test_halves_of_real_judges_agree_and_held_out_loss_falls(real_data):
    agreements = []
    for path in sorted((real_data / "repeat-judges").glob("*.csv")):
        data = jaxrank.read(path)
        agreements.append(measure_half_agreement(data, BayesRank(), 30))
        default, paper = cross_validate(data, list(MODELS.values()), folds=2).log_loss
        assert default < paper
    assert 0.85 <= np.mean(agreements) <= 0.96
