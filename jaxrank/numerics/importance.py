"""Adaptive importance sampling of a few parameters, on fixed quasi-random points."""

from functools import cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

_PRIMES = 2, 3, 5, 7, 11, 13
_INFLATION = 1.25
_MIN_EFFECTIVE_FRACTION = 0.06
_EXPONENTS = 0.6 ** np.arange(48)


class Proposal(NamedTuple):
    """The distribution of `mean + root @ z`, where z is standardized and logistic."""

    mean: Array
    root: Array

    def sample(self, count: int) -> tuple[Array, Array]:
        """Return points, (count, dimension), and their log densities up to a constant."""
        points, log_density = _get_standard_points(count, len(self.mean))
        return self.mean + points @ self.root.T, jnp.asarray(log_density)


def adapt_proposal(points: Array, log_weight: Array) -> tuple[Proposal, Array]:
    """Return a proposal nearer to the target, and whether `points` already represent it.

    Weights that rest on too few points are tempered, so a narrow target takes several steps.
    """
    tempered = jax.nn.softmax(_EXPONENTS[:, None] * log_weight, axis=1)
    is_usable = _MIN_EFFECTIVE_FRACTION * len(points) * jnp.square(tempered).sum(1) <= 1
    weight = tempered[is_usable.at[-1].set(True).argmax()]
    mean = weight @ points
    covariance = (points - mean).T * weight @ (points - mean)
    return Proposal(mean, _INFLATION * jnp.linalg.cholesky(covariance)), is_usable[0]


@cache
def _get_standard_points(count: int, dimension: int) -> tuple[np.ndarray, np.ndarray]:
    """Map a Halton sequence to logistic variables of unit variance."""
    bases = np.array(_PRIMES[:dimension])
    powers = bases[:, None] ** np.arange(count.bit_length() + 1)
    digits = np.arange(1, count + 1)[:, None, None] // powers % bases[:, None]
    uniform = (digits / powers).sum(2) / bases
    points = np.log(uniform / (1 - uniform)) * np.sqrt(3) / np.pi
    return points, np.log(uniform * (1 - uniform)).sum(1)
