"""A table whose columns have roles."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np

from jaxrank.data.checks import INVALID_WEIGHT_MESSAGE, find_invalid_weights
from jaxrank.errors import DataError
from jaxrank.io import headers
from jaxrank.io.cells import parse_numbers
from jaxrank.io.layouts.covariates import parse_covariate
from jaxrank.io.layouts.layout import Layout
from jaxrank.io.options import ReadOptions
from jaxrank.io.table import PLACEHOLDERS, TextTable

ITEM_ROLES = ("winner", "loser", "left", "right", "item")


@dataclass(frozen=True)
class LongTable:
    """One judgement, or one ranking entry, per row.

    Attributes:
        layout_name: the key of `layout` in the registry.
        shape: the plain layout of the source.
        roles: the column of each role.
        named_roles: the roles whose column the caller or the layout named.
        source_width: the number of columns of the source. Later columns were added to it.
        series: the source's columns that became rows, by what they hold.
        covariates: the column, or the pair of columns, of each covariate.
        is_stacked: whether each line of the source has several items.
        pooled_columns: the columns of assignments that are fitted together. No ranking spans two.
        selecting_columns: the columns by which the caller selected or split the rows.
    """

    table: TextTable
    options: ReadOptions
    layout: Layout
    layout_name: str
    shape: str
    roles: Mapping[str, int]
    named_roles: frozenset[str]
    source_width: int
    series: Mapping[str, Sequence[int]] = field(default_factory=dict)
    covariates: Mapping[str, Sequence[int]] = field(default_factory=dict)
    is_stacked: bool = False
    pooled_columns: Sequence[int] = ()
    selecting_columns: Sequence[int] = ()

    def take(self, rows: np.ndarray) -> Self:
        return replace(self, table=self.table.take(rows))

    def drop_rows(self, mask: np.ndarray, noun: str, reason: str) -> Self:
        if not mask.any():
            return self
        table = self.table.drop_rows(mask, noun, reason)
        if not len(table):
            raise DataError(" ".join(["no judgements are left to use.", *table.notes]))
        return replace(self, table=table)

    def get_free_names(self) -> list[str]:
        """Return the column names, with "" for those that are ignored or have a role."""
        ignored = find_ignored_columns(self.table.names, self.options, self.layout)
        return headers.hide_columns(self.table.names, [*ignored, *self._list_used_columns()])

    def find_group_columns(self) -> list[int]:
        """Return the columns that identify an assignment or a criterion."""
        names = self.get_free_names()
        declared = [
            x for name in self.layout.groups for x in headers.find_named_columns(names, name)
        ]
        return sorted({*headers.find_group_columns(names), *declared})

    def find_selecting_columns(self) -> list[int]:
        """Return the columns by which rows were selected, split or pooled."""
        names = self.get_free_names()
        filters = [x for name in self.layout.where for x in headers.find_named_columns(names, name)]
        return sorted({*self.selecting_columns, *self.pooled_columns, *filters})

    def find_unused_columns(self) -> list[int]:
        used = {*self._list_used_columns(), *self.find_selecting_columns()}
        return [column for column in range(self.source_width) if column not in used]

    def get_missing_texts(self) -> tuple[str, ...]:
        """Return the cells that the caller or the layout declares to be missing values."""
        return (*self.options.missing, *self.layout.missing)

    def find_placeholders(self, role: str) -> np.ndarray:
        """Mask the rows that have a text such as `N/A` in place of this role's id."""
        words = [*PLACEHOLDERS, *self.get_missing_texts()]
        words += ["anonymous"] if role == "grader" else []
        return self.table.match_words(self.roles[role], words)

    def parse_numbers(self, role: str) -> np.ndarray:
        column, missing = self.roles[role], self.get_missing_texts()
        decimal = self.options.decimal
        return parse_numbers(self.table, column, decimal, missing, ordinal=role == "rank")

    @cached_property
    def graders(self) -> tuple[np.ndarray, np.ndarray | None]:
        """The grader labels and indices. A column that has no id counts as absent.

        Each line with a placeholder gets a grader of its own.
        """
        if (column := self.roles.get("grader")) is None:
            return np.arange(0), None
        is_unknown = self.find_placeholders("grader")
        if (is_unknown | self.table.match_value(column, "")).all():
            return np.arange(0), None
        if not is_unknown.any():
            labels, (grader,) = self.table.encode_ids(column)
            return labels, grader
        self.table.take(~is_unknown).encode_ids(column)
        texts, unit = self.table.map_cells(column), self.table.unit
        texts[is_unknown] = [f"unknown ({unit} {line})" for line in self.table.lines[is_unknown]]
        return np.unique(texts, return_inverse=True)

    def parse_weights(self) -> np.ndarray | None:
        if (column := self.roles.get("weight")) is None:
            return None
        weight = self.parse_numbers("weight")
        self.table.validate_rows(find_invalid_weights(weight), column, INVALID_WEIGHT_MESSAGE)
        return weight

    def parse_covariates(self) -> dict[str, np.ndarray]:
        formats = self.options.decimal, self.get_missing_texts()
        return {
            x: parse_covariate(self.table, self.covariates[x], *formats) for x in self.covariates
        }

    def _list_used_columns(self) -> list[int]:
        groups = self.roles.values(), *self.series.values(), *self.covariates.values()
        return [column for group in groups for column in group]


def find_ignored_columns(names: Sequence[str], options: ReadOptions, layout: Layout) -> list[int]:
    ignored = (*options.ignore, *layout.ignore)
    return [column for name in ignored for column in headers.find_named_columns(names, name)]
