"""Authorship of items, as the caller states it."""

from collections.abc import Mapping, Set
from typing import Any, Protocol

import numpy as np

from jaxrank.data.checks import Column, validate_lengths
from jaxrank.data.labels import convert_labels, find_indices, format_labels
from jaxrank.errors import DataError


class AuthorTable(Protocol):
    """A data frame of any library, with the columns "item" and "author"."""

    def __getitem__(self, column: str, /) -> Column: ...


type Authors = str | Mapping[Any, object] | AuthorTable


def link_authors(
    authors: Authors, items: np.ndarray, graders: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Like `find_author_links`, but raise `DataError` if there is none, unless that was stated."""
    grader, item = find_author_links(authors, items, graders)
    if not len(grader) and not (isinstance(authors, str) and authors == "none"):
        raise DataError(
            "no grader is the author of any item: the graders are "
            f"{format_labels(graders, 3) or 'not named'} and the items are "
            f'{format_labels(items, 3)}. Give authors as a table that links them, or "none"'
        )
    return grader, item


def find_author_links(
    authors: Authors, items: np.ndarray, graders: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the grader and item indices of every distinct (author, item) pair, sorted."""
    if isinstance(authors, str) and authors == "none":
        return np.arange(0), np.arange(0)
    if isinstance(authors, str) and authors == "same":
        grader, item = np.arange(len(graders)), find_indices(items, graders)
    else:
        item_labels, author_labels = get_author_columns(authors)
        grader, item = find_indices(graders, author_labels), find_indices(items, item_labels)
    is_linked = (grader >= 0) & (item >= 0)
    keys = np.sort(grader[is_linked] * len(items) + item[is_linked])
    return np.divmod(keys[np.diff(keys, prepend=-1) > 0], len(items))


def get_author_columns(authors: Authors) -> tuple[np.ndarray, np.ndarray]:
    """Return aligned item and author labels, with one row per member of a team."""
    table: Any = authors
    if isinstance(table, Mapping):
        if set(table) != {"item", "author"}:
            table = {"item": list(table), "author": list(table.values())}
    elif not {"item", "author"} <= set(
        getattr(table, "column_names", getattr(table, "columns", ()))
    ):
        raise DataError(
            'authors must be "same", "none", a mapping from each item to its author or list of '
            'authors, or a table with the columns "item" and "author". '
            "jaxrank.io.read_authors reads other tables"
        )
    item, author = convert_labels(table["item"], "item"), convert_labels(table["author"], "author")
    validate_lengths(item=item, author=author)
    if author.dtype != object:
        return item, author
    teams = [
        team if isinstance(team, list | tuple | Set | np.ndarray) else [team] for team in author
    ]
    members = [member for team in teams for member in team]
    return item.repeat([len(team) for team in teams]), convert_labels(members, "author")
