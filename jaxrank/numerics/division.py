"""A division whose derivative stays finite for a tiny denominator, as that of padding is."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike


@jax.custom_jvp
def divide(numerator: ArrayLike, denominator: Array) -> Array:
    """Return the quotient. JAX's own derivative squares `denominator`, which can overflow."""
    return jnp.divide(numerator, denominator)


@divide.defjvp
def _divide_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    quotient = divide(*primals)
    return quotient, (tangents[0] - quotient * tangents[1]) / primals[1]
