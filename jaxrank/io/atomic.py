"""Atomic file writes."""

from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory


@contextmanager
def write_atomically(path: str | PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path on `path`'s file system; rename it to `path` if nothing is raised."""
    target = Path(path)
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: directory {target.parent} does not exist")
    with TemporaryDirectory(prefix=".jaxrank-", dir=target.parent) as directory:
        temporary_path = Path(directory) / target.name
        yield temporary_path
        temporary_path.replace(target)
