"""Logistic regression in float64, on a dense matrix."""

from typing import NamedTuple

import numpy as np
from scipy.special import expit


class LogisticFit(NamedTuple):
    estimate: np.ndarray
    covariance: np.ndarray
    gradients: np.ndarray


def build_pair_matrix(winner, loser, item_count):
    return np.eye(item_count)[winner] - np.eye(item_count)[loser]


def fit_logistic(matrix, precision, outcome=1.0, offset=0.0):
    """Run Newton's method under the prior N(0, precision⁻¹), which may be improper."""
    estimate = np.zeros(matrix.shape[1])
    for _ in range(15):
        probability = expit(matrix @ estimate + offset)
        hessian = (matrix.T * probability * (1 - probability)) @ matrix + precision
        covariance = np.linalg.pinv(hessian, 1e-12, hermitian=True)
        gradients = (outcome - probability)[:, None] * matrix
        estimate += covariance @ (gradients.sum(0) - precision @ estimate)
    return LogisticFit(estimate, covariance, gradients)
