"""Plots of a sweep's table."""

from collections.abc import Sequence
from typing import cast

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from jaxrank.errors import DataError

_AXIS_LABELS = {
    "reviews": "reviews per item",
    "size": "items per bundle",
    "tau": "Kendall's τ",
    "rmse": "root mean square error",
    "coverage": "coverage of the rank intervals",
    "width": "ranks per interval",
}
_DERIVED_COLUMNS = "refit_every", "method", "model", "truth", "misfits", "reviews"
_CATEGORY_WIDTH = 0.4


def plot_metrics(
    table: pd.DataFrame,
    settings: Sequence[str],
    x: str | None,
    metrics: Sequence[str],
    axes: Axes | None,
) -> Figure:
    """Draw one panel per metric. `settings` are the columns of `table` that identify a row."""
    if axes is not None and len(metrics) > 1:
        raise DataError("axes holds one panel: give one name for y, or omit axes")
    panels = [axes]
    if axes is None:
        figure = Figure(figsize=(2 + 4 * len(metrics), 4), layout="constrained")
        panels = list(figure.subplots(1, len(metrics), squeeze=False)[0])
    grid = table[list(settings)]
    x = x or _choose_x(grid)
    columns = _find_line_columns(grid, x)
    for panel, metric in zip(cast(list[Axes], panels), metrics, strict=True):
        _draw_panel(panel, table, x, metric, columns)
    for text in cast(Axes, panels[0]).legend().get_texts() if columns else ():
        text.set_parse_math(False)
    return cast(Figure, cast(Axes, panels[0]).figure)


def _draw_panel(axes: Axes, table: pd.DataFrame, x: str, y: str, columns: list[str]) -> None:
    lines = list(table.groupby(columns, sort=False, dropna=False)) if columns else [((), table)]
    categories = None if pd.api.types.is_numeric_dtype(table[x]) else pd.Index(table[x].unique())
    for index, (values, rows) in enumerate(lines):
        settings = zip(columns, values, strict=True)
        label = ", ".join(v if isinstance(v, str) else f"{name} {v:g}" for name, v in settings)
        rows = rows.sort_values(x)
        position, style = rows[x].to_numpy(), "o-"
        if categories is not None:  # Offsets keep the error bars of one category apart.
            offset = _CATEGORY_WIDTH * ((index + 0.5) / len(lines) - 0.5)
            position, style = categories.get_indexer(rows[x]) + offset, "o"
        error = rows[f"{y}_se"].fillna(0)
        axes.errorbar(position, rows[y], error, fmt=style, capsize=3, label=label)
    if categories is not None:
        rotation = 20 if sum(len(str(name)) for name in categories) > 40 else 0
        axes.set_xticks(np.arange(len(categories)), categories, parse_math=False, rotation=rotation)
        axes.set_xlim(-0.5, len(categories) - 0.5)
    elif pd.api.types.is_integer_dtype(table[x]):
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set_xlabel(_AXIS_LABELS.get(x, x), parse_math=False)
    axes.set_ylabel(_AXIS_LABELS.get(y, y), parse_math=False)
    axes.grid(alpha=0.3)


def _choose_x(grid: pd.DataFrame) -> str:
    """Return the numeric column with the most values, or else the text column with the most."""
    numeric_counts = grid.select_dtypes("number").nunique()
    return str((numeric_counts if numeric_counts.max() > 1 else grid.nunique()).idxmax())


def _find_line_columns(grid: pd.DataFrame, x: str) -> list[str]:
    """Return a minimal set of columns that identifies a row given `x`, with short values."""
    columns = [name for name in grid if name != x]
    for name in [*_DERIVED_COLUMNS, *reversed(columns)]:
        remaining = [column for column in columns if column != name]
        if not grid.duplicated([x, *remaining]).any():
            columns = remaining
    return columns
