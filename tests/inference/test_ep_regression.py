"""BayesRank with covariates and anchors, against a float64 probit regression and the truth."""

import jax
import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize
from scipy.special import log_ndtr

import jaxrank
from jaxrank import BayesRank, Comparisons, DataError, Scores
from jaxrank.arrays import Orders, fit_arrays
from tests.reference.regression import build_pair_matrix

ITEM_COUNT, ROW_COUNT, PRIOR_SD = 30, 2000, 2.5
RNG = np.random.default_rng(0)
YEAR, LENGTH = np.arange(ITEM_COUNT) % 2, RNG.normal(size=ITEM_COUNT)
SCORE = RNG.normal(size=ITEM_COUNT) + YEAR


def sample_pairs(rng, row_count, grader_count=1, effect_sd=0):
    """Return winners, losers, graders, and the winner's advantage in length and in position."""
    left = rng.integers(ITEM_COUNT, size=row_count)
    right = (left + rng.integers(1, ITEM_COUNT, size=row_count)) % ITEM_COUNT
    grader = np.arange(row_count) % grader_count
    utility = SCORE + effect_sd * rng.normal(size=(grader_count, ITEM_COUNT))
    covariates = np.column_stack([LENGTH[left] - LENGTH[right], np.ones(row_count)])
    difference = utility[grader, left] - utility[grader, right] + covariates @ (0.5, 0.6)
    left_wins = rng.normal(difference, np.sqrt(2)) > 0
    winner, loser = np.where(left_wins, [left, right], [right, left])
    return winner, loser, grader, np.where(left_wins[:, None], covariates, -covariates)


def fit_probit(matrix, offset, precision):
    """Return the mode and the Laplace covariance, for a noise variance of 1 in each item."""
    matrix, offset = matrix / np.sqrt(2), offset / np.sqrt(2)

    def compute_terms(values):
        margin = matrix @ values + offset
        return margin, np.exp(-0.5 * margin**2 - log_ndtr(margin)) / np.sqrt(2 * np.pi)

    def compute_loss(values):
        margin, ratio = compute_terms(values)
        loss = 0.5 * precision @ values**2 - log_ndtr(margin).sum()
        return loss, precision * values - ratio @ matrix

    mode = minimize(compute_loss, np.zeros(len(precision)), jac=True).x
    margin, ratio = compute_terms(mode)
    return mode, np.linalg.inv(matrix.T * ratio * (ratio + margin) @ matrix + np.diag(precision))


@pytest.mark.parametrize("anchors", [None, {0: 3.0, 1: 4.5, 2: 3.5}])
def test_fit_matches_probit_regression(anchors):
    """Length belongs to the items, so only the prior separates it from their scores."""
    winner, loser, _, covariates = sample_pairs(np.random.default_rng(1), ROW_COUNT)
    columns = {"covariates": {"length": covariates[:, 0]}, "winner_first": covariates[:, 1] > 0}
    options = {"item_covariates": pd.DataFrame({"year": YEAR}), "anchors": anchors}
    fit = jaxrank.fit(Comparisons(winner, loser, **columns), BayesRank(1.0), **options)

    # The unknowns are the items' residuals, the three coefficients and the free items' level.
    is_free, fixed = np.arange(ITEM_COUNT) >= len(anchors or ()), np.zeros(ITEM_COUNT)
    if anchors:
        fixed[~is_free], fixed[is_free] = [*anchors.values()], np.mean([*anchors.values()])
    level = np.full(ITEM_COUNT, bool(anchors))
    parts = np.eye(ITEM_COUNT), np.zeros((ITEM_COUNT, 2)), YEAR - YEAR[is_free].mean(), level
    transform = is_free[:, None] * np.column_stack(parts)
    pair_matrix = build_pair_matrix(winner, loser, ITEM_COUNT)
    matrix = pair_matrix @ transform
    matrix[:, -4:-2] = covariates
    scale = np.array([*np.sqrt(np.square(covariates).mean(0)), YEAR[is_free].std(), 1])
    precision = np.append(np.ones(ITEM_COUNT), (scale / PRIOR_SD) ** 2)
    mode, covariance = fit_probit(matrix, pair_matrix @ fixed, precision)
    assert fit.converged
    assert fit.coefficients.index.tolist() == ["length", "position", "year"]
    np.testing.assert_allclose(fit.coefficients.estimate, mode[-4:-1], rtol=0.03, atol=0.01)
    np.testing.assert_allclose(fit.coefficients.sd, covariance.diagonal()[-4:-1] ** 0.5, rtol=0.05)
    np.testing.assert_allclose(fit.score, fixed + transform @ mode, atol=0.06)
    transform -= 0 if anchors else transform.mean(0)
    np.testing.assert_allclose(fit.sd, np.diag(transform @ covariance @ transform.T) ** 0.5, 0.05)


@pytest.mark.slow
def test_position_effect_is_calibrated_where_graders_repeat():
    errors = []
    for seed in range(40):
        winner, loser, grader, covariates = sample_pairs(np.random.default_rng(seed), 1000, 4, 1)
        data = Comparisons(winner, loser, grader, winner_first=covariates[:, 1] > 0)
        fit = jaxrank.fit(data, BayesRank(alpha=1000, beta=1000))
        # The model's unit is the sd of a grader's effect and noise together.
        unit = np.sqrt(1 - fit.params["item_effect_share"])
        estimate, sd = fit.coefficients.loc["position"]
        errors.append((estimate - 0.6 * unit) / sd)
    assert 0.7 < np.sqrt(np.mean(np.square(errors))) < 1.3


@pytest.mark.slow
def test_coefficient_intervals_are_calibrated_with_a_learned_scale():
    rng, item_count, class_count = np.random.default_rng(0), 60, 500
    shape, coefficients = (class_count, item_count, 5), np.array([0.4, 0.8])
    item_covariate, covariate = rng.normal(size=shape[:2]), rng.normal(size=shape)
    score = rng.normal(coefficients[1] * item_covariate)
    bundles = rng.random((*shape[:2], item_count)).argsort(2)[..., :5]
    noise_sd = rng.gamma(5, 1 / 5, (*shape[:2], 1)) ** -0.5
    utility = np.take_along_axis(score[:, None], bundles, 2) + coefficients[0] * covariate
    order = np.argsort(-rng.normal(utility, noise_sd), 2)

    @jax.vmap
    def fit_class(item, covariate, item_covariate):
        block = Orders(item, np.arange(item_count), covariates=covariate[..., None])
        model, options = BayesRank(item_effects=False), {"item_covariates": item_covariate[:, None]}
        estimate = fit_arrays(model, block, item_count, item_count, **options)
        return estimate.coefficients, estimate.coefficient_sd, estimate.converged

    columns = (np.take_along_axis(x, order, 2) for x in (bundles, covariate))
    estimate, sd, converged = jax.jit(fit_class)(*columns, item_covariate)
    coverage = np.mean(np.abs(estimate - coefficients) < 1.645 * sd, axis=0)
    assert converged.all()
    assert ((coverage > 0.87) & (coverage < 0.94)).all(), coverage


def test_marks_take_item_covariates_and_refuse_anchors():
    rng = np.random.default_rng(0)
    item = np.arange(4 * ITEM_COUNT) % ITEM_COUNT
    data = Scores(item, rng.normal(60 + 10 * SCORE[item], 5), rng.permutation(item))
    fit = jaxrank.fit(data, item_covariates=pd.DataFrame({"year": YEAR}))
    estimate, sd = fit.coefficients.loc["year"] * fit.params["mark_scale"]
    assert estimate == pytest.approx(10 * np.polyfit(YEAR, SCORE, 1)[0], abs=2)
    assert sd == pytest.approx(2 * 10 / np.sqrt(ITEM_COUNT), rel=0.4)
    with pytest.raises(DataError, match="staff marks"):
        jaxrank.fit(data, anchors={0: 1.0})
    comparisons = Comparisons(item, np.roll(item, 1), item % 7 + 100)
    with pytest.raises(DataError, match="each set the scale"):
        jaxrank.fit([comparisons, Scores([0], [5], ["tutor"])], staff="tutor", anchors={1: 1.0})


@pytest.mark.parametrize("grader_count", [None, 250])
def test_sandwich_matches_the_posterior_of_a_correct_model(grader_count):
    sample = sample_pairs(
        np.random.default_rng(2), ROW_COUNT, grader_count or 1, bool(grader_count)
    )
    winner, loser, grader, covariates = sample
    columns = {"covariates": {"noise": np.cos(np.arange(ROW_COUNT))}}
    data = Comparisons(
        winner,
        loser,
        grader + 100 if grader_count else None,
        winner_first=covariates[:, 1] > 0,
        **columns,
    )
    fit = jaxrank.fit(data, BayesRank(1.0))
    for cluster in (None, "grader")[: 1 + bool(grader_count)]:
        low, high = fit.score_interval(0.9, "sandwich", cluster=cluster)
        ratio = (high - low) / (2 * 1.645) / fit.sd
        # The sandwich omits the prior's share of the variance, which is a few percent here.
        assert 0.9 < ratio.mean() < 1.05
        assert ratio.std() < 0.12
