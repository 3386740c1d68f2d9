"""Plots of a fit, on any Matplotlib axes."""

__lazy_modules__ = ["matplotlib.axes", "matplotlib.axis", "matplotlib.pyplot", "matplotlib.ticker"]

from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.pyplot import subplots
from matplotlib.ticker import MaxNLocator

from jaxrank.errors import DataError
from jaxrank.io.escaping import escape_control_characters
from jaxrank.results.fit import Fit

_RANK_COLOR, _INNER_COLOR, _OUTER_COLOR = "#1c2b3a", "#3d7cc0", "#bcd5ee"
_MAX_LABEL_COUNT, _MAX_SPACED_BAR_COUNT, _MAX_BAR_COUNT, _BIN_COUNT = 40, 60, 250, 200
_MAX_LABEL_LENGTH, _POINTS_PER_LABEL = 14, 8
_MAX_POINT_COUNT = 1000


def plot_rank_intervals(fit: Fit, ax: Axes | None = None) -> Axes:
    """Plot each judged item's rank with its 50% and 90% intervals, best first.

    Above 250 items, the plot shows the medians of 200 equal bins.

    Args:
        fit: a fit with uncertainty.
        ax: the axes to draw on. By default, `pyplot` creates them.

    Returns:
        The axes.

    Raises:
        DataError: the model has no rank intervals.
    """
    if not fit.has_uncertainty:
        raise DataError(f"{type(fit.model).__name__} gives no rank intervals: fit BayesRank or BTL")
    ax = subplots(layout="constrained")[1] if ax is None else ax
    item_count = int(np.count_nonzero(fit.judged))
    order, x = fit.order[:item_count], np.arange(1, item_count + 1)
    width_points = 72 * ax.bbox.transformed(ax.figure.dpi_scale_trans.inverted()).width
    bar_width = min(0.8, item_count / 30) if item_count <= _MAX_SPACED_BAR_COUNT else 1
    for level, color in ((0.9, _OUTER_COLOR), (0.5, _INNER_COLOR)):
        low, high = (bound[order] for bound in fit.rank_interval(level))
        label = f"{level:.0%} interval"
        if item_count <= _MAX_BAR_COUNT:
            ax.bar(x, high - low + 0.8, bar_width, low - 0.4, color=color, linewidth=0, label=label)
        else:
            ax.fill_between(*_compute_medians(x, low, high), color=color, linewidth=0, label=label)
    if item_count <= _MAX_BAR_COUNT:
        marker_size = np.clip(0.55 * width_points / item_count, 1, 5)
        ax.plot(x, fit.rank[order], "o", color=_RANK_COLOR, markersize=marker_size, label="rank")
    else:
        ax.plot(*_compute_medians(x, fit.rank[order]), color=_RANK_COLOR, label="rank")
    _set_integer_ticks(ax.xaxis)
    _set_integer_ticks(ax.yaxis)
    if item_count <= min(_MAX_LABEL_COUNT, width_points / _POINTS_PER_LABEL):
        labels = [
            _truncate_label(escape_control_characters(item)) for item in fit.items[order].tolist()
        ]
        ax.set_xticks(x, labels, rotation=90, parse_math=False, usetex=False, fontsize="small")
    ax.set(xlabel="Work, best first", ylabel="Rank (1 is best)")
    ax.set(xlim=(0.3, item_count + 0.7), ylim=(item_count + 0.7, 0.3))
    font_size = np.clip(width_points / 36, 5, 9.5)
    ax.legend(loc="upper right", frameon=False, fontsize=font_size, handlelength=1, borderpad=0)
    return ax


def plot_reliability(fit: Fit, ax: Axes | None = None) -> Axes:
    """Plot a histogram of the reliability of the graders who have judgements.

    Args:
        fit: a fit of a model that estimates grader reliability.
        ax: the axes to draw on. By default, `pyplot` creates them.

    Returns:
        The axes.

    Raises:
        DataError: the fit has no grader reliability.
    """
    if not len(reliability := get_active_reliability(fit)):
        raise DataError("fit has no grader reliability: fit BayesRank or RBTL to named graders")
    ax = subplots(layout="constrained")[1] if ax is None else ax
    bins = int(np.clip(2 * np.sqrt(len(reliability)), 15, 50))
    # A range that includes 0 does not exaggerate small differences.
    x_range = min(reliability.min(), 0), max(reliability.max(), 0)
    ax.hist(reliability, bins, range=x_range, color=_INNER_COLOR, edgecolor="white", linewidth=0.5)
    _set_integer_ticks(ax.yaxis)
    ax.set(xlabel="Reliability (higher is better)", ylabel="Graders")
    return ax


def plot_marks(marks: np.ndarray, bands: Mapping[str, float], ax: Axes) -> Axes:
    """Plot a histogram of `marks`, with the lowest mark of each band that starts among them."""
    bin_count = int(np.clip(2 * np.sqrt(len(marks)), 8, 40))
    # Round edges keep each bar within one band, for the usual cutoffs.
    edges = MaxNLocator(bin_count, steps=[1, 2, 5, 10]).tick_values(marks.min(), marks.max())
    bins = np.round(edges, 9).tolist() if np.ptp(marks) else 1
    ax.hist(marks, bins, color=_INNER_COLOR, edgecolor="white", linewidth=0.5)
    ax.margins(y=0.15)
    for name, lowest_mark in sorted(bands.items(), key=lambda band: band[1])[1:]:
        if marks.min() < lowest_mark <= marks.max():
            ax.axvline(lowest_mark, color=_RANK_COLOR, linewidth=0.8, linestyle="--")
            label = _truncate_label(escape_control_characters(name))
            position = (lowest_mark, 1), (4, -10), ax.get_xaxis_transform(), "offset points"
            ax.annotate(label, *position, parse_math=False, usetex=False)
    _set_integer_ticks(ax.yaxis)
    ax.set(xlabel="Mark", ylabel="Pieces of work")
    return ax


def plot_staff_marks(peer_mean: np.ndarray, staff_mean: np.ndarray, ax: Axes) -> Axes:
    """Plot the staff's mark of each item against the plain mean of its peers' marks."""
    stride = -(-len(peer_mean) // _MAX_POINT_COUNT)
    ax.plot(peer_mean[::stride], staff_mean[::stride], "o", color=_INNER_COLOR, alpha=0.6, mew=0)
    ax.autoscale_view()
    ax.autoscale(False)
    ax.axline((0, 0), slope=1, color=_RANK_COLOR, linewidth=0.8, linestyle="--")
    ax.set(xlabel="Plain mean of the peers' marks", ylabel="Staff's mark")
    return ax


def get_active_reliability(fit: Fit) -> np.ndarray:
    return fit.reliability[np.isfinite(fit.reliability) & (fit.grader_judgements > 0)]


def _set_integer_ticks(axis: Axis) -> None:
    axis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    axis.set_major_formatter("{x:,.0f}")


def _compute_medians(*rows: np.ndarray) -> np.ndarray:
    """Return the median of each row within each of `_BIN_COUNT` equal bins."""
    bins = np.array_split(np.stack(rows), _BIN_COUNT, axis=1)
    return np.stack([np.median(values, axis=1) for values in bins], axis=1)


def _truncate_label(label: str) -> str:
    return label if len(label) <= _MAX_LABEL_LENGTH else label[: _MAX_LABEL_LENGTH - 1] + "…"
