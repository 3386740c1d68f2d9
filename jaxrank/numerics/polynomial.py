"""Polynomials with fixed coefficients, unrolled so that XLA fuses them into one pass."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np


def evaluate_polynomial[X: (jax.Array, np.ndarray)](coefficients: Sequence[float], x: X) -> X:
    """Return Σ coefficients[k] · x^k by Estrin's scheme, which has a short dependency chain."""
    terms: list[Any] = list(coefficients)
    while len(terms) > 1:
        paired = [low + high * x for low, high in zip(terms[::2], terms[1::2], strict=False)]
        terms, x = paired + terms[2 * len(paired) :], x * x
    return terms[0]
