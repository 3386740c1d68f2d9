"""One answer in the report."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

type Severity = Literal["good", "check", "bad", "plain"]

MAX_EXAMPLE_COUNT = 12


class Finding(NamedTuple):
    """`examples` holds the first few of `total_count` labels, each with a remark."""

    severity: Severity
    answer: str
    detail: str = ""
    examples: Sequence[tuple[object, str]] = ()
    total_count: int = 0
