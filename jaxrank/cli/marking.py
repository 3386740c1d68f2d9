"""The options of `jaxrank fit` that turn estimates into final marks."""

__lazy_modules__ = ["jaxrank.io.headers"]

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from typer import BadParameter

from jaxrank.cli.options import parse_numbers, parse_pairs
from jaxrank.errors import DataError
from jaxrank.io.headers import find_named_columns

if TYPE_CHECKING:
    from jaxrank.cli.course import Course

type MarkRange = tuple[float, float]


@dataclass(frozen=True)
class MarkingOptions:
    """The parsed options. Names match as column names do, whatever their case and spacing.

    Attributes:
        criteria: the range of each criterion that was named, if it was given.
        weights: by the name of a criterion or of an assignment.
    """

    mark_range: MarkRange | None
    bands: dict[str, float] | None
    criteria: dict[str, MarkRange | None]
    weights: dict[str, float]
    rounding_step: float | None
    missing_is_zero: bool

    @classmethod
    def parse(
        cls,
        mark_range: str | None,
        bands: str | None,
        criteria: list[str] | None,
        weights: list[str] | None,
        rounding_step: float | None,
        missing_is_zero: bool,
    ) -> Self:
        if rounding_step is not None and not 1e-6 <= rounding_step < math.inf:
            raise BadParameter("expected a positive number, such as 0.5", param_hint="--round-to")
        entries = [entry if "=" in entry else f"{entry}=" for entry in criteria or []]
        weight_by_name = _parse_named_numbers(weights, "--weight")
        if not all(0 <= weight < math.inf for weight in weight_by_name.values()):
            raise BadParameter("a weight must be finite and not negative", param_hint="--weight")
        return cls(
            None if mark_range is None else _parse_range(mark_range, "--mark-range"),
            None if bands is None else _parse_named_numbers(bands.split(","), "--bands"),
            {
                name: _parse_range(text if "," in text else f"0,{text}", "--criterion")
                if text
                else None
                for name, text in parse_pairs(entries, "--criterion").items()
            },
            weight_by_name,
            rounding_step,
            missing_is_zero,
        )

    def get_criterion_range(self, name: str, header_maximum: float | None) -> MarkRange | None:
        header_range = None if header_maximum is None else (0.0, header_maximum)
        return _look_up(self.criteria, name) or header_range or self.mark_range

    def get_weight(self, name: str) -> float | None:
        return _look_up(self.weights, name)

    def validate_names(self, course: "Course") -> None:
        """Require known names, and weights for all criteria or none, as for the assignments."""
        criteria = [name for x in course.datasets.values() for name in x.part_criteria if name]
        assignments = [label for label in course.datasets if label]
        for name in self.criteria:
            if not find_named_columns(criteria, name):
                raise DataError(f"--criterion {name!r} is not one of {_format_names(criteria)}")
        for name in self.weights:
            matches = [find_named_columns(names, name) for names in (criteria, assignments)]
            if all(matches) or not any(matches):
                raise DataError(
                    f"--weight {name!r} must name either a criterion or an assignment; they are "
                    f"{_format_names([*criteria, *assignments]) or 'set by --criterion and --by'}"
                )
        for names in (criteria, assignments):
            weights = [self.get_weight(name) for name in names]
            unweighted = [name for name in names if self.get_weight(name) is None]
            if 0 < len(unweighted) < len(names):
                raise DataError(
                    f"--weight is missing for {_format_names(unweighted)}: give one for each, "
                    "or 0 to leave it out of the total"
                )
            if weights and all(weight == 0 for weight in weights):
                raise DataError(f"every weight of {_format_names(names)} is 0: raise one")


def _look_up[T](values: Mapping[str, T], name: str) -> T | None:
    matches = find_named_columns(list(values), name)
    return list(values.values())[matches[0]] if matches else None


def _format_names(names: Iterable[str]) -> str:
    return ", ".join(map(repr, dict.fromkeys(names)))


def _parse_range(text: str, option: str) -> MarkRange:
    bounds = parse_numbers(text, float, option)
    if len(bounds) != 2:
        raise BadParameter(f"expected LOWEST,HIGHEST, got {text!r}", param_hint=option)
    return bounds[0], bounds[1]


def _parse_named_numbers(entries: list[str] | None, option: str) -> dict[str, float]:
    numbers = {}
    for name, text in parse_pairs(entries, option).items():
        numbers[name], *others = parse_numbers(text, float, option)
        if others:
            raise BadParameter(f"expected one number for {name!r}, got {text!r}", param_hint=option)
    return numbers
