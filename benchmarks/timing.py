"""Measurement of time and memory."""

import resource
import signal
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import NamedTuple

import numpy as np

import jaxrank

MAX_SCORE_ERROR = 1e-3
"""Two fits count as equally accurate if every score of both is this close to its exact value."""


class Timing[Result](NamedTuple):
    first_seconds: float
    warm_seconds: float
    result: Result


class TunedRun(NamedTuple):
    seconds: float
    error: float
    tolerance: float


def time_call[Result](function: Callable[[], Result]) -> tuple[float, Result]:
    """Return the duration of one call in seconds, and its result."""
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def time_calls[Result](function: Callable[[], Result], repeat_count: int = 3) -> Timing[Result]:
    """Time the first call, which compiles, and take the median of `repeat_count` more."""
    first_seconds, result = time_call(function)
    durations = []
    for _ in range(repeat_count):
        seconds, result = time_call(function)
        durations.append(seconds)
    return Timing(first_seconds, statistics.median(durations), result)


def fit_and_wait(*arguments, **options) -> "jaxrank.Fit":
    """Call `jaxrank.fit` and read the scores, so that a timing includes any deferred work."""
    fit = jaxrank.fit(*arguments, **options)
    np.asarray(fit.score)
    return fit


def find_loosest_tolerance(
    solve: Callable[[float], np.ndarray],
    tolerance: float,
    expected: np.ndarray,
    timeout_seconds: float,
    max_error: float = MAX_SCORE_ERROR,
) -> TunedRun | None:
    """Divide `tolerance` by 3 until `solve(tolerance)` is within `max_error` of `expected`.

    Return None if a call exceeds `timeout_seconds`, or if 8 tolerances all fail.
    """
    with suppress(TimeoutError):
        for _ in range(8):
            with raise_on_timeout(timeout_seconds):
                seconds, score = time_call(partial(solve, tolerance))
            error = compute_max_error(score, expected)
            if error <= max_error:
                return TunedRun(seconds, error, tolerance)
            if seconds > timeout_seconds:
                break
            tolerance /= 3
    return None


def compute_max_error(actual: np.ndarray, expected: np.ndarray) -> float:
    return float(np.abs(actual - expected).max())


@contextmanager
def raise_on_timeout(timeout_seconds: float) -> Iterator[None]:
    def handle_alarm(*_: object) -> None:
        raise TimeoutError

    signal.signal(signal.SIGALRM, handle_alarm)
    signal.setitimer(signal.ITIMER_REAL, timeout_seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def get_peak_gigabytes(usage: resource.struct_rusage | None = None) -> float:
    """Return the peak resident memory of this process, or of the child that `usage` describes.

    A child's peak starts at its parent's.
    """
    usage = usage or resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
