"""Models of whole rankings in float64, by enumerating every order."""

from itertools import combinations, permutations

import numpy as np
from scipy.special import logsumexp


def plackett_luce(score):
    return np.sum(score - np.logaddexp.accumulate(score[::-1])[::-1])


def score_mallows(score):
    return -sum(max(lower - upper, 0) for upper, lower in combinations(score, 2))


def mallows(score, eta):
    return -eta * sum(lower > upper for upper, lower in combinations(score, 2))


def log_probability(log_weight, score, level=None):
    """Return the log of the total probability of the orders that are consistent with `level`."""
    score = np.asarray(score, float)
    level = np.arange(len(score)) if level is None else np.asarray(level)
    orders = np.array(list(permutations(range(len(score)))))
    weights = np.array([log_weight(score[order]) for order in orders])
    return logsumexp(weights[(level[orders] == level).all(1)]) - logsumexp(weights)


def slopes(function, point, step=1e-4):
    offsets = step * np.eye(len(point))
    return np.array([function(point + offset) - function(point - offset) for offset in offsets]) / (
        2 * step
    )


def plackett_luce_covariance(score, orders, prior_sd):
    """Return the covariance of the centered scores, from the Hessian at `score`."""
    precision = np.eye(len(score)) / prior_sd**2
    for order in orders:
        for index in range(len(order) - 1):
            remaining = order[index:]
            probability = np.exp(score[remaining] - logsumexp(score[remaining]))
            precision[np.ix_(remaining, remaining)] += np.diag(probability) - np.outer(
                probability, probability
            )
    return np.linalg.inv(precision) - prior_sd**2 / len(score)
