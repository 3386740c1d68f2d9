"""Predictions of each grader's pairs from the other graders' orders, without a fit.

An item's score is linear in its wins, its losses and its opponents' scores. One grader's terms can
therefore be subtracted, which in a large class is far cheaper than a fit for each fold of graders.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxrank.data import Comparisons, Pool, Rankings
from jaxrank.data.chunks import map_rows, take_rows
from jaxrank.data.ordering import hash_rows

_PRIOR_PAIR_COUNT = 2.0
_SWEEP_COUNT = 2
_MAX_SAMPLE_SIZE = 50_000
_SLOPES = np.append(0, np.geomspace(0.25, 32, 36)).astype(np.float32)
_CARELESS_UPSET_RATE = 0.06  # The reversed graders and half of the random ones, in their priors.


class HeldOutPairs(NamedTuple):
    """Ordered pairs, with the score difference and the probability that other graders give each."""

    pairs: Comparisons
    difference: np.ndarray
    probability: np.ndarray


class _Entries(NamedTuple):
    """The occurrences of items in judgements.

    Attributes:
        pair_weight: the weight of each pair of the entry's judgement.
        margin: the entry's wins minus its losses.
    """

    row: np.ndarray
    item: np.ndarray
    grader: np.ndarray
    pair_weight: np.ndarray
    opponent_count: np.ndarray
    margin: np.ndarray


def predict_pairs(pool: Pool) -> Iterator[HeldOutPairs]:
    """Yield the pairs that graders ordered. Their items are entry indices, not item indices."""
    parts = [part for part in (pool.comparisons, pool.rankings) if part is not None]
    row_starts = np.cumsum([0, *map(len, parts)]).tolist()
    entries = [_list_entries(part, start) for part, start in zip(parts, row_starts, strict=False)]
    score = _compute_held_out_scores(_Entries(*map(np.concatenate, zip(*entries, strict=True))))
    entry_starts = np.cumsum([len(part.item) for part in entries])[:-1]
    for part, part_score in zip(parts, np.split(score, entry_starts), strict=True):
        if part.grader is not None and len(pairs := _pair_entries(part)):
            difference = take_rows(part_score, pairs.winner) - take_rows(part_score, pairs.loser)
            yield HeldOutPairs(pairs, difference, _calibrate_probabilities(difference))


def _list_entries(part: Comparisons | Rankings, row_start: int) -> _Entries:
    row, item = part.get_entries()
    if isinstance(part, Comparisons):
        length = np.full(len(part), 2, np.float32)
        is_decided = np.ones(len(part), np.float32) if part.tie is None else ~part.tie
        margin = np.concatenate([is_decided, -1.0 * is_decided], dtype=np.float32)
    else:
        length = part.length.astype(np.float32)
        loss_count, tie_group_size = part.get_tie_group_bounds()
        margin = length[row] - (2 * loss_count + tie_group_size).astype(np.float32)
    pair_weight = part.get_weights().astype(np.float32) * 3 / (length + 1)
    # A judgement without a grader is its own grader.
    grader = -1 - row_start - row if part.grader is None else part.grader[row]
    return _Entries(row_start + row, item, grader, pair_weight[row], (length - 1)[row], margin)


def _compute_held_out_scores(entries: _Entries) -> np.ndarray:
    """Return the score of each entry's item, from the judgements of every other grader."""
    row, item = entries.row.astype(np.intp), entries.item.astype(np.intp)
    key = entries.grader.astype(np.int64) * (item.max() + 1) + item
    has_repeats = not np.diff(np.sort(key)).all()
    own_index = np.unique(key, return_inverse=True)[1] if has_repeats else None

    def sum_others(values: np.ndarray) -> np.ndarray:
        own = values if own_index is None else _sum_by_index(own_index, values)
        return _sum_by_index(item, values) - own

    pair_count = sum_others(entries.pair_weight * entries.opponent_count) + _PRIOR_PAIR_COUNT
    score = sum_others(entries.pair_weight * entries.margin) / pair_count
    for _ in range(_SWEEP_COUNT - 1):
        opponent_sum = _sum_by_index(row, score) - score
        score = sum_others(entries.pair_weight * (entries.margin + opponent_sum)) / pair_count
    return score


def _sum_by_index(index: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return, for each value, the sum of the values that have its index."""
    return take_rows(np.bincount(index, values).astype(np.float32), index)


def _pair_entries(part: Comparisons | Rankings) -> Comparisons:
    if isinstance(part, Rankings):
        entry = np.arange(len(part.item), dtype=np.int32)
        return part._replace(item=entry).to_comparisons(discount=True)
    row = np.arange(len(part), dtype=np.int32)
    pairs = part._replace(winner=row, loser=row + len(part))
    return pairs if part.tie is None else pairs.take(~part.tie)


def _calibrate_probabilities(difference: np.ndarray) -> np.ndarray:
    """Fit the slope of a logistic curve to the winners' held-out leads, and apply it."""
    sample = difference
    if len(difference) > _MAX_SAMPLE_SIZE:  # A stride could select the same pair of each ranking.
        sample = difference[hash_rows(np.arange(_MAX_SAMPLE_SIZE)) % len(difference)]
    # The curve is for typical graders, so the upsets of careless ones must not flatten it.
    likelihood = 0.5 + (0.5 - _CARELESS_UPSET_RATE) * np.tanh(np.outer(_SLOPES / 2, sample))
    slope = _SLOPES[np.log(likelihood).sum(1).argmax()]
    return map_rows(lambda lead: 0.5 + 0.5 * np.tanh(slope / 2 * lead), difference)
