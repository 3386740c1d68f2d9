"""Covariates, position effects and anchors, against float64 regressions."""

import io
import math

import jax
import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logsumexp

import jaxrank
from jaxrank import BTL, RBTL, Comparisons, DataError, Fit, PlackettLuce, Rankings
from jaxrank.arrays import VI, Orders, Pairs, fit_arrays
from jaxrank.inference.regression import COEFFICIENT_PRIOR_SD
from jaxrank.numerics.reductions import use_exact_sums
from tests.reference.regression import build_pair_matrix, fit_logistic

ITEM_COUNT, ROW_COUNT = 40, 1000


def sample_pairs(rng, score, row_count=ROW_COUNT, confounding=1.0):
    """Return winners, losers and the winner's advantage in length and in position."""
    left = rng.integers(len(score), size=row_count)
    right = (left + rng.integers(1, len(score), size=row_count)) % len(score)
    # Longer work is better too, so that ignoring the scores would bias the coefficient.
    length = 50 * (rng.normal(size=row_count) + confounding * (score[left] - score[right]))
    covariates = np.column_stack([length, np.ones(row_count)])
    left_wins = rng.random(row_count) < expit(score[left] - score[right] + covariates @ (0.01, 0.9))
    winner, loser = np.where(left_wins, [left, right], [right, left])
    return winner, loser, np.where(left_wins[:, None], covariates, -covariates)


def compute_coefficient_precision(scale):
    return np.square(scale / COEFFICIENT_PRIOR_SD)


def compute_sd(transform, covariance):
    return np.sqrt(np.einsum("ij,jk,ik->i", transform, covariance, transform))


RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {"year": RNG.integers(2020, 2026, ITEM_COUNT), "section": RNG.choice([*"ABC"], ITEM_COUNT)}
)
SCORE = (RNG.normal(size=ITEM_COUNT) + (FRAME.section == "B") + 0.2 * (FRAME.year - 2022)).values
WINNER, LOSER, COVARIATES = sample_pairs(RNG, SCORE)
DATA = Comparisons(
    WINNER, LOSER, covariates={"length": COVARIATES[:, 0]}, winner_first=COVARIATES[:, 1] > 0
)
PAIR_MATRIX = build_pair_matrix(WINNER, LOSER, ITEM_COUNT)
JUDGEMENT_PRECISION = compute_coefficient_precision(np.sqrt(np.square(COVARIATES).mean(0)))


def test_maximum_likelihood_matches_logistic_regression():
    fit = jaxrank.fit(DATA, BTL(math.inf), position_effect=True)
    expected = fit_logistic(np.hstack([PAIR_MATRIX, COVARIATES]), np.zeros((ITEM_COUNT + 2,) * 2))
    sd = np.sqrt(expected.covariance.diagonal())
    assert fit.coefficients.index.tolist() == ["length", "position"]
    np.testing.assert_allclose(fit.coefficients.estimate, expected.estimate[-2:], rtol=1e-3)
    np.testing.assert_allclose(fit.coefficients.sd, sd[-2:], rtol=1e-3)
    np.testing.assert_allclose(fit.score, expected.estimate[:-2], atol=1e-3)
    np.testing.assert_allclose(fit.sd, sd[:-2], rtol=1e-3)


@pytest.mark.parametrize("padding_count", [1, 100], ids=["dense", "sparse"])
def test_item_covariates_and_anchors_match_logistic_regression(padding_count):
    """The reference's unknowns are the free residuals, the coefficients and the level."""
    anchors = {0: 3.0, 1: 1.5, 2: 4.0}
    frame = pd.concat([FRAME, FRAME.iloc[[5] * padding_count]], ignore_index=True)
    options = {"items": frame.index, "item_covariates": frame[::-1], "anchors": anchors}
    fit = jaxrank.fit(DATA, BTL(1.0), **options)

    is_free, fixed = np.arange(ITEM_COUNT) >= 3, np.zeros(ITEM_COUNT)
    fixed[:3], fixed[3:] = list(anchors.values()), np.mean(list(anchors.values()))
    columns = np.column_stack([FRAME.year, FRAME.section == "B", FRAME.section == "C"])
    columns = columns - columns[is_free].mean(0)
    parts = np.eye(ITEM_COUNT)[:, 3:], np.zeros((ITEM_COUNT, 2)), columns, np.ones((ITEM_COUNT, 1))
    transform = is_free[:, None] * np.hstack(parts)
    matrix = PAIR_MATRIX @ transform
    matrix[:, -6:-4] = COVARIATES
    item_precision = compute_coefficient_precision(np.append(columns[is_free].std(0), 1))
    precision = np.diag([*[1] * is_free.sum(), *JUDGEMENT_PRECISION, *item_precision])
    expected = fit_logistic(matrix, precision, offset=PAIR_MATRIX @ fixed)

    assert fit.coefficients.index.tolist()[2:] == ["year", "section=B", "section=C"]
    np.testing.assert_allclose(fit.coefficients.estimate, expected.estimate[-6:-1], atol=1e-3)
    expected_sd = np.sqrt(expected.covariance.diagonal()[-6:-1])
    np.testing.assert_allclose(fit.coefficients.sd, expected_sd, rtol=2e-3)
    score = fixed + transform @ expected.estimate
    np.testing.assert_allclose(fit.score[:ITEM_COUNT], score, atol=1e-3)
    assert fit.score[:3].tolist() == list(anchors.values())
    np.testing.assert_allclose(
        fit.sd[:ITEM_COUNT], compute_sd(transform, expected.covariance), 0.03
    )
    difference_sd = compute_sd(transform[[0, 0, 7]] - transform[[1, 7, 8]], expected.covariance)
    np.testing.assert_allclose(fit.difference([0, 0, 7], [1, 7, 8])[1], difference_sd, rtol=0.03)
    prior_mean = score[5] - expected.estimate[2] + expected.estimate[:-6].mean()
    assert fit.score[-1] == pytest.approx(prior_mean, abs=1e-3)

    buffer = io.BytesIO()
    fit.save(buffer)
    loaded = Fit.load(io.BytesIO(buffer.getvalue()))
    pd.testing.assert_frame_equal(loaded.coefficients, fit.coefficients)
    pd.testing.assert_frame_equal(loaded.to_pandas(), fit.to_pandas())
    assert loaded.difference(7, 8) == fit.difference(7, 8)


def test_plackett_luce_matches_conditional_logit():
    rng, item_count = np.random.default_rng(1), 8
    bundles = rng.random((300, item_count)).argsort(1)[:, :4]
    length = rng.normal(size=bundles.shape)
    utility = rng.normal(size=item_count)[bundles] + 0.7 * length + rng.gumbel(size=bundles.shape)
    orders, length = (np.take_along_axis(x, (-utility).argsort(1), 1) for x in (bundles, length))
    features = np.dstack([np.eye(item_count)[orders], length])
    expected = np.zeros(item_count + 1)
    for _ in range(10):
        gradient, hessian = 0, 0
        for remaining in (features[:, index:] for index in range(3)):
            logits = remaining @ expected
            probability = np.exp(logits - logsumexp(logits, 1, keepdims=True))
            centered = remaining - np.einsum("rk,rkp->rp", probability, remaining)[:, None]
            gradient += centered[:, 0].sum(0)
            hessian += np.einsum("rk,rkp,rkq->pq", probability, centered, centered)
        covariance = np.linalg.pinv(hessian, 1e-10)
        expected += covariance @ gradient

    model, sd = PlackettLuce(math.inf), np.sqrt(covariance.diagonal())
    fit = jaxrank.fit(Rankings(orders, covariates={"length": length + 1e6}), model)
    np.testing.assert_allclose([*fit.score, *fit.coefficients.estimate], expected, atol=1e-3)
    np.testing.assert_allclose([*fit.sd, *fit.coefficients.sd], sd, rtol=2e-3)
    estimate = fit_arrays(model, Orders(orders, covariates=length[..., None] + 10), item_count)
    np.testing.assert_allclose([*estimate.score, *estimate.coefficients], expected, atol=1e-3)
    np.testing.assert_allclose([*estimate.sd, *estimate.coefficient_sd], sd, rtol=2e-3)


@pytest.mark.slow
def test_exact_sums_and_devices_give_the_same_fit():
    options = {"item_covariates": FRAME, "anchors": {0: 3.0, 1: 1.5}}
    expected = jaxrank.fit(DATA, BTL(1.0), **options)
    with use_exact_sums():
        actual = jaxrank.fit(DATA, BTL(1.0), devices=jax.devices(), **options)
    np.testing.assert_allclose(actual.coefficients, expected.coefficients, atol=1e-3)
    np.testing.assert_allclose([actual.score, actual.sd], [expected.score, expected.sd], atol=1e-3)


def test_gradient_in_an_anchor_matches_finite_differences():
    @jax.jit
    @jax.value_and_grad
    def compute_score(anchor):
        anchors = jax.numpy.full(ITEM_COUNT, np.nan).at[:2].set([anchor, 0.0])
        pairs = Pairs(WINNER, LOSER, covariates=COVARIATES)
        return fit_arrays(BTL(1.0), pairs, ITEM_COUNT, anchors=anchors).score[5]

    expected = (compute_score(1.05)[0] - compute_score(0.95)[0]) / 0.1
    assert float(compute_score(1.0)[1]) == pytest.approx(float(expected), abs=2e-3)


@pytest.mark.slow
def test_coefficient_intervals_are_calibrated():
    """400 classes have a standard error of 0.015 in each coverage."""
    rng, effects = np.random.default_rng(2), np.array([0.01, 0.9, 0.5])
    year = rng.normal(size=(400, ITEM_COUNT, 1))
    scores = effects[2] * year[..., 0] + rng.normal(size=(400, ITEM_COUNT))
    columns = map(np.stack, zip(*(sample_pairs(rng, x, 400, 0.0) for x in scores), strict=True))

    def fit_class(winner, loser, covariates, year):
        pairs = Pairs(winner, loser, covariates=covariates)
        estimate = fit_arrays(
            BTL(), pairs, ITEM_COUNT, method=VI(max_steps=200), item_covariates=year
        )
        return estimate.coefficients, estimate.coefficient_sd, estimate.converged

    estimate, sd, converged = jax.jit(jax.vmap(fit_class))(*columns, year)
    coverage = (np.abs(estimate - effects) < 1.645 * sd).mean(0)
    assert converged.all()
    assert ((coverage > 0.87) & (coverage < 0.94)).all(), coverage


def test_position_effect_is_fitted_by_default_only_where_it_can_be():
    data = Comparisons(WINNER, LOSER, winner_first=COVARIATES[:, 1] > 0)
    rate = f"won {np.mean(COVARIATES[:, 1] > 0):.0%} of 1,000"
    for model, options in ((jaxrank.RankAverage(), {}), (BTL(1.0), {"position_effect": False})):
        fit = jaxrank.fit(data, model, **options)
        assert fit.coefficients.empty
        assert any(rate in note and "not corrected" in note for note in fit.notes)
    sorted_data = Comparisons(WINNER, LOSER, winner_first=np.ones(ROW_COUNT, bool))
    assert jaxrank.fit(sorted_data, BTL(1.0)).coefficients.empty


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": jaxrank.Mallows()}, "Mallows takes no covariates: use one of .*BTL"),
        ({"method": "nuts"}, 'BTL by "nuts" takes no covariates'),
        ({"item_covariates": FRAME[1:]}, "no value for 0"),
        ({"item_covariates": FRAME.iloc[[*range(ITEM_COUNT), 3]]}, "3 more than once"),
        ({"item_covariates": FRAME.rename(columns={"year": "length"})}, "distinct names"),
        ({"item_covariates": {"year": [1, 2]}}, "indexed by item"),
        ({"item_covariates": FRAME, "model": BTL(math.inf)}, "finite prior_sd"),
        ({"anchors": {"absent": 1.0}}, "no anchor is in a judgement"),
        ({"anchors": {0: math.nan}}, "anchor score of 0"),
        ({"anchors": [0, 1]}, "must map items"),
    ],
)
def test_unusable_argument_raises(options, message):
    with pytest.raises(DataError, match=message):
        jaxrank.fit(DATA, **{"model": BTL(1.0)} | options)


def test_fit_arrays_rejects_anchors_that_the_model_would_ignore():
    with pytest.raises(DataError, match="takes no item covariates or anchors"):
        fit_arrays(RBTL(), Pairs(WINNER, LOSER, WINNER), ITEM_COUNT, anchors=SCORE)
