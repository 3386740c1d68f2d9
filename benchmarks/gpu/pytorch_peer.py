"""BTL's posterior mode at prior sd 1 by `torch.optim.LBFGS`, from host arrays to host scores."""

from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np
import torch

from benchmarks.console import Row
from benchmarks.datasets import ComparisonArrays
from benchmarks.timing import compute_max_error, find_loosest_tolerance, time_call, time_calls

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TIMEOUT_SECONDS = 3 if DEVICE == "cuda" else 60


class Settings(NamedTuple):
    line_search: str | None
    is_rescaled: bool
    """LBFGS limits its first step to an L1 norm of 1; rescaling the variables lengthens it."""
    history_size: int


def fit_lbfgs(
    arrays: ComparisonArrays,
    settings: Settings,
    tolerance: float,
    dtype: torch.dtype = torch.float32,
) -> np.ndarray:
    """Return the scores once no component of the gradient exceeds `tolerance`."""
    item_count = len(arrays.true_score)
    scale = item_count / 2 if settings.is_rescaled else 1.0
    winner = torch.from_numpy(arrays.winner).to(DEVICE)
    loser = torch.from_numpy(arrays.loser).to(DEVICE)
    variables = torch.zeros(item_count, dtype=dtype, device=DEVICE)
    optimizer = torch.optim.LBFGS(
        [variables],
        max_iter=60,
        tolerance_grad=scale * tolerance,
        tolerance_change=0.0,
        history_size=settings.history_size,
        line_search_fn=settings.line_search,
    )

    def compute_loss_and_gradient() -> torch.Tensor:
        # The analytic gradient avoids autograd's intermediate arrays.
        score = scale * variables
        deficit = score.index_select(0, loser).sub_(score.index_select(0, winner))
        loss_probability = deficit.sigmoid()
        gradient = score.clone().index_add_(0, loser, loss_probability)
        variables.grad = gradient.index_add_(0, winner, loss_probability, alpha=-1).mul_(scale)
        if settings.line_search is None:
            return torch.zeros(())  # only the line search uses the loss
        # A float32 sum is too coarse for the line search on millions of rows.
        likelihood = torch.nn.functional.softplus(deficit).sum(dtype=torch.float64)
        return likelihood + score.square().sum(dtype=torch.float64) / 2

    optimizer.step(compute_loss_and_gradient)
    return (scale * variables).cpu().numpy()


def measure_lbfgs(arrays: ComparisonArrays, jaxrank_score: np.ndarray) -> Row:
    """Time the fastest settings, at the loosest tolerance that is within 1e-3 of a float64 run."""
    reference_settings = Settings("strong_wolfe", False, 10)
    expected = fit_lbfgs(arrays, reference_settings, 1e-5, torch.float64)
    fit_lbfgs(arrays, reference_settings, 1e-2)  # loads the float32 kernels
    candidates, timeout_seconds = [], TIMEOUT_SECONDS
    for settings in map(Settings._make, product((None, "strong_wolfe"), (True, False), (3, 10))):
        solve = partial(fit_lbfgs, arrays, settings)
        if run := find_loosest_tolerance(solve, 1e-2, expected, timeout_seconds):
            seconds = min(run.seconds, time_call(partial(solve, run.tolerance))[0])
            candidates.append((seconds, settings, run.tolerance))
            timeout_seconds = min(timeout_seconds, 2 * seconds)  # abandons diverging settings
    if not candidates:
        raise RuntimeError("no L-BFGS settings came within 1e-3 of the float64 scores")
    _, settings, tolerance = min(candidates, key=lambda candidate: candidate[0])
    timing = time_calls(partial(fit_lbfgs, arrays, settings, tolerance))
    return {
        "students": f"{len(expected):,}",
        "PyTorch": f"{torch.__version__}, {DEVICE}",
        "PyTorch scores, ms": 1000 * timing.warm_seconds,
        "settings": f"{settings}, tolerance {tolerance:.1e}",
        "max difference from jaxrank": compute_max_error(timing.result, jaxrank_score),
        "PyTorch error": compute_max_error(timing.result, expected),
        "jaxrank error": compute_max_error(jaxrank_score, expected),
    }
