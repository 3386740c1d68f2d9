"""Predictions for a grader who has seen the items before."""

import numpy as np

from jaxrank.types import ItemEffects


def trim_item_effects(effects: ItemEffects | None) -> ItemEffects | None:
    """Return the effects on the host, without padding, or None if there are none."""
    if effects is None or not (is_used := np.asarray(effects.variance_ratio) < 1).any():
        return None
    return ItemEffects(*(np.asarray(column)[is_used] for column in effects))


def add_item_effects(
    effects: ItemEffects,
    grader: np.ndarray,
    first: np.ndarray,
    second: np.ndarray,
    difference: np.ndarray,
    variance: np.ndarray,
    reliability: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the moments of a difference as `grader` perceives it, and the precision of one view.

    A grader who has no effects keeps the given values.
    """
    keys = np.asarray(effects.grader, np.int64) << 32 | effects.item

    def find_effect(item: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        key = np.asarray(grader, np.int64) << 32 | item
        index = np.searchsorted(keys, key).clip(max=len(keys) - 1)
        is_seen = keys[index] == key
        return is_seen * effects.mean[index], np.where(is_seen, effects.variance_ratio[index], 1)

    (first_mean, first_ratio), (second_mean, second_ratio) = map(find_effect, (first, second))
    cell = np.searchsorted(effects.grader, grader).clip(max=len(keys) - 1)
    has_effects = effects.grader[cell] == grader
    unexplained = has_effects * effects.prior_variance[cell] * (first_ratio + second_ratio)
    return (
        difference + first_mean - second_mean,
        first_ratio * second_ratio * variance + unexplained,
        np.where(has_effects, 1 / effects.view_variance[cell], reliability),
    )
