"""JAX's persistent compilation cache, so that each size bucket is compiled once per user."""

import os
import re
import warnings
from glob import escape
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

MAX_CACHE_BYTES = 256 * 2**20
_READ_ERROR = re.compile(r"Error reading persistent compilation cache entry for '(.+?)':")


def enable_compilation_cache() -> None:
    """Set the variables that JAX reads on import, unless JAX_COMPILATION_CACHE_DIR is defined."""
    if "JAX_COMPILATION_CACHE_DIR" in os.environ:
        return
    directory = user_cache_path("jaxrank", appauthor=False)
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = directory.stat()
    except OSError:
        return
    # Cache entries are executable code, so other users must have no access to the directory.
    is_shared = hasattr(os, "getuid") and (status.st_uid != os.getuid() or status.st_mode & 0o077)
    if is_shared or not os.access(directory, os.W_OK):
        return
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(directory)
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(MAX_CACHE_BYTES))


def replace_unreadable_entries() -> None:
    """Delete a program's entries when JAX warns that it cannot read one, such as a truncated file.

    JAX then compiles the program, but stores it only if the entry does not exist. Its warning names
    the program and not the entry.
    """
    show_warning = warnings.showwarning

    def handle_warning(message: Warning | str, *arguments: Any, **keywords: Any) -> None:
        directory = Path(os.environ.get("JAX_COMPILATION_CACHE_DIR", ""))
        match = _READ_ERROR.match(str(message))
        entries = list(directory.glob(f"{escape(match[1])}-*-cache")) if match else []
        if not (entries and os.access(directory, os.W_OK)):
            show_warning(message, *arguments, **keywords)
            return
        for entry in entries:
            entry.unlink(missing_ok=True)

    warnings.filterwarnings("always", _READ_ERROR.pattern)
    warnings.showwarning = handle_warning  # type: ignore[assignment]
