"""The columns of a roster other than its ids."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from jaxrank.errors import DataError
from jaxrank.io.headers import normalize_header
from jaxrank.io.lists import IdTable

_FULL_NAME = "(student|full|display)?name", "sortablename"
_NAME_PARTS = "(first|given)name|forename", "(last|family)name|surname"


def read_names(roster: IdTable, where: Mapping[str, str]) -> list[str]:
    """Return the name in each row, or an empty list if the roster has none."""
    if (names := roster.read_text(*_FULL_NAME, where=where)) is not None:
        return names.tolist()
    parts = [x for name in _NAME_PARTS if (x := roster.read_text(name, where=where)) is not None]
    return [" ".join(filter(None, row)) for row in zip(*parts, strict=True)]


def read_covariates(
    roster: IdTable, where: Mapping[str, str], numeric: Sequence[str], categorical: Sequence[str]
) -> dict[str, np.ndarray]:
    """Return the named columns, as numbers or as text. An empty cell is missing."""
    columns = {}
    for name in (*numeric, *categorical):
        if (cells := roster.read_text(re.escape(normalize_header(name)), where=where)) is None:
            raise DataError(f"there is no column {name!r} besides that of the ids")
        columns[name] = np.where(cells == "", np.nan, cells)
    for name in numeric:
        try:
            columns[name] = columns[name].astype(float)
        except ValueError as error:
            raise DataError(f"{error}: correct it, or use --item-factor", column=name) from None
    return columns
