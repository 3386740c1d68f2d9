"""Judgements by criterion, from a column that names it or from one column of marks for each."""

import re
from collections.abc import Mapping

import numpy as np

from jaxrank.data import DataError, Judgements, Pool, Scores
from jaxrank.io.headers import find_named_columns, format_names, normalize_header
from jaxrank.io.layouts import stacking
from jaxrank.io.layouts.long_table import LongTable
from jaxrank.io.layouts.shapes import SHAPES


def find_criteria(long: LongTable) -> tuple[LongTable, int]:
    """Return a table with one judgement or ranking entry per row, and its column of criteria."""
    if long.shape != "rubric":
        if columns := stacking.find_criterion_label_columns(long.get_free_names(), long.options):
            return _select_criteria(long, columns[-1]), columns[-1]
        if SHAPES[long.shape].parser != "marks" or long.is_stacked:
            raise DataError(
                f"none of the columns {format_names(long.table.names[: long.source_width])} is a "
                "criterion: name it with criterion=NAME (--column criterion=NAME)"
            )
        long = stacking.stack_criteria(long)
    return long, len(long.table.names) - 1


def combine_criteria(long: LongTable, criteria: Mapping[str, Judgements]) -> Judgements:
    """Return judgements with a criterion column. Only a rubric's columns keep their order."""
    names = list(criteria) if long.shape == "rubric" else sorted(criteria)
    (data,) = Pool.of([criteria[name] for name in names]).parts
    common = set.intersection(*(set(part.notes) for part in criteria.values()))
    notes = (x if x in common else f"{name}: {x}" for name in names for x in criteria[name].notes)
    index = np.arange(len(names), dtype=np.int32).repeat([len(criteria[name]) for name in names])
    unique_notes = tuple(sorted(dict.fromkeys(notes), key=common.__contains__))
    return data._replace(criterion=index, criteria=np.array(names, object), notes=unique_notes)


def align_criteria(
    long: LongTable, column: int, criteria: Mapping[str, Judgements]
) -> dict[str, Judgements]:
    """Sort ordinal criteria by name. Marks keep the table's order, and get the labels of all."""
    names = list(dict.fromkeys(long.table.map_cells(column)))
    if SHAPES[long.shape].parser != "marks":
        return {name: criteria[name] for name in sorted(names)}
    items = np.unique(np.concatenate([data.items for data in criteria.values()]))
    graders = np.unique(np.concatenate([data.graders for data in criteria.values()]))
    aligned: dict[str, Judgements] = {}
    for name in names:
        data = criteria[name]
        assert isinstance(data, Scores)
        grader = None if data.grader is None else graders.searchsorted(data.graders)[data.grader]
        aligned[name] = data._replace(
            items=items,
            item=items.searchsorted(data.items)[data.item].astype(np.int32),
            graders=graders,
            grader=None if grader is None else grader.astype(np.int32),
        )
    return aligned


def parse_maxima(long: LongTable, column: int) -> dict[str, float]:
    matches = map(stacking.CRITERION_MAXIMUM.fullmatch, long.table.list_values(column))
    return {match[0]: float(match[1]) for match in matches if match}


def _select_criteria(long: LongTable, column: int) -> LongTable:
    """Keep the rows of the criteria that the caller named, or else of all but a total."""
    table, selected = long.table, long.options.criteria
    if isinstance(selected, bool):
        is_total = table.map_cells(column, _is_total, bool)
        return long.drop_rows(is_total, "row", "with a total of the criteria")
    labels = table.list_values(column)
    for name in selected:
        if not find_named_columns(labels, name):
            problem = f"no row has the criterion {name!r}; the values are {format_names(labels)}"
            raise DataError(problem, column=table.names[column])
    kept = {labels[index] for name in selected for index in find_named_columns(labels, name)}
    is_other = table.map_cells(column, lambda text: text not in kept, bool)
    return long.drop_rows(is_other, "row", "of other criteria")


def _is_total(name: str) -> bool:
    return bool(re.fullmatch(stacking.TOTAL, normalize_header(name)))
