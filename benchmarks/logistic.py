"""BTL as sparse logistic regression: a float64 reference solution, and scikit-learn's solvers."""

__lazy_modules__ = ["sklearn.linear_model"]

import warnings
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, cg
from scipy.special import expit
from sklearn.linear_model import LogisticRegression


class Regression(NamedTuple):
    """One row per comparison, with +1 at the lower item index and -1 at the higher."""

    matrix: sparse.csr_array
    sign: np.ndarray
    """+1 where the item with the lower index won, else -1."""
    weight: np.ndarray | None


def build_regression(
    winner: np.ndarray,
    loser: np.ndarray,
    item_count: int,
    weight: np.ndarray | None = None,
    dtype: DTypeLike = np.float64,
) -> Regression:
    row_count = len(winner)
    columns = np.stack([np.minimum(winner, loser), np.maximum(winner, loser)], 1, dtype=np.int32)
    values = np.tile(np.array([1, -1], dtype), row_count)
    row_starts = np.arange(0, 2 * row_count + 1, 2, dtype=np.int32)
    matrix = sparse.csr_array((values, columns.ravel(), row_starts), shape=(row_count, item_count))
    return Regression(matrix, 2 * (winner < loser).astype(np.int8) - 1, weight)


def argsort_pairs(winner: np.ndarray, loser: np.ndarray) -> np.ndarray:
    """Return the row order that makes repeats adjacent and memory accesses most local."""
    return np.argsort(winner.astype(np.int64) << 32 | loser)


def solve_exactly(regression: Regression, initial: np.ndarray, prior_sd: float = 1.0) -> np.ndarray:
    """Return the posterior mode by Newton's method in float64, to a gradient below 1e-7."""
    matrix, sign, weight = regression
    weight = np.ones(len(sign)) if weight is None else weight
    score = np.array(initial, np.float64)
    for _ in range(30):
        loss_probability = expit(-sign * (matrix @ score))
        gradient = matrix.T @ (weight * sign * loss_probability) - score / prior_sd**2
        if np.abs(gradient).max() < 1e-7:
            return score
        curvature = weight * loss_probability * (1 - loss_probability)

        def multiply_hessian(vector: np.ndarray, curvature: np.ndarray = curvature) -> np.ndarray:
            return matrix.T @ (curvature * (matrix @ vector)) + vector / prior_sd**2

        hessian = LinearOperator((len(score), len(score)), multiply_hessian, dtype=np.float64)
        preconditioner = sparse.diags_array(1 / (abs(matrix).T @ curvature + prior_sd**-2))
        score += cg(hessian, gradient, rtol=1e-3, M=preconditioner)[0]
    raise RuntimeError("the float64 reference did not converge in 30 Newton steps")


def compute_exact_sd(regression: Regression, mode: np.ndarray, prior_sd: float) -> np.ndarray:
    """Return the Laplace sds of unweighted rows by a dense inverse, relative to the judged mean."""
    matrix = regression.matrix
    probability = expit(matrix @ mode)
    hessian = (matrix.T @ sparse.diags_array(probability * (1 - probability)) @ matrix).toarray()
    covariance = np.linalg.inv(hessian + np.eye(len(mode)) / prior_sd**2)
    # The likelihood is invariant to a common shift, so the mean keeps its prior variance.
    judged_count = np.count_nonzero(hessian.diagonal())
    return np.sqrt(covariance.diagonal() - prior_sd**2 / judged_count)


def fit_scikit_learn(regression: Regression, solver: str, tolerance: float) -> np.ndarray:
    """Return the mode at prior sd 1: the objective is the summed loss plus alpha·|score|² / 2."""
    estimator = LogisticRegression(
        alpha=1.0, fit_intercept=False, solver=solver, tol=tolerance, max_iter=1000, random_state=0
    )
    with warnings.catch_warnings(action="ignore"):
        return estimator.fit(regression.matrix, regression.sign, regression.weight).coef_[0]
