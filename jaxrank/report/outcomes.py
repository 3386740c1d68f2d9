"""How often graders placed each item above, level with and below another."""

import numpy as np

from jaxrank.data import Comparisons, Pool, Rankings, Scores


def count_pairwise_outcomes(pool: Pool) -> np.ndarray:
    """Return each item's weighted wins, ties and losses, with shape (3, n_items)."""
    counts = np.zeros((3, pool.n_items))
    for part in pool.canonical.parts:
        row, item = part.get_entries()
        weight = part.get_weights()[row]
        if isinstance(part, Comparisons):
            tie_group = np.repeat([0, 1], len(part)) * (1 if part.tie is None else ~part.tie[row])
        elif isinstance(part, Rankings):
            tie_group = part.get_tie_group_indices()
        elif isinstance(part, Scores) and part.grader is not None:
            row, tie_group = part.grader, np.unique(-part.score, return_inverse=True)[1]
        else:
            continue
        stride = int(tie_group.max()) + 1
        row_start = row.astype(np.int64) * stride
        key = row_start + tie_group
        bounds = np.searchsorted(np.sort(key), [row_start, key, key + 1, row_start + stride])
        losses, group_size, wins = np.diff(bounds, axis=0)
        for outcome, count in enumerate((wins, group_size - 1, losses)):
            counts[outcome] += np.bincount(item, weight * count, pool.n_items)
    return counts
