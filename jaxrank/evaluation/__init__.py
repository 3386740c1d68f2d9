"""Evaluation of a fit: against true scores, against held-out judgements, and per grader."""

from jaxrank.evaluation.agreement import kendall_tau, separation_reliability, split_halves
from jaxrank.evaluation.flags import flag_graders
from jaxrank.evaluation.misfit import grader_misfit, item_misfit
from jaxrank.evaluation.validation import cross_validate, prediction_errors

__all__ = ["cross_validate", "flag_graders", "grader_misfit", "item_misfit", "kendall_tau"]
__all__ += ["prediction_errors", "separation_reliability", "split_halves"]
