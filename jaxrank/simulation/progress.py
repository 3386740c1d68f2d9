"""The progress line of `sweep(progress=True)`."""

import sys
import time
from datetime import timedelta

_TERMINAL_INTERVAL_SECONDS, _LOG_INTERVAL_SECONDS = 0.2, 30.0


class ProgressPrinter:
    """Reports the trials of all settings on standard error: on one line in a terminal.

    Args:
        stage_count: the number of settings, or None if it is not known in advance.
    """

    def __init__(self, stage_count: int | None) -> None:
        self._stage_count = stage_count
        self._done_counts: dict[str, int] = {}
        self._resumed_count = 0
        self._start_time = self._print_time = time.monotonic()

    def __call__(self, stage: str, done_count: int, trial_count: int) -> None:
        if stage not in self._done_counts:  # A stage starts with the trials of the checkpoint.
            self._resumed_count += done_count
        self._done_counts[stage] = done_count
        total_done = sum(self._done_counts.values())
        total = trial_count * (self._stage_count or len(self._done_counts))
        now, is_terminal, is_last = time.monotonic(), sys.stderr.isatty(), total_done == total
        interval = _TERMINAL_INTERVAL_SECONDS if is_terminal else _LOG_INTERVAL_SECONDS
        if not is_last and now - self._print_time < interval:
            return
        self._print_time, elapsed = now, now - self._start_time
        line = f"{stage}: {total_done:,} of {total:,} trials in {_format_duration(elapsed)}"
        if not is_last and (computed_count := total_done - self._resumed_count):
            remaining = elapsed * (total - total_done) / computed_count
            line += f", about {_format_duration(remaining)} left"
        sys.stderr.write(f"\r{line}\x1b[K" + "\n" * is_last if is_terminal else f"{line}\n")
        sys.stderr.flush()


def _format_duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
