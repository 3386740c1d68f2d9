"""The accuracy gain of adaptive assignment, and the calibration of intervals under it."""

import numpy as np
import pytest
from scipy.stats import rankdata

import jaxrank
from jaxrank import BayesRank, Rankings
from jaxrank.assignment import CutoffPolicy

pytestmark = pytest.mark.slow


def test_adaptive_policy_beats_random_for_precise_graders_and_matches_it_for_realistic_ones():
    models = [BayesRank(prior_sd=10**0.5), BayesRank(prior_sd=1.0)]
    trials = jaxrank.sweep(2000, model=models, policy=["random", "adaptive"], trials=20).trials
    (precise_random, precise), (realistic_random, realistic) = (
        trials.query("prior_sd == @model.prior_sd")["tau"].to_numpy().reshape(2, -1)
        for model in models
    )
    assert precise_random.mean() == pytest.approx(0.83, abs=0.005)
    assert precise.mean() >= 0.855
    assert realistic.mean() >= realistic_random.mean()


@pytest.mark.parametrize("prior_sd", [1.0, 10**0.5])
def test_rank_intervals_are_calibrated_on_data_collected_through_assign(prior_sd):
    students, covered = np.arange(120), []
    for seed in range(25):
        rng = np.random.default_rng(seed)
        score, noise_sd = rng.normal(0, prior_sd, 120), rng.gamma(5, 1 / 5, 120) ** -0.5
        orders, history = [], None
        for round_number, graders in enumerate(np.split(students, 5), 1):
            bundles = jaxrank.assign(
                students,
                graders,
                authors="same",
                history=history,
                pending=[],
                seed=5 * seed + round_number,
            )
            latent_utility = score[bundles] + noise_sd[graders, None] * rng.normal(
                size=bundles.shape
            )
            orders.extend(np.take_along_axis(bundles, np.argsort(-latent_utility), 1))
            history = Rankings.from_indices(orders, students[: len(orders)], 120)
        low, high = jaxrank.fit(history).rank_interval(0.9)
        covered.append((low <= rankdata(-score)) & (rankdata(-score) <= high))
    assert 0.87 <= np.mean(covered) <= 0.94


@pytest.mark.parametrize(("prior_sd", "random_reviews"), [(1.0, 24), (10**0.5, 32)])
def test_eight_reviews_aimed_at_the_top_tenth_match_many_random_ones(prior_sd, random_reviews):
    options = {"truth": BayesRank(prior_sd=prior_sd), "model": BayesRank(), "trials": 40}
    metrics = ["misclassification", "coverage"]
    aimed, random = (
        jaxrank.sweep(1000, metrics=metrics, **options, **setting).table.iloc[0]
        for setting in (
            {"reviews": 8, "policy": CutoffPolicy(top=0.1)},
            {"reviews": random_reviews},
        )
    )
    assert aimed.misclassification <= random.misclassification
    assert 0.87 <= aimed.coverage <= 0.94
