"""The options that decide how a table of judgements is read."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from jaxrank.errors import DataError
from jaxrank.io.columns import format_cell
from jaxrank.io.headers import ROLES


@dataclass(frozen=True)
class ReadOptions:
    """The keywords of `Export`, validated. `columns` maps a role to the name of its column."""

    layout: str | None = None
    columns: Mapping[str, str] = field(default_factory=dict)
    criteria: tuple[str, ...] | bool = False
    criterion: str | None = None
    covariates: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    ignore: tuple[str, ...] = ()
    missing: tuple[str, ...] = ()
    pool: bool = False
    ties: bool = False
    decimal: str | None = None
    zero_rank: str | None = None

    def __post_init__(self) -> None:
        if unknown := self.columns.keys() - ROLES.keys():
            roles = ", ".join(ROLES)
            raise DataError(f"{min(unknown)!r} is not an option or a role; the roles are {roles}")
        for name, columns in self.covariates.items():
            if not name or not 1 <= len(set(columns)) == len(columns) <= 2:
                raise DataError(
                    f"the covariate {name!r} needs a name and one column or two distinct ones, "
                    f"not {list(columns)}"
                )
        if self.decimal not in (None, ".", ","):
            raise DataError(f"decimal must be '.' or ',', not {self.decimal!r}")
        if self.zero_rank not in (None, "best", "unranked"):
            raise DataError(f"zero_rank must be 'best' or 'unranked', not {self.zero_rank!r}")


def convert_texts(values: object) -> tuple[str, ...]:
    """Return an option that is None, one value or several as a tuple of text."""
    if isinstance(values, Iterable) and not isinstance(values, str):
        return tuple(map(format_cell, values))
    return () if values is None else (format_cell(values),)


def convert_covariates(covariates: object) -> dict[str, tuple[str, ...]]:
    """Return the column names of each covariate, given a name, several names, or a mapping."""
    if isinstance(covariates, Mapping):
        return {str(name): convert_texts(columns) for name, columns in covariates.items()}
    return {name: (name,) for name in convert_texts(covariates)}
