"""The files of students' pages: their names, and pages that an earlier run left behind."""

import hashlib
import re
import sys
import unicodedata
from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from pathlib import Path

import numpy as np

from jaxrank.data.labels import format_count, format_labels
from jaxrank.errors import DataError

_UNSAFE_CHARACTER = re.compile(r"[^\w.@+ -]|^[-. ]|[. ]$")
_WINDOWS_DEVICE_NAME = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE)
_MAX_STEM_BYTES = 120
_PAGE_SIGNATURE = b'<link rel="icon" href="data:,">', b"<title>Feedback for "
_CHECKSUM_PREFIX = "<!-- jaxrank "


def create_file_names(students: Sequence[Hashable]) -> list[str]:
    """Return names that are valid and distinct on any file system. An unsafe id gets a digest."""
    occurrences = Counter(str(student).casefold() for student in students)
    names, encoding = [], sys.getfilesystemencoding()
    for student in students:
        text = str(student)
        truncated = text.encode(encoding, "replace")[:_MAX_STEM_BYTES].decode(encoding, "ignore")
        stem = _UNSAFE_CHARACTER.sub("_", truncated)
        if _WINDOWS_DEVICE_NAME.fullmatch(stem):
            stem = f"_{stem}"
        if stem != text or occurrences[text.casefold()] > 1:
            stem += "~" + hashlib.sha256(ascii(student).encode()).hexdigest()[:12]
        names.append(f"{stem}.html")
    return names


def append_checksum(page: str, file_name: str) -> str:
    """Add a comment that no longer matches once the page is edited, renamed or copied."""
    stem = unicodedata.normalize("NFC", Path(file_name).stem)
    # Masking the id ties the page to its name, while teammates' pages differ only in that id.
    content = page.replace(stem, "\0") if f"<bdi>{stem}</bdi>" in page else stem + page
    return f"{page}{_CHECKSUM_PREFIX}{hashlib.sha256(content.encode()).hexdigest()} -->\n"


def find_former_pages(directory: Path, file_names: Collection[str], overwrite: bool) -> list[Path]:
    """Return the unchanged pages in `directory` that are not among `file_names`.

    Raises:
        DataError: there are such pages and `overwrite` is false, or a page may hold user edits.
    """
    unchanged: list[Path] = []
    changed: list[Path] = []
    for path in sorted(directory.glob("*.html")):
        if path.name in file_names or not path.is_file():
            continue
        content = path.read_bytes()
        if all(fragment in content for fragment in _PAGE_SIGNATURE):
            page = content.decode(errors="replace").rpartition(_CHECKSUM_PREFIX)[0]
            is_unchanged = append_checksum(page, path.name).encode() == content
            (unchanged if is_unchanged else changed).append(path)
    if changed:
        raise DataError(
            f"{_describe_pages(directory, changed)}. jaxrank deletes no page that may have been "
            "edited: move each, or use another directory"
        )
    if unchanged and not overwrite:
        raise DataError(
            f"{_describe_pages(directory, unchanged)}: use another directory, or delete them with "
            "overwrite=True (--overwrite)"
        )
    return unchanged


def _describe_pages(directory: Path, paths: Sequence[Path]) -> str:
    names = format_labels(np.array([path.name for path in paths], object))
    return f"{directory} has {format_count(len(paths), 'page')} for no student in this run, {names}"
