"""Comparison graphs, and the exact sds of BTL and RBTL on them in float64."""

import numpy as np
from scipy.special import expit

GRAPH_NAMES = (
    "random",
    "chain",
    "repeated chain",
    "banded chain",
    "linked sections",
    "separate sections",
)
MAX_ROWS_PER_ITEM = 6
SECTION_SIZE = 20


def create_graph(name, item_count):
    """Return (winner, loser, grader), with shuffled labels. Every item is in some row."""
    rng, item = np.random.default_rng(0), np.arange(item_count)
    if name.endswith("chain"):
        steps = {"chain": [1], "repeated chain": [1] * 4, "banded chain": [1, 2, 3]}[name]
        first = np.concatenate([item[:-step] for step in steps])
        second = np.concatenate([item[step:] for step in steps])
        grader = (first - 1) % item_count
    else:
        size = item_count if name == "random" else SECTION_SIZE
        first = item.repeat(5)
        offsets = rng.integers(1, size, (2, len(first)))
        second, grader = first // size * size + (first + offsets) % size
        if name == "linked sections":
            start = item[size::size]
            first, second = np.append(first, start), np.append(second, start - 1)
            grader = np.append(grader, start + 1)
    is_swapped, label = rng.random(len(first)) < 0.5, rng.permutation(item_count).astype(np.int32)
    winner, loser = np.where(is_swapped, [second, first], [first, second])
    return label[winner], label[loser], label[grader]


def compute_row_hessians(score, winner, loser, grader, slope):
    """Return each row's nodes, (rows, 3), and Fisher information. A `slope` of 0 gives BTL."""
    ability, difference = 1 + slope * score[grader], score[winner] - score[loser]
    probability = expit(ability * difference)
    gradient = np.stack([ability, -ability, slope * difference], axis=1)
    factor = gradient * np.sqrt(probability * (1 - probability))[:, None]
    return np.stack([winner, loser, grader], axis=1), factor[:, :, None] * factor[:, None]


def compute_centered_sd(node, hessian, item_count, prior_sd):
    """Return the sd of each score minus the mean score, from a dense inverse."""
    precision = np.eye(item_count) / prior_sd**2
    np.add.at(precision, (node[:, :, None], node[:, None]), hessian)
    covariance = np.linalg.inv(precision)
    return np.sqrt(covariance.diagonal() - 2 * covariance.mean(1) + covariance.mean())


def compute_rms_error(actual, expected):
    """Return the root mean square of the relative errors."""
    return np.sqrt(np.mean(np.square(np.asarray(actual) / expected - 1)))
