"""A simulated class whose peers give marks and rankings."""

from functools import cache

import jax
import numpy as np

from jaxrank import BayesRank, Rankings, Scores
from jaxrank.models.marks import sample_marks

ITEM_COUNT = 60
GRADER = np.repeat(np.arange(ITEM_COUNT), 5)


@cache
def simulate_class(seed, prior_sd=1.5):
    """Return true marks, true biases, peer marks with an offset of 10, and peer rankings."""
    rng, keys = np.random.default_rng(seed), jax.random.split(jax.random.key(seed))
    ranked, marked = (
        np.concatenate([rng.permutation(ITEM_COUNT) for _ in range(5)]) for _ in range(2)
    )
    score, reliability, orders = BayesRank(prior_sd).sample(
        keys[0], ranked.reshape(ITEM_COUNT, 5), np.arange(ITEM_COUNT), ITEM_COUNT, ITEM_COUNT
    )
    marks, bias = map(
        np.asarray, sample_marks(keys[1], score, reliability, marked, GRADER, bias_sd=1.0)
    )
    rankings = Rankings.from_indices(np.asarray(orders), np.arange(ITEM_COUNT), ITEM_COUNT)
    return 60 + 8 * np.asarray(score), 8 * bias, Scores(marked, 70 + 8 * marks, GRADER), rankings


def get_biases(result):
    table = result.grader_table()
    return dict(zip(table["grader"], table["bias"], strict=True))


def simulate_sections(seed, link_count, has_marks, size=ITEM_COUNT, score_sd=1.5):
    """Return true marks and peers' judgements for two sections whose means differ by one sd.

    Peers who mark do so relative to the mean of their own section.
    """
    rng, section = np.random.default_rng(seed), np.arange(2 * size) // size
    within = rng.normal(0, score_sd, (2, size))
    score = (within - within.mean(1, keepdims=True)).ravel() + score_sd * (section - 0.5)
    order = np.stack([rng.permutation(size), size + rng.permutation(size)])
    steps = rng.choice(size, 5, replace=False)
    bundles = np.stack([np.roll(order, step, 1).ravel() for step in steps], axis=1)
    links = [
        [*rng.choice(size, 3, replace=False), *(size + rng.choice(size, 2, replace=False))]
        for _ in range(link_count)
    ]
    bundles = np.concatenate([bundles, np.reshape(links, (-1, 5)).astype(int)])
    perceived, grader = score[bundles] + rng.normal(size=bundles.shape), np.arange(len(bundles))
    if has_marks:
        standard = score_sd * (section[bundles[:, :1]] - 0.5) + rng.normal(0, 0.5, (len(grader), 1))
        peers = Scores(bundles.ravel(), 60 + 8 * (perceived - standard).ravel(), grader.repeat(5))
    else:
        orders = np.take_along_axis(bundles, np.argsort(-perceived, axis=1), axis=1)
        peers = Rankings.from_indices(orders, grader, 2 * size)
    return 60 + 8 * score, peers
