"""A sweep's finished batches, in memory and in a file."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

import jaxrank
from jaxrank.errors import DataError
from jaxrank.io.atomic import write_atomically
from jaxrank.simulation.measurement import Columns

_FORMAT = 2


class SweepCheckpoint:
    """Batches by setting and first trial. The file holds JSON Lines: a header, then the batches.

    Raises:
        DataError: if `path` exists and was not written with the same `header`.
    """

    def __init__(self, path: Path | None, header: Mapping[str, object]) -> None:
        self.path = path
        self.batches: dict[tuple[str, int], Columns] = {}
        versions = {"jaxrank": jaxrank.__version__, "format": _FORMAT}
        if path is not None and path.exists():
            self._read_batches(path, versions, header)
        elif path is not None:
            with write_atomically(path) as temporary_path:
                temporary_path.write_text(json.dumps({**versions, **header}) + "\n", "utf-8")

    def add_batch(self, setting: str, start: int, columns: Columns) -> None:
        self.batches[setting, start] = columns
        if self.path is not None:
            with self.path.open("a", encoding="utf-8") as file:
                file.write(json.dumps([setting, start, encode_columns(columns)]) + "\n")

    def _read_batches(
        self, path: Path, versions: Mapping[str, object], header: Mapping[str, object]
    ) -> None:
        *lines, partial_line = (content := path.read_bytes()).split(b"\n")
        try:
            saved, *records = map(json.loads, lines)
            is_same_version = saved["jaxrank"] and versions.items() <= saved.items()
            if is_same_version:
                self.batches = {(key, start): decode_columns(x) for key, start, x in records}
        except (ValueError, TypeError, KeyError, AttributeError):
            problem = f"{path} is not a sweep's checkpoint, or is corrupt: use another path"
            raise DataError(problem) from None
        if not is_same_version:
            raise DataError(
                f"{path} was written by another version of jaxrank, and results of different "
                "versions are never mixed: use another path"
            )
        if differing := [key for key in header if saved.get(key) != header[key]]:
            raise DataError(
                f"{path} has results for other {' and '.join(differing)}, which are never mixed: "
                "repeat the sweep that wrote it, with the same code and values in every "
                "user-defined part, or use another path"
            )
        if partial_line:  # The process was killed during a write.
            os.truncate(path, len(content) - len(partial_line))


def encode_columns(columns: Columns) -> dict[str, Any]:
    """Return `columns` as JSON values, from which `decode_columns` restores every bit."""
    return {name: [values.dtype.str, values.tolist()] for name, values in columns.items()}


def decode_columns(encoded: Mapping[str, Any]) -> Columns:
    """Invert `encode_columns`."""
    return {name: np.array(values, dtype) for name, (dtype, values) in encoded.items()}
