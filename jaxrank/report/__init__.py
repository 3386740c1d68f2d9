"""Plots, the HTML report and feedback pages. Matplotlib and Jinja are imported on first use."""

from jaxrank.report.feedback import write_feedback
from jaxrank.report.page import write_report
from jaxrank.report.plots import plot_rank_intervals, plot_reliability

__all__ = ["plot_rank_intervals", "plot_reliability", "write_feedback", "write_report"]
