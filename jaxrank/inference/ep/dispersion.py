"""Learn alpha, the dispersion of reliability, from the agreement among each grader's rows.

With few rows per grader, the error of a Laplace approximation to the marginal likelihood is as
large as its dependence on alpha. This estimating equation keeps only the products of the gradients
of different rows, so a grader who has one row contributes exactly nothing.
"""

import jax.numpy as jnp
from jax import Array

from jaxrank.inference.ep.factors import Derivatives


def compute_alpha_derivatives(
    log_alpha: Array, log_precision: Array, information: Array, sums: Derivatives
) -> Derivatives:
    """Return the derivatives in log(alpha). The arrays have one value per grader.

    Args:
        log_alpha: the current value.
        log_precision: the log relative precision, at its optimum.
        information: the sum over rows of the curvature in that log precision.
        sums: the sums over rows of the squared gradient, and of that times the curvature. They are
            0 for a grader who does not share alpha.
    """
    alpha, (squares, own_products) = jnp.exp(log_alpha), sums
    gradient = alpha * jnp.expm1(log_precision)
    precision = alpha * jnp.exp(log_precision) + information
    cross_products = squares * information - own_products
    has_several_rows = cross_products > 1e-4 * own_products
    # Fitting a grader's precision makes the gradients of their rows negatively correlated.
    excess = gradient**2 - squares + cross_products / precision
    return Derivatives(
        -0.5 * jnp.sum(excess, where=has_several_rows) / alpha,
        0.5 * jnp.sum(cross_products / precision**2, where=has_several_rows),
    )
