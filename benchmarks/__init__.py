"""Benchmarks. Run one as `python -m benchmarks NAME` or `python -m benchmarks.NAME`."""

import os
import sys
from importlib import import_module


def _import_jaxrank_from_python_path() -> None:
    """Let PYTHONPATH select the jaxrank to measure: `python -m` prefers the working directory."""
    original_path = sys.path.copy()
    sys.path[:0] = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    try:
        import_module("jaxrank")
    finally:
        sys.path[:] = original_path


_import_jaxrank_from_python_path()
