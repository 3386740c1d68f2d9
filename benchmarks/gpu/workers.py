"""Worker processes. The parent never opens the device, and survives a worker's crash or timeout."""

import multiprocessing
import os
import time
import warnings
from collections.abc import Mapping
from multiprocessing.pool import AsyncResult, Pool
from unittest.mock import patch

import jax

CPU_ENVIRONMENT = {"JAX_PLATFORMS": "cpu"}
# Workers share the device's memory, and each compiles its own programs.
DEVICE_ENVIRONMENT = {
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "JAX_ENABLE_COMPILATION_CACHE": "false",
}


class WorkerError(Exception):
    """A task raised an exception, crashed or timed out."""


def create_pool(environment: Mapping[str, str], process_count: int | None = None) -> Pool:
    """Start workers with `environment`; by default several, since compilation dominates a check."""
    process_count = process_count or min(max((os.cpu_count() or 1) // 3, 1), 5)
    # JAX reads the variables on import, which precedes the initializer.
    with patch.dict(os.environ, environment):
        return multiprocessing.get_context("spawn").Pool(
            process_count, _ignore_convergence_warnings
        )


def wait_for_result[Result](task: AsyncResult[Result], deadline: float) -> Result:
    """Return the result of `task`, waiting at most until `time.monotonic()` reaches `deadline`."""
    try:
        return task.get(max(deadline - time.monotonic(), 0))
    except multiprocessing.TimeoutError:
        raise WorkerError("the worker crashed or exceeded --timeout-seconds") from None
    except Exception as error:
        raise WorkerError(f"{error!r:.300}") from error


def describe_device() -> tuple[str, str]:
    device = jax.devices()[0]
    return device.platform, device.device_kind


def _ignore_convergence_warnings() -> None:
    """The results record convergence where it matters."""
    warnings.filterwarnings("ignore", ".*did not converge")
