"""Conversion of a long table to judgements, with one parser per kind of row."""

import numpy as np

from jaxrank.data import Judgements
from jaxrank.data.labels import format_count
from jaxrank.io.layouts.accounting import validate_unused_columns
from jaxrank.io.layouts.comparisons import parse_pairs, parse_sides, parse_wins
from jaxrank.io.layouts.description import describe_layout
from jaxrank.io.layouts.ids import describe_ids, validate_ids
from jaxrank.io.layouts.long_table import LongTable
from jaxrank.io.layouts.marks import parse_marks
from jaxrank.io.layouts.rankings import parse_choices, parse_rankings
from jaxrank.io.layouts.repeats import resolve_repeats
from jaxrank.io.layouts.shapes import SHAPES

PARSERS = {
    "pairs": parse_pairs,
    "sides": parse_sides,
    "wins": parse_wins,
    "rankings": parse_rankings,
    "choices": parse_choices,
    "marks": parse_marks,
}


def build_judgements(long: LongTable) -> Judgements:
    parsed = PARSERS[SHAPES[long.shape].parser](long)
    validate_unused_columns(parsed.long)
    validate_ids(parsed.long)
    data, _ = resolve_repeats(parsed)
    data.notes += (*_describe_unknown_graders(parsed.long), *describe_ids(data))
    data.notes += tuple(describe_layout(long))
    return data


def drop_superseded_rows(long: LongTable) -> LongTable:
    """Return the table without the submissions that their graders replaced."""
    _, superseded_lines = resolve_repeats(PARSERS[SHAPES[long.shape].parser](long))
    return long.take(~np.isin(long.table.lines, superseded_lines))


def _describe_unknown_graders(long: LongTable) -> list[str]:
    if long.graders[1] is None or not (mask := long.find_placeholders("grader")).any():
        return []
    count = format_count(len(np.unique(long.table.lines[mask])), "row")
    return [f"Kept {count} with a placeholder for the grader: each counts as a separate grader."]
