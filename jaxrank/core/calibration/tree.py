"""Nested normal effects (class, section, item, mark), integrated out in linear time."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from jaxrank.numerics.reductions import sum_by_index, sum_rows
from jaxrank.types import Array


class Message(NamedTuple):
    """The function `exp(log_scale + shift * x - precision * x**2 / 2)` of each node's value."""

    precision: Array
    shift: Array
    log_scale: Array

    @classmethod
    def create(cls, mean: Array, variance: Array, is_included: Array | bool = True) -> Self:
        """Return normal densities, or the constant 1 where `is_included` is false."""
        log_scale = -(mean**2 / variance + jnp.log(2 * jnp.pi * variance)) / 2
        terms = 1 / variance, mean / variance, log_scale
        return cls(*(jnp.where(is_included, term, 0) for term in terms))

    def add_variance(self, variance: Array) -> "Message":
        """Convolve with a centered normal density."""
        factor = 1 + self.precision * variance
        log_scale = self.log_scale + (self.shift**2 * variance / factor - jnp.log(factor)) / 2
        return Message(self.precision / factor, self.shift / factor, log_scale)

    def multiply(self, other: "Message") -> "Message":
        return Message(*map(jnp.add, self, other))

    def multiply_by_index(self, index: Array, bin_count: int) -> "Message":
        return Message(*(sum_by_index(index, term, bin_count) for term in self))

    def compute_log_integral(self) -> Array:
        log_width = jnp.log(2 * jnp.pi / self.precision) / 2
        return self.log_scale + self.shift**2 / self.precision / 2 + log_width


class Level(NamedTuple):
    """The nodes of one depth: each one's parent, and its variance around that parent."""

    parent: Array
    variance: Array


def pass_upward(
    marks: Message, mark_item: Array, items: Level, section_variance: Array
) -> tuple[Message, Message, Message]:
    """Return the messages that items send to sections, sections send up, and the class receives."""
    by_item = marks.multiply_by_index(mark_item, len(items.parent)).add_variance(items.variance)
    by_section = by_item.multiply_by_index(items.parent, len(section_variance))
    by_section = by_section.add_variance(section_variance)
    return by_item, by_section, jax.tree.map(sum_rows, by_section)


def compute_cavities(
    marks: Message, mark_item: Array, items: Level, section_variance: Array, prior: Message
) -> tuple[Array, Array]:
    """Return the mean and the variance of each mark's item, given all other marks."""
    by_item, by_section, _ = pass_upward(marks, mark_item, items, section_variance)

    def pass_downward(from_above: Message, children: Message, parent: Array) -> Message:
        received = children.multiply_by_index(parent, len(from_above.precision))
        terms = zip(from_above, received, children, strict=True)
        return Message(*(above[parent] + (below[parent] - own) for above, below, own in terms))

    root = Message(*map(jnp.atleast_1d, prior))
    to_section = pass_downward(root, by_section, jnp.zeros(len(section_variance), int))
    to_item = pass_downward(to_section.add_variance(section_variance), by_item, items.parent)
    cavity = pass_downward(to_item.add_variance(items.variance), marks, mark_item)
    return cavity.shift / cavity.precision, 1 / cavity.precision
