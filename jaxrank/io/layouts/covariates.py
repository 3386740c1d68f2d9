"""Covariates of judgements: which columns hold them, and their values."""

import re
from collections.abc import Sequence

import numpy as np

from jaxrank.errors import DataError
from jaxrank.io.cells import holds_flags, parse_counts, parse_numbers
from jaxrank.io.headers import find_named_columns, format_names, normalize_header, require_column
from jaxrank.io.options import ReadOptions
from jaxrank.io.table import TextTable

_OUTCOME_AFFIXES = ("winner", "loser"), ("chosen", "notchosen"), ("chosen", "rejected")
_SIDE_AFFIXES = ("left", "right"), ("first", "second"), ("a", "b"), ("1", "2")


def find_covariate_columns(names: Sequence[str], options: ReadOptions) -> dict[str, list[int]]:
    """Return the column, or the pair of columns, of each covariate."""
    return {
        name: _find_pair(names, columns[0])
        if len(columns) == 1 and not find_named_columns(names, columns[0])
        else [require_column(names, column) for column in columns]
        for name, columns in options.covariates.items()
    }


def parse_covariate(
    table: TextTable, columns: Sequence[int], decimal: str | None, missing: Sequence[str]
) -> np.ndarray:
    """Return the values of one column, or those of the first minus those of the second."""
    values = []
    for column in columns:
        if holds_flags(table, column):
            values.append(parse_counts(table, column, decimal))
        else:
            values.append(parse_numbers(table, column, decimal, missing))
        problem = "the covariate has no value: give one, or remove the row"
        table.validate_rows(np.isnan(values[-1]), column, problem)
    return values[0] - values[1] if len(values) == 2 else values[0]


def is_by_side(names: Sequence[str], default: bool) -> bool:
    """Return whether columns are for the left and the right item, or else the winner and loser."""
    if len(names) == 2:
        first, second = map(normalize_header, names)
        for affixes, result in ((_OUTCOME_AFFIXES, False), (_SIDE_AFFIXES, True)):
            for old, new in affixes:
                if second in (re.sub(f"^{old}", new, first), re.sub(f"{old}$", new, first)):
                    return result
    return default


def _find_pair(names: Sequence[str], stem: str) -> list[int]:
    """Return the columns such as `length_a` and `length_b`, given the `stem` `length`."""
    keys, stem_key = list(map(normalize_header, names)), normalize_header(stem)
    candidates = [
        [template.format(stem=stem_key, affix=affix) for affix in affixes]
        for affixes in (*_OUTCOME_AFFIXES, *_SIDE_AFFIXES)
        for template in ("{stem}{affix}", "{affix}{stem}")
    ]
    pairs = [pair for pair in candidates if all(keys.count(key) == 1 for key in pair)]
    if len(pairs) != 1:
        raise DataError(
            f"the covariate {stem!r} is neither a column nor one pair such as {stem}_a and "
            f"{stem}_b among {format_names(names)}: name its columns with "
            "covariates={NAME: (FIRST, SECOND)} (--covariate NAME=FIRST,SECOND)"
        )
    return [keys.index(key) for key in pairs[0]]
