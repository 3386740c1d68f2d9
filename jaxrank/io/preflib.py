"""PrefLib's ordinal files: `# KEY: value` lines, then orders such as `13: 1,{4,3},2`."""

import re

import numpy as np

from jaxrank.data import DataError, Rankings
from jaxrank.data.rankings import compute_segment_indices
from jaxrank.io.columns import create_text_array, normalize_text
from jaxrank.io.table import UNDECODED_TEXT

MAX_ENTRIES = 200_000_000

_METADATA = re.compile(r"#\s*([^:]*?)\s*:\s*(.*)")
_UNUSED_METADATA = re.compile(r"#(?!\s*ALTERNATIVE NAME)", re.IGNORECASE)
_GROUP = r"(?:\d+|\{\d+(?:,\d+)*\})"
_ORDER = re.compile(rf"(\d{{1,18}}):({_GROUP}(?:,{_GROUP})*)")


def read_preflib(text: str) -> Rankings:
    """A count is that many separate voters, who are numbered in the order of the file."""
    lines = [line.strip() for line in re.split(r"\r\n?|\n", text)]
    for line_number, line in enumerate(lines, start=1):
        if UNDECODED_TEXT.substring in line and not _UNUSED_METADATA.match(line):
            problem = UNDECODED_TEXT.problem.replace("{}", repr(line[:80]))
            raise DataError(problem, line_number, unit="line")
    if text.lstrip()[0].isdigit():
        lines = _convert_old_format(lines)
    matches = filter(None, map(_METADATA.fullmatch, lines))
    metadata = {" ".join(match[1].upper().split()): match[2] for match in matches}
    if (kind := metadata.get("DATA TYPE", "soc")).lower() not in ("soc", "soi", "toc", "toi"):
        raise DataError(f"PrefLib data of type {kind!r} has no rankings: use soc, soi, toc or toi")
    name_keys = [key for key in metadata if key.startswith("ALTERNATIVE NAME ")]
    labels = normalize_text(create_text_array(metadata[key] for key in name_keys)).to_pylist()
    names = {key.split()[-1]: label for key, label in zip(name_keys, labels, strict=True)}
    if len(set(names.values()) - {""}) < len(names):
        names = {key: f"{name} ({key})".lstrip() for key, name in names.items()}
    items = sorted(names.values())
    item_index = {name: index for index, name in enumerate(items)}
    item, level, lengths, counts = [], [], [], []
    for line_number, line in enumerate(lines, start=1):
        if not line or line.startswith("#"):
            continue
        if not (match := _ORDER.fullmatch(re.sub(r"\s*([:,{}])\s*", r"\1", line))):
            problem = "an order is written as a count and its alternatives, as in 13: 1,{4,3},2"
            raise DataError(problem, line_number, unit="line")
        groups = [group.strip("{}").split(",") for group in re.findall(_GROUP, match[2])]
        keys = [key for group in groups for key in group]
        if unknown := set(keys) - names.keys():
            problem = f"alternative {min(unknown)} has no ALTERNATIVE NAME line: add one"
            raise DataError(problem, line_number, unit="line")
        if len(set(keys)) < len(keys):
            problem = "an alternative is in this order twice: remove one"
            raise DataError(problem, line_number, unit="line")
        item += [item_index[names[key]] for key in keys]
        level += [index for index, group in enumerate(groups) for _ in group]
        lengths.append(len(keys))
        counts.append(int(match[1]))
    _validate_counts(metadata, counts, lengths)
    length, start = np.repeat(lengths, counts), np.repeat(np.cumsum(lengths) - lengths, counts)
    entries = np.repeat(start, length) + compute_segment_indices(length)
    voter = np.arange(len(length))
    data = Rankings.from_flat(
        np.take(item, entries), length, voter, len(items), level=np.take(level, entries)
    )
    digit_count = len(str(len(voter)))
    data = data.with_labels(items, [f"voter {i + 1:0{digit_count}}" for i in range(len(voter))])
    data.notes += ("Read as the PrefLib layout: a count is that many separate voters.",)
    return data


def _convert_old_format(lines: list[str]) -> list[str]:
    """Rewrite each line of the format that PrefLib used until 2022.

    It has the number of alternatives; `1,name` for each; the number of voters, the sum of the
    counts and the number of distinct orders; and then orders such as `13,1,{4,3},2`.
    """
    first, *others = (index for index, line in enumerate(lines) if line)
    alternative_count, converted = int(lines[first]), [""] * len(lines)
    for order, index in enumerate(others):
        key, _, rest = lines[index].partition(",")
        if order < alternative_count:
            converted[index] = f"# ALTERNATIVE NAME {key}: {rest}"
        elif order > alternative_count:
            converted[index] = f"{key}: {rest}"
        elif totals := re.fullmatch(r"\s*(\d+),\s*\d+", rest):
            converted[index] = f"# NUMBER VOTERS: {totals[1]}"
        else:
            problem = f"expected three totals after the {alternative_count} names, as in 5,5,2"
            raise DataError(problem, index + 1, unit="line")
    return converted


def _validate_counts(metadata: dict[str, str], counts: list[int], lengths: list[int]) -> None:
    if not (voter_count := sum(counts)):
        raise DataError("there are no orders under the header")
    if (stated := metadata.get("NUMBER VOTERS", str(voter_count))) != str(voter_count):
        raise DataError(
            f"the header states {stated} voters but the counts sum to {voter_count}: "
            "download the complete file, or correct NUMBER VOTERS"
        )
    entry_count = sum(count * length for count, length in zip(counts, lengths, strict=True))
    if entry_count > MAX_ENTRIES:
        raise DataError(f"{entry_count:,} ranking entries exceed the limit of {MAX_ENTRIES:,}")
