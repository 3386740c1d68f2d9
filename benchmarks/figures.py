"""The location and style of the documentation's figures."""

from pathlib import Path

from matplotlib.figure import Figure

IMAGE_DIRECTORY = Path(__file__).parents[1] / "docs" / "images"


def create_figure(size: tuple[float, float], row_count=1, column_count=1, **subplot_options):
    """Return a figure and its grid of axes."""
    figure = Figure(size, layout="constrained")
    grid = figure.subplots(row_count, column_count, **subplot_options)
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, grid
