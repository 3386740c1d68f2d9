"""The base class of comparisons, rankings and marks."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence, Set, Sized
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from jaxrank.data.checks import Column, convert_indices, validate_lengths
from jaxrank.data.chunks import map_chunks, map_rows, take_rows
from jaxrank.data.covariates import select_covariates
from jaxrank.data.labels import (
    align_labels,
    convert_labels,
    encode_labels,
    format_count,
    format_labels,
)
from jaxrank.errors import DataError


class Judgements(ABC):
    """Rows of judgements, in the caller's order. Treat an instance as immutable.

    Attributes:
        items: (n_items,), the labels that the item columns index.
        graders: (n_graders,), the labels that `grader` indexes.
        grader: (rows,), or None if the graders are unknown.
        weight: (rows,), or None if every weight is 1.
        is_weighted: whether weights were given. The rows then state their own multiplicity.
        occasion: (rows,), or None for zeros. A row repeats only rows of the same occasion, such as
            an assignment, and none if its occasion is negative.
        covariates: (rows, C) for comparisons and (entries, C) for rankings, or None.
        covariate_names: the C names.
        criterion: (rows,), or None if there is only one. It indexes the labels `criteria`.
        source_row: (rows,), each row's index in the caller's input. None if no row was dropped.
        notes: which rows were dropped, and why.
    """

    noun: ClassVar[str]
    _row_columns: ClassVar[tuple[str, ...]]
    """The attributes that have one value per row, other than `source_row`."""

    items: np.ndarray
    graders: np.ndarray
    grader: np.ndarray | None = None
    weight: np.ndarray | None = None
    is_weighted = False
    occasion: np.ndarray | None = None
    covariates: np.ndarray | None = None
    covariate_names: tuple[str, ...] = ()
    criterion: np.ndarray | None = None
    criteria: np.ndarray = np.arange(0)
    source_row: np.ndarray | None = None
    notes: tuple[str, ...] = ()
    _is_canonical = False
    _canonical: Self | None = None

    def __len__(self) -> int:
        return len(getattr(self, self._row_columns[0]))

    def __repr__(self) -> str:
        counts = {self.noun: len(self), "item": self.n_items, "grader": self.n_graders}
        sizes = ", ".join(format_count(count, noun) for noun, count in counts.items())
        return f"<{type(self).__name__}: {sizes}>"

    @property
    def n_items(self) -> int:
        return len(self.items)

    @property
    def n_graders(self) -> int:
        return len(self.graders)

    @property
    def canonical(self) -> Self:
        """The same rows in an order that does not depend on the input's. The result is cached.

        It keeps no trace of the input's order, so its `source_row` is None.
        """
        self.require_one_criterion()
        if self._is_canonical or not len(self):
            return self
        if self._canonical is None:
            self._canonical = self._sort_rows()._replace(source_row=None, _is_canonical=True)
        return self._canonical

    @abstractmethod
    def get_entries(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the row and the item of every occurrence of an item in a judgement."""

    def get_weights(self) -> np.ndarray:
        """Return `weight`, or ones if it is None."""
        return np.ones(len(self)) if self.weight is None else self.weight

    def get_occasions(self) -> np.ndarray:
        """Return `occasion`, or its default: -1 for weighted rows, and otherwise 0."""
        if self.is_weighted or self.occasion is None:
            return np.full(len(self), -int(self.is_weighted))
        return self.occasion

    def get_source_rows(self) -> np.ndarray:
        """Return `source_row`, or 0, 1, ... if it is None."""
        return np.arange(len(self), dtype=np.int32) if self.source_row is None else self.source_row

    def take(self, rows: np.ndarray | Sequence[int]) -> Self:
        """Return the rows that a boolean mask or an array of indices selects, with every label."""
        indices = np.arange(len(self), dtype=np.int32)[rows]
        source_row = indices if self.source_row is None else take_rows(self.source_row, indices)
        return self._gather_rows(indices)._replace(source_row=source_row)

    def split_criteria(self) -> dict[Hashable, Self]:
        """Return the rows of each criterion, by its label, with every item and grader."""
        assert self.criterion is not None, "the judgements have no criterion column"
        plain, labels = self._replace(criterion=None, criteria=np.arange(0)), self.criteria.tolist()
        return {labels[x]: plain.take(self.criterion == x) for x in np.unique(self.criterion)}

    def require_one_criterion(self) -> None:
        """Raise DataError if there is a criterion column, whose rows must not be pooled."""
        if self.criterion is not None:
            raise DataError(
                f"only fit takes judgements on the criteria {format_labels(self.criteria)}: "
                "select one from data.split_criteria()"
            )

    def with_labels(
        self, items: Column, graders: Column | None = None, notes: Sequence[str] = ()
    ) -> Self:
        """Return a copy with labels for the indices of data built by `from_indices`.

        Args:
            items: (n_items,), distinct labels.
            graders: (n_graders,), distinct labels. None keeps the current ones.
            notes: notes to put before the current ones.

        Raises:
            DataError: if the number of labels is wrong.
        """
        result = self._replace(
            items=convert_labels(items, "items"),
            graders=self.graders if graders is None else convert_labels(graders, "graders"),
            notes=(*notes, *self.notes),
            _is_canonical=self._is_canonical,
        )
        if (result.n_items, result.n_graders) != (self.n_items, self.n_graders):
            raise DataError(
                f"expected labels for exactly {self.n_items} items and {self.n_graders} graders"
            )
        return result

    @classmethod
    @abstractmethod
    def _concatenate(cls, parts: Sequence[Self], item_maps: Sequence[np.ndarray]) -> Self:
        """Join the columns of `parts`, other than `grader`, and map the items by `item_maps`."""

    @abstractmethod
    def _sort_rows(self) -> Self:
        """Return a copy with the rows in canonical order."""

    @classmethod
    def _create(cls, **attributes: object) -> Self:
        """Return an instance with these attributes, without validation."""
        data = cls.__new__(cls)
        vars(data).update(attributes)
        return data

    @classmethod
    def _create_indexed(cls, n_items: int, grader: ArrayLike | None, n_graders: int | None) -> Self:
        """Return an instance whose labels are its indices, with only the grader column."""
        if grader is not None:
            grader, n_graders = convert_indices(grader, "grader", n_graders)
        return cls._create(
            items=np.arange(n_items), graders=np.arange(n_graders or 0), grader=grader
        )

    def _replace(self, **attributes: object) -> Self:
        """Return a shallow copy with these attributes, and no cached canonical order."""
        cleared = {"_is_canonical": False, "_canonical": None}
        return self._create(**vars(self) | cleared | attributes)

    def _get_shared_attributes(self) -> dict[str, object]:
        """Return the attributes that every kind of judgement has, for a conversion."""
        self.require_one_criterion()
        names = ("items", "graders", "grader", "weight", "is_weighted", "source_row", "notes")
        return {name: getattr(self, name) for name in (*names, "covariate_names")}

    def _gather_rows(self, rows: np.ndarray) -> Self:
        present = [name for name in self._row_columns if getattr(self, name) is not None]
        result = self._replace(**{name: take_rows(getattr(self, name), rows) for name in present})
        result._drop_default_columns()
        return result

    def _drop_default_columns(self) -> None:
        self.weight = drop_default_column(self.weight, 1)

    def _encode_columns(
        self, grader: Column | None, roster: Column | None, **item_columns: Column
    ) -> list[np.ndarray]:
        """Set the labels and the grader column, and return the item columns as indices."""
        for name, values in {**item_columns, "grader": grader}.items():
            if isinstance(values, Set | Mapping):
                raise DataError("a set or a dict has no rows to align: pass a list", column=name)
        columns = {name: convert_labels(values, name) for name, values in item_columns.items()}
        if roster is not None:
            labels = convert_labels(roster, "items")
            columns["items"] = align_labels(labels, *columns.values())
        self.items, indices = encode_labels(**columns)
        self.graders = np.arange(0)
        if grader is not None:
            self.graders, (self.grader,) = encode_labels(grader=convert_labels(grader, "grader"))
        return indices[: len(item_columns)]

    def _set_criterion(self, criterion: Column | None, row_count: int) -> None:
        if criterion is not None:
            labels = convert_labels(criterion, "criterion")
            if len(labels) != row_count:
                problem = f"expected {format_count(row_count, 'label')}, not {len(labels):,}"
                raise DataError(problem, column="criterion")
            if row_count:
                self.criteria, (self.criterion,) = encode_labels(criterion=labels)

    def _validate_lengths(self, **columns: Sized | None) -> None:
        """With no rows, the items come from a roster, and a fit lists them without ranks."""
        validate_lengths(not len(self) and self.n_items > 0, **columns)

    def _drop_rows(self, masks: dict[str, np.ndarray]) -> None:
        """Drop the rows of weight 0 and those in `masks`, and add a note for each reason."""
        if self.weight is not None:
            masks = masks | {"with weight 0": map_rows(np.logical_not, self.weight)}
        if any(mask.any() for mask in masks.values()):
            is_kept = np.ones(len(self), bool)
            for reason, mask in masks.items():
                if count := int(np.count_nonzero(mask & is_kept)):
                    self.notes += (f"Left out {format_count(count, self.noun)} {reason}.",)
                    is_kept &= ~mask
            if not is_kept.any():
                raise DataError(" ".join(["no judgements are left to use.", *self.notes]))
            vars(self).update(vars(self.take(is_kept)))
        self._drop_default_columns()


def drop_default_column(column: np.ndarray | None, default: float) -> np.ndarray | None:
    """Return None if every value is `default`, so that kernels can skip the column."""
    if column is None or all(map_chunks(lambda rows: (column[rows] == default).all(), len(column))):
        return None
    return column


def concatenate_column(
    parts: Sequence[Judgements], name: str, default: np.generic
) -> np.ndarray | None:
    """Concatenate an optional column, with `default` for the parts that lack it."""
    columns = [getattr(part, name) for part in parts]
    if all(column is None for column in columns):
        return None
    pairs = zip(parts, columns, strict=True)
    return np.concatenate(
        [np.full(len(part), default) if column is None else column for part, column in pairs]
    )


def concatenate_indices(
    parts: Sequence[Judgements], name: str, maps: Sequence[np.ndarray]
) -> np.ndarray:
    """Concatenate an index column, mapping each part's indices through its array in `maps`."""
    pairs = zip(parts, maps, strict=True)
    return np.concatenate([index_map[getattr(part, name)] for part, index_map in pairs])


def get_covariate_names(parts: Sequence[Judgements]) -> tuple[str, ...]:
    """Return the names of the covariates of any of `parts`, in order of first occurrence."""
    return tuple(dict.fromkeys(name for part in parts for name in part.covariate_names))


def concatenate_covariates(
    parts: Sequence[Judgements], row_counts: Sequence[int]
) -> dict[str, object]:
    """Return the attributes of the joined covariates, matched by name."""
    if not (names := get_covariate_names(parts)):
        return {}
    matrices: list[Any] = [
        select_covariates(part.covariates, part.covariate_names, names, row_count)
        for part, row_count in zip(parts, row_counts, strict=True)
    ]
    return {"covariates": np.concatenate(matrices), "covariate_names": names}
