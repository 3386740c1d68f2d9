"""A seeded search for a breakdown of the default fit over the shapes of ordinal judgements."""

from typing import NamedTuple

import numpy as np
import pytest

import jaxrank
from jaxrank import Comparisons, Rankings, Scores


class Shape(NamedTuple):
    """What determines the compiled program. Everything else is drawn from the seed."""

    item_count: int
    row_count: int
    max_length: int
    has_ties: bool
    extra_kind: type | None = None
    max_weight: float = 100
    noise_sds: tuple[float, ...] = (0, 0.1, 1, 10)


SHAPES = {
    "pairs with draws": Shape(24, 100, 2, has_ties=True),
    "short rankings": Shape(40, 80, 5, has_ties=True),
    "long rankings": Shape(100, 7, 100, has_ties=True, max_weight=10),
    "rankings and marks": Shape(40, 80, 4, has_ties=False, extra_kind=Scores),
    "heavy pairs": Shape(24, 100, 2, has_ties=True, max_weight=1e6, noise_sds=(1, 10)),
    "heavy rankings": Shape(40, 80, 5, has_ties=True, max_weight=1e4, noise_sds=(1, 10)),
}


def sample_weights(rng, count, max_weight):
    large = max_weight ** rng.random(count)
    choices = [large] if max_weight > 100 else [np.ones(count), rng.uniform(0.05, 1, count), large]
    return choices[rng.integers(len(choices))]


def sample_levels(rng, length, style):
    """Return tie groups for a top k, for a bottom k, or of random sizes."""
    index, cutoff = np.arange(length), rng.integers(1, length)
    if style == "random":
        is_boundary = (rng.random(length) < rng.random()) | (index == cutoff)
        return np.cumsum(is_boundary & (index > 0))
    return np.minimum(index, cutoff) if style == "top" else np.maximum(index - cutoff + 1, 0)


def sample_case(shape, seed):
    """Return judgements in which item 0 never loses, and the items that it must be above."""
    rng = np.random.default_rng(seed)
    item_count, row_count, max_length, has_ties, extra_kind, max_weight, noise_sds = shape
    section = np.arange(item_count) % rng.choice([1, 1, 2] if 2 * max_length <= item_count else [1])
    score = rng.normal(size=item_count) + section
    popularity = np.exp(rng.choice([0, 2]) * rng.normal(size=item_count))
    grader_count = rng.choice([1, 3, row_count // 4 + 1, row_count])
    noise_sd = rng.choice(noise_sds) * np.exp(rng.normal(0, 0.5, grader_count))
    sign = np.where(rng.random(grader_count) < rng.choice([0, 0, 0.3]), -1, 1)
    grader = np.arange(row_count) % grader_count
    weight = sample_weights(rng, row_count, max_weight)
    style = rng.choice(["top", "bottom", "random"])
    orders, beaten = [], set()
    for row, row_grader in enumerate(grader):
        members = np.flatnonzero(section == section[row % 2])
        length = max_length if row == 0 else rng.integers(2, max_length + 1)
        probability = popularity[members] / popularity[members].sum()
        items = rng.choice(members, length, replace=False, p=probability)
        utility = rng.normal(sign[row_grader] * score[items], noise_sd[row_grader])
        order = items[np.argsort(-np.where(items == 0, np.inf, utility))]
        level = sample_levels(rng, length, style) if has_ties else np.arange(length)
        if order[0] == 0:
            level[1:] += level[1] == 0
            beaten.update(order[1:].tolist())
        orders.append([set(order[level == x].tolist()) for x in range(level[-1] + 1)])
    if max_length > 2:
        parts = [Rankings(orders, grader, weight=weight)]
    else:
        winner, loser = np.array([[group.pop() for group in order] for order in orders]).T
        is_draw = (winner != 0) & (rng.random(row_count) < rng.uniform(0.1, 0.9))
        parts = [Comparisons(winner, loser, grader, weight=weight, tie=is_draw & has_ties)]
    if extra_kind is Scores:
        mark = np.clip(np.rint(rng.normal(5 + 2 * score, 1)), 0, 9)
        item = np.arange(item_count)
        parts.append(Scores(item, np.where(item == 0, 10, mark), item % grader_count))
    return parts, sorted(beaten)


def find_breakdown(fit, beaten):
    """Return a description of what is wrong with `fit`, or None."""
    score, sd = fit.score[fit.judged], fit.sd[fit.judged]
    scale = np.hypot(fit.params["prior_sd"], fit.params.get("section_sd", 0))
    if not fit.converged:
        return fit.convergence_message
    if not (np.isfinite(score).all() and 0 < np.abs(score).max() < 8 * scale):
        return f"the largest score is {np.abs(score).max():g}, with a prior sd of {scale:g}"
    if not (sd.min() > 0 and sd.max() < 4 * scale):
        return f"the sds span {sd.min():g} to {sd.max():g}, with a prior sd of {scale:g}"
    by_item = dict(zip(fit.items.tolist(), zip(fit.score, fit.sd, strict=True), strict=True))
    for item in beaten:
        if by_item[item][0] > by_item[0][0] + 2 * np.hypot(by_item[item][1], by_item[0][1]):
            return f"item {item} is clearly above item 0, which beat it and never lost"
    return None


@pytest.mark.parametrize("name", SHAPES)
def test_the_default_fit_does_not_break_down(name):
    breakdowns = {}
    for seed in range(12):
        parts, beaten = sample_case(SHAPES[name], seed)
        if problem := find_breakdown(jaxrank.fit(parts), beaten):
            breakdowns[seed] = problem
    assert not breakdowns
