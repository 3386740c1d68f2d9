"""The dense covariance of a normal distribution whose precision is a sparse matrix."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrank.numerics.loops import fori_loop
from jaxrank.numerics.reductions import scatter_add, sum_over_shards
from jaxrank.types import Edges

MAX_DENSE_NODE_COUNT = 2048


class SparsePrecision(NamedTuple):
    """A graph Laplacian plus a diagonal. Any symmetric matrix has this form.

    Attributes:
        edges: minus the off-diagonal entries. Repeated edges add up, and none is a self-loop.
        row_sum: (nodes,), nonzero. It equals `prior` if the likelihood depends only on differences.
        prior: (nodes,), positive. The matrix less this diagonal is positive semidefinite.
        is_centered: (nodes,), the nodes whose mean is subtracted from every node.
    """

    edges: tuple[Edges, ...]
    row_sum: Array
    prior: Array
    is_centered: Array


def compute_covariance(precision: SparsePrecision, dense_links: Array | float = 0) -> Array:
    """Return the centered covariance, (nodes, nodes). `dense_links` is a matrix of more edges."""
    row_sum, node_count = precision.row_sum, len(precision.row_sum)
    links = jnp.zeros(node_count**2, row_sum.dtype)
    for first, second, weight in precision.edges:
        links = scatter_add(links, first * node_count + second, weight)
    links = sum_over_shards(links).reshape(node_count, node_count)
    links += links.T + dense_links

    # The row sums are edges to one more node, fixed at zero. Centering makes the choice of fixed
    # node irrelevant, so a well-connected node takes that role, and a weak prior costs no digits.
    is_fixed = jnp.arange(node_count) == jnp.argmax(
        jnp.where(precision.is_centered, links.sum(1), -jnp.inf)
    )
    ground = jnp.where(is_fixed, row_sum, jnp.sum(links, axis=1, where=is_fixed))
    links = jnp.where(is_fixed, row_sum[:, None], jnp.where(is_fixed[:, None], row_sum, links))
    block_size = 16 if node_count <= 256 else 64
    padding = (0, -node_count % block_size)
    ground = jnp.pad(ground, padding, constant_values=1)
    inverse = _invert(jnp.pad(-links, padding), ground, block_size)[:node_count, :node_count]

    covariance = jnp.where(is_fixed | is_fixed[:, None], 0, inverse)
    covariance -= jnp.mean(covariance, axis=0, where=precision.is_centered[:, None])
    return covariance - jnp.mean(covariance, axis=1, where=precision.is_centered, keepdims=True)


def _invert(matrix: Array, row_sum: Array, block_size: int) -> Array:
    """Invert the symmetric matrix with these off-diagonal entries and row sums, by block sweeps.

    Each pivot is rebuilt from the row sums (Grassmann, Taksar and Heyman), so with nonnegative edge
    weights nothing cancels, and float32 stays accurate on long chains and uneven weights.
    """
    index = jnp.arange(len(matrix))

    def multiply(left: Array, right: Array) -> Array:
        return left * right if block_size == 1 else jnp.matmul(left, right, precision="highest")

    def sweep_block(block_index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        matrix, row_sum = carry
        start = block_index * block_size
        rows = jax.lax.dynamic_slice_in_dim(matrix, start, block_size)
        block_sum = jax.lax.dynamic_slice_in_dim(row_sum, start, block_size)
        pivot_sum = block_sum - jnp.sum(rows, axis=1, where=index >= start + block_size)
        if block_size == 1:
            pivot_inverse = 1 / pivot_sum[:, None]
        else:
            pivot = jax.lax.dynamic_slice_in_dim(rows, start, block_size, axis=1)
            pivot_inverse = _invert(pivot, pivot_sum, 1)
        solved = multiply(pivot_inverse, rows)
        matrix -= multiply(rows.T, solved)
        row_sum -= (block_sum[:, None] * solved).sum(0)
        solved = jax.lax.dynamic_update_slice_in_dim(solved, -pivot_inverse, start, axis=1)
        matrix = jax.lax.dynamic_update_slice_in_dim(matrix, solved, start, axis=0)
        return jax.lax.dynamic_update_slice_in_dim(matrix, solved.T, start, axis=1), row_sum

    return -fori_loop(0, len(matrix) // block_size, sweep_block, (matrix, row_sum))[0]


def compute_cholesky_factor(covariance: Array) -> Array:
    """Return a lower triangular root of a covariance, which unlike LAPACK's may be singular."""
    index = jnp.arange(len(covariance))

    def add_column(pivot: Array, root: Array) -> Array:
        column = covariance[pivot] - (root * root[pivot]).sum(1)
        is_independent = column[pivot] > 1e-5 * covariance[pivot, pivot]
        column = jnp.where(is_independent & (index >= pivot), column / column[pivot] ** 0.5, 0)
        return root.at[:, pivot].set(column)

    return fori_loop(0, len(covariance), add_column, jnp.zeros_like(covariance))
