"""Numeric marks."""

from collections.abc import Sequence
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from jaxrank.data.checks import Column, convert_indices, convert_numbers, validate_rows
from jaxrank.data.chunks import map_rows
from jaxrank.data.comparisons import Comparisons
from jaxrank.data.judgements import Judgements, concatenate_indices
from jaxrank.data.ordering import argsort_rows
from jaxrank.data.rankings import Rankings
from jaxrank.errors import DataError


class Scores(Judgements):
    """`grader[i]` gave `item[i]` the mark `score[i]`. Higher is better.

    Args:
        item: (rows,), labels: text, numbers or tuples.
        score: (rows,), numbers. A row with NaN, None or `pd.NA` is dropped and counted in `notes`.
        grader: (rows,), labels.
        items: a roster, which adds unmarked items.
        criterion: (rows,), the label of the criterion that each mark is for.

    Raises:
        DataError: if a label is missing, a mark is invalid, the lengths differ, or no row is left.
    """

    noun = "mark"
    _row_columns = ("item", "score", "grader", "occasion", "criterion")
    item: np.ndarray
    score: np.ndarray

    def __init__(
        self,
        item: Column,
        score: Column,
        grader: Column | None = None,
        *,
        items: Column | None = None,
        criterion: Column | None = None,
    ) -> None:
        (item,) = self._encode_columns(grader, items, item=item)
        self._set_criterion(criterion, len(item))
        self._initialize(item, score)

    @classmethod
    def from_indices(
        cls,
        item: ArrayLike,
        score: Column,
        grader: ArrayLike | None = None,
        n_items: int | None = None,
        *,
        n_graders: int | None = None,
        criterion: Column | None = None,
    ) -> Self:
        """Build from integer arrays, without encoding labels. The arrays are copied.

        Args:
            item: (rows,), in 0..n_items-1.
            score: as in the constructor.
            grader: (rows,), in 0..n_graders-1.
            n_items: by default, one more than the largest item index.
            n_graders: by default, one more than the largest grader index.
            criterion: as in the constructor.

        Raises:
            DataError: as the constructor does, and if an index is out of range.
        """
        item, n_items = convert_indices(item, "item", n_items)
        data = cls._create_indexed(n_items, grader, n_graders)
        data._set_criterion(criterion, len(item))
        data._initialize(item, score)
        return data

    def get_entries(self) -> tuple[np.ndarray, np.ndarray]:
        return np.arange(len(self), dtype=np.int32), self.item

    @property
    def has_ordered_pairs(self) -> bool:
        """Whether any grader gave two items different marks."""
        if self.grader is None:
            return False
        grader, _, mark = self._compute_mean_marks()
        return bool(np.any((np.diff(grader) == 0) & (np.diff(mark) != 0)))

    def to_rankings(self) -> Rankings:
        """Return one ranking per grader, by mean mark. Equal marks form a tie group.

        Raises:
            DataError: if there is no grader column, or no grader gave two different marks.
        """
        grader, item, mark = self._compute_mean_marks()
        order = np.lexsort((-mark, grader))
        grader, length = np.unique(grader, return_counts=True)
        rankings = Rankings.from_flat(
            item[order], length, grader, self.n_items, n_graders=self.n_graders, level=mark[order]
        )
        return rankings._replace(source_row=None).with_labels(self.items, self.graders, self.notes)

    def to_comparisons(self) -> Comparisons:
        """Return every pair of items to which one grader gave different marks.

        Raises:
            DataError: as `to_rankings` and `Rankings.to_comparisons` do.
        """
        return self.to_rankings().to_comparisons()._replace(source_row=None)

    def _compute_mean_marks(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each distinct grader and item, in sorted order, with its mean mark."""
        data = self.canonical  # The rounding of a sum depends on the order of its terms.
        if data.grader is None:
            raise DataError("marks are compared within a grader, so they need a grader column")
        keys = data.grader.astype(np.int64) * self.n_items + data.item
        keys, key_index = np.unique(keys, return_inverse=True)
        grader, item = np.divmod(keys, self.n_items)
        return grader, item, np.bincount(key_index, data.score) / np.bincount(key_index)

    @classmethod
    def _concatenate(cls, parts: Sequence[Self], item_maps: Sequence[np.ndarray]) -> Self:
        item = concatenate_indices(parts, "item", item_maps)
        return cls._create(item=item, score=np.concatenate([part.score for part in parts]))

    def _initialize(self, item: np.ndarray, score: Column) -> None:
        self.item, self.score = item, convert_numbers(score, "score")
        self._validate_lengths(item=item, score=self.score, grader=self.grader)
        is_infinite = map_rows(np.isinf, self.score)
        validate_rows(is_infinite, self.score, "score", "a mark must be finite, not {}")
        self._drop_rows({"left blank": map_rows(np.isnan, self.score)})

    def _sort_rows(self) -> Self:
        """Sort by grader, or else by item, and then by a hash of the item and the mark."""
        primary = self.item if self.grader is None else self.grader
        primary_bits = max(self.n_items, self.n_graders).bit_length()
        return self._gather_rows(argsort_rows(primary, primary_bits, self.item, self.score))
