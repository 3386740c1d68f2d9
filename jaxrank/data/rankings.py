"""Rankings of any length, with tie groups."""

__lazy_modules__ = ["jaxrank.blocks", "jaxrank.types"]  # These import JAX.

from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from jaxrank.blocks import expand_pairs
from jaxrank.data.checks import (
    Column,
    convert_indices,
    convert_weights,
    validate_lengths,
    validate_rows,
)
from jaxrank.data.chunks import map_chunks, map_rows, take_rows
from jaxrank.data.comparisons import Comparisons
from jaxrank.data.covariates import Columns, convert_covariate, convert_covariates
from jaxrank.data.judgements import (
    Judgements,
    concatenate_column,
    concatenate_covariates,
    concatenate_indices,
)
from jaxrank.data.ordering import argsort_rows, hash_rows
from jaxrank.errors import DataError
from jaxrank.types import Orders

MAX_RANKING_LENGTH = 10_000
MAX_IMPLIED_PAIRS = 200_000_000
_MAX_PAIRWISE_CHECK_WIDTH = 16


class Rankings(Judgements):
    """One ranking per row, best first. A set is a tie group: `[a, b, {c, d, e}]` is a top 2.

    A ranking that orders no pair, or has weight 0, is dropped and counted in `notes`.

    Args:
        orders: one sequence of labels or sets of labels per row, or a (rows, K) array of labels.
        grader: (rows,), labels.
        weight: (rows,), from 0 to 1e9. A weight of 2 counts a row twice.
        items: a roster, which adds unjudged items.
        covariates: a mapping from each name to one value per entry of `orders`. A row is a
            sequence in the ranking's order, or a mapping from its items, as a tie group needs.
            Only differences within a ranking matter, so each is stored less its first value.
        criterion: (rows,), the label of the criterion on which each ranking was made.

    Attributes:
        item: (entries,), the concatenated rankings.
        length: (rows,), the number of entries in each ranking.
        level: (entries,), each entry's tie group index within its row. None if there are no ties.

    Raises:
        DataError: if a value is missing or invalid, a ranking repeats an item or has over 10,000,
            the lengths differ, or no row is left.
    """

    noun = "ranking"
    _row_columns = ("length", "grader", "weight", "occasion", "criterion")
    item: np.ndarray
    length: np.ndarray
    level: np.ndarray | None = None

    def __init__(
        self,
        orders: Column,
        grader: Column | None = None,
        *,
        weight: Column | None = None,
        items: Column | None = None,
        covariates: Columns | None = None,
        criterion: Column | None = None,
    ) -> None:
        labels, self.length, level = _flatten_orders(orders)
        try:
            (self.item,) = self._encode_columns(grader, items, orders=labels)
        except DataError as error:
            raise self._locate_entry_error(error) if error.column == "orders" else error from None
        self._set_covariates(covariates, partial(self._flatten_covariate, level))
        self._set_criterion(criterion, len(self.length))
        self._initialize(level, weight)

    @classmethod
    def from_indices(
        cls,
        orders: ArrayLike,
        grader: ArrayLike | None = None,
        n_items: int | None = None,
        *,
        n_graders: int | None = None,
        weight: Column | None = None,
        covariates: Columns | None = None,
        criterion: Column | None = None,
    ) -> Self:
        """Build from integer arrays, without encoding labels. The arrays are copied.

        Args:
            orders: (rows, K), in 0..n_items-1, best first. -1 pads the end of a shorter ranking.
            grader: (rows,), in 0..n_graders-1.
            n_items: by default, one more than the largest item index.
            n_graders: by default, one more than the largest grader index.
            weight: as in the constructor.
            covariates: a mapping from names to (rows, K) numbers. Padding is ignored.
            criterion: as in the constructor.

        Raises:
            DataError: as the constructor does, and if an index is out of range or follows a -1.
        """
        matrix, n_items = convert_indices(orders, "orders", n_items, ndim=2, minimum=-1)
        item, length = matrix.ravel(), np.full(len(matrix), matrix.shape[1], np.int32)
        if min(map_chunks(lambda entries: matrix.ravel()[entries].min(initial=0), len(item))) < 0:
            is_entry = matrix >= 0
            problem = "item {} follows a -1: padding must be at the end of a row"
            validate_rows(is_entry[:, 1:] & ~is_entry[:, :-1], matrix[:, 1:], "orders", problem)
            item, length = matrix[is_entry], is_entry.sum(1, dtype=np.int32)
        data = cls._create_indexed(n_items, grader, n_graders)
        data.item, data.length = item, length

        def select_entries(values: ArrayLike, name: str) -> np.ndarray:
            if np.shape(values) != matrix.shape:
                problem = f"expected the shape of orders, {matrix.shape}, not {np.shape(values)}"
                raise DataError(problem, column=name)
            return np.asarray(values)[matrix >= 0]

        data._set_covariates(covariates, select_entries)
        data._set_criterion(criterion, len(length))
        data._initialize(None, weight)
        return data

    @classmethod
    def from_flat(
        cls,
        item: ArrayLike,
        length: ArrayLike,
        grader: ArrayLike | None = None,
        n_items: int | None = None,
        *,
        n_graders: int | None = None,
        level: ArrayLike | None = None,
        weight: Column | None = None,
        covariates: Columns | None = None,
        criterion: Column | None = None,
    ) -> Self:
        """Like `from_indices`, for the concatenated rankings `item` and their `length`s.

        Adjacent entries of a ranking with equal `level` form a tie group. `covariates` maps names
        to columns that follow `item`.
        """
        item, n_items = convert_indices(item, "item", n_items)
        length, _ = convert_indices(length, "length", None)
        level = None if level is None else np.asarray(level)
        if length.sum() != len(item) or (level is not None and len(level) != len(item)):
            raise DataError("the sum of length must equal len(item) and len(level)")
        data = cls._create_indexed(n_items, grader, n_graders)
        data.item, data.length = item, length
        data._set_covariates(covariates, lambda values, _: values)
        data._set_criterion(criterion, len(length))
        data._initialize(level, weight)
        return data

    @classmethod
    def from_comparisons(cls, data: Comparisons) -> Self:
        """Convert comparisons to rankings of length 2. A declared draw raises `DataError`."""
        if data.tie is not None:
            raise DataError(
                "a ranking cannot hold a declared draw: use BTL or BayesRank, which model draws"
            )
        item = np.stack([data.winner, data.loser], axis=1).ravel()
        length = np.full(len(data), 2, np.int32)
        result = cls._create(item=item, length=length, **data._get_shared_attributes())
        if (difference := data.covariates) is not None:
            entries = np.stack([0 * difference, -difference], axis=1)
            result.covariates = entries.reshape(len(item), -1)
        return result

    @property
    def start(self) -> np.ndarray:
        """(rows,), the offset of each ranking in `item`."""
        return np.cumsum(self.length) - self.length

    @property
    def width(self) -> int | None:
        """The length of every ranking, or None if the lengths differ."""
        max_length = int(self.length.max(initial=0))
        return max_length if 0 < len(self.item) == max_length * len(self) else None

    def get_entries(self) -> tuple[np.ndarray, np.ndarray]:
        return np.repeat(np.arange(len(self), dtype=np.int32), self.length), self.item

    def get_tie_group_indices(self) -> np.ndarray:
        """Return `level`, or each entry's index within its row if there are no ties."""
        return compute_segment_indices(self.length) if self.level is None else self.level

    def get_tie_group_bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """Return, for each entry, the offset of its tie group within its row, and its size."""
        index = compute_segment_indices(self.length)
        if self.level is None:
            return index, np.ones_like(index)
        group_start = np.flatnonzero((index == 0) | (np.diff(self.level, prepend=0) != 0))
        group_size = np.diff(group_start, append=len(index))
        return np.repeat(index[group_start], group_size), np.repeat(group_size, group_size)

    def get_matrices(self, width: int) -> tuple[np.ndarray, np.ndarray | None]:
        """Return `item` and `level` as (rows, width) arrays, as in `jaxrank.types.Orders`."""
        if self.width == width:
            level = None if self.level is None else self.level.reshape(-1, width)
            return self.item.reshape(-1, width), level
        index = np.arange(width, dtype=np.int32)
        clipped_index = np.minimum(index, self.length[:, None] - 1)
        entries = self.start[:, None] + clipped_index
        level = None if self.level is None else self.level[entries] + (index - clipped_index)
        return self.item[entries], level

    def get_covariate_tensor(self, width: int) -> np.ndarray | None:
        """Return `covariates` as a (rows, width, C) array, as in `jaxrank.types.Orders`."""
        if self.covariates is None:
            return None
        index = np.minimum(np.arange(width), self.length[:, None] - 1)
        return self.covariates[self.start[:, None] + index]

    def hash_orders(self) -> np.ndarray:
        """Return a 64-bit hash of each ranking."""

        def hash_entries(entries: slice, length: np.ndarray) -> np.ndarray:
            level = compute_segment_indices(length) if self.level is None else self.level[entries]
            covariates = None if self.covariates is None else self.covariates[entries]
            return hash_rows(self.item[entries], level, covariates)

        return self._sum_entries(hash_entries)

    def hash_item_sets(self) -> np.ndarray:
        """Return a 64-bit hash of the items of each ranking, whatever their order."""
        # Unless it is squared, the hash is too nearly linear for its sums to be distinct.
        return self._sum_entries(lambda entries, _: np.square(hash_rows(self.item[entries])))

    def drop_entries(self, is_dropped: np.ndarray) -> Self:
        """Return the rankings without the masked entries, and without those that order no pair."""
        level = self.get_tie_group_indices()[~is_dropped]
        length = np.bincount(self.get_entries()[0][~is_dropped], minlength=len(self))
        result = self._replace(item=self.item[~is_dropped], length=length.astype(np.int32))
        result.level = None
        if self.covariates is not None:
            result.covariates = self.covariates[~is_dropped]
        return result.take(result._set_tie_groups(level) > 1)

    def validate_pair_count(self) -> None:
        """Raise `DataError` if the rankings order more than `MAX_IMPLIED_PAIRS` pairs."""
        if len(self.item) * (int(self.length.max(initial=0)) - 1) // 2 <= MAX_IMPLIED_PAIRS:
            return
        if (pair_count := self.get_tie_group_bounds()[0].sum()) > MAX_IMPLIED_PAIRS:
            raise DataError(
                f"these rankings imply {pair_count:,} pairs and the limit is "
                f"{MAX_IMPLIED_PAIRS:,}: use BayesRank or PlackettLuce, which do not expand pairs"
            )

    def to_comparisons(self, *, discount: bool = False, keep_graders: bool = True) -> Comparisons:
        """Return every pair that the rankings order. Its `source_row` is that of its ranking.

        Args:
            discount: weight the pairs of a ranking of length K by 3 / (K + 1), because they are
                not independent.
            keep_graders: if false, the result has no grader column.

        Raises:
            DataError: if there are more than 200,000,000 pairs.
        """
        validate_lengths(orders=self.length)
        self.validate_pair_count()
        depth = self.length - 1  # The number of entries above the last tie group.
        if self.level is not None:
            depth = self.get_tie_group_bounds()[0][self.start + depth]
        # A block's lengths and depths are within a factor of 2, which bounds the unused pairs.
        block_index = 16 * np.frexp(self.length)[1] + np.frexp(depth)[1]
        source = self if keep_graders else self._replace(grader=None)
        chunks = []
        for index in np.flatnonzero(np.bincount(block_index)):
            rows = block_index == index
            chunks += source.take(rows)._expand_block(int(depth[rows].max()), discount)
        columns = {name: np.concatenate([chunk[name] for chunk in chunks]) for name in chunks[0]}
        pairs = Comparisons._create(**source._get_shared_attributes() | columns)
        pairs._drop_default_columns()
        return pairs

    def _expand_block(self, depth: int, discount: bool) -> list[dict[str, np.ndarray]]:
        """Return the columns of the ordered pairs, for each chunk of rankings."""
        width = int(self.length.max())
        item, level = self.get_matrices(width)
        columns = self.grader, self.weight, self.length, level, self.source_row
        orders = Orders(item, *columns, self.get_covariate_tensor(width))

        def expand_chunk(rows: slice) -> dict[str, np.ndarray]:
            chunk = Orders._make(None if column is None else column[rows] for column in orders)
            pairs = expand_pairs(chunk, discount=discount)._asdict()
            pairs["source_row"] = pairs.pop("row")
            is_kept = pairs["weight"] > 0
            return {name: values[is_kept] for name, values in pairs.items() if values is not None}

        return map_chunks(expand_chunk, len(self), depth * width)

    @classmethod
    def _concatenate(cls, parts: Sequence[Self], item_maps: Sequence[np.ndarray]) -> Self:
        data = cls._create(
            item=concatenate_indices(parts, "item", item_maps),
            length=np.concatenate([part.length for part in parts]),
            weight=concatenate_column(parts, "weight", np.float32(1)),
            **concatenate_covariates(parts, [len(part.item) for part in parts]),
        )
        if any(part.level is not None for part in parts):
            data._set_tie_groups(np.concatenate([part.get_tie_group_indices() for part in parts]))
        return data

    def _set_covariates(self, table: Columns | None, flatten: Callable[[Any, str], Any]) -> None:
        """`flatten(values, name)` gives one value per entry."""

        def convert_column(values: object, name: str) -> np.ndarray:
            entries = flatten(values, name)
            self._validate_lengths(entries=self.item, **{f"covariate {name!r}": entries})
            try:
                column = convert_covariate(entries, name)
            except DataError as error:
                raise self._locate_entry_error(error) from None
            # In float64, so that a large common offset costs no digits.
            return column - column[np.repeat(self.start, self.length)]

        self.covariates, self.covariate_names = convert_covariates(table, convert_column)

    def _flatten_covariate(self, level: np.ndarray | None, rows: Any, name: str) -> Column:
        """Return the values of `rows`, the constructor's form of one covariate, by entry."""
        if isinstance(rows, np.ndarray) and rows.shape == (len(self), self.width) and level is None:
            return rows.ravel()
        rows = list(np.asarray(rows) if hasattr(rows, "__array__") else rows)
        self._validate_lengths(orders=self.length, **{f"covariate {name!r}": rows})
        labels, entries = self.items[self.item].tolist(), list[object]()
        for row, (values, length) in enumerate(zip(rows, self.length, strict=True), start=1):
            span = slice(len(entries), len(entries) + length)
            if isinstance(values, Mapping):
                values = [values.get(label) for label in labels[span]]
            elif level is not None and len(set(level[span])) < length:
                problem = "a tie group has no order: give this row as a mapping from item to value"
                raise DataError(problem, row, name)
            if np.shape(values) != (length,):
                raise DataError(
                    f"expected {length} values, one per item, not {values!r}", row, name
                )
            entries.extend(values)
        return entries

    def _locate_entry_error(self, error: DataError) -> DataError:
        """Return `error` with the row of the ranking instead of the number of the entry."""
        if error.row is None:
            return error
        row = int(np.searchsorted(np.cumsum(self.length), error.row)) + 1
        return DataError(error.problem, row, error.column)

    def _initialize(self, level: np.ndarray | None, weight: Column | None) -> None:
        self.weight, self.is_weighted = convert_weights(weight), weight is not None
        self._validate_lengths(orders=self.length, grader=self.grader, weight=self.weight)
        problem = f"a ranking of {{}} items exceeds the limit of {MAX_RANKING_LENGTH:,}"
        validate_rows(self.length > MAX_RANKING_LENGTH, self.length, "orders", problem)
        self._validate_distinct_items()
        masks = {"of fewer than two items": self.length < 2}
        if level is not None:
            masks["with every item in one group"] = self._set_tie_groups(level) < 2
        self._drop_rows(masks)

    def _set_tie_groups(self, level: np.ndarray) -> np.ndarray:
        """Renumber the groups and sort the items in each. Return each row's number of groups."""
        row, item = self.get_entries()
        starts_group = np.ones(len(item), bool)
        starts_group[1:] = (level[1:] != level[:-1]) | (row[1:] != row[:-1])
        if starts_group.all():
            return self.length
        group = np.cumsum(starts_group) - 1
        group_counts = np.bincount(row[starts_group], minlength=len(self))
        keys = group << 32 | item
        if self.covariates is not None:
            self.covariates = self.covariates[np.argsort(keys)]
        self.item = np.sort(keys).astype(np.int32)
        self.level = compute_segment_indices(group_counts)[group]
        return group_counts

    def _validate_distinct_items(self) -> None:
        if (width := self.width) is not None and width <= _MAX_PAIRWISE_CHECK_WIDTH:
            matrix = self.item.reshape(-1, width)

            def has_repeat(rows: slice) -> bool:
                columns = matrix[rows].T.copy()
                return any((columns[:index] == columns[index]).any() for index in range(1, width))

            if not any(map_chunks(has_repeat, len(self), width)):
                return
        row, item = self.get_entries()
        keys = np.sort(row.astype(np.int64) << 32 | item)
        if len(repeats := keys[1:][keys[1:] == keys[:-1]]):
            row_index, item_index = divmod(int(repeats[0]), 2**32)
            problem = f"item {self.items.item(item_index)!r} is in this ranking twice: remove one"
            raise DataError(problem, row_index + 1, "orders")

    def _gather_rows(self, rows: np.ndarray) -> Self:
        result = super()._gather_rows(rows)
        if self.level is None and self.covariates is None and (width := self.width):
            result.item = take_rows(self.item.reshape(-1, width), rows).ravel()
            return result
        index = compute_segment_indices(result.length)
        entries = np.repeat(self.start[rows], result.length) + index
        result.item = take_rows(self.item, entries)
        if self.covariates is not None:
            result.covariates = take_rows(self.covariates, entries)
        if self.level is not None:
            level = take_rows(self.level, entries)
            result.level = None if (level == index).all() else level
        return result

    def _sum_entries(self, function: Callable[[slice, np.ndarray], np.ndarray]) -> np.ndarray:
        """Sum over each ranking the values that `function` gives for a chunk of entries."""

        def sum_chunk(start: np.ndarray, length: np.ndarray) -> np.ndarray:
            values = function(slice(start[0], start[-1] + length[-1]), length)
            return np.add.reduceat(values, start - start[0])

        return map_rows(sum_chunk, self.start, self.length, row_size=len(self.item) // len(self))

    def _sort_rows(self) -> Self:
        """Sort by grader, or else by best item, and then by a hash of the ranking and weight."""
        primary = take_rows(self.item, self.start) if self.grader is None else self.grader
        primary_bits = max(self.n_items, self.n_graders).bit_length()
        return self._gather_rows(
            argsort_rows(primary, primary_bits, self.hash_orders(), self.weight)
        )


def compute_segment_indices(length: np.ndarray) -> np.ndarray:
    """Return 0, 1, ... within each of the concatenated segments of these lengths."""
    start = np.cumsum(length) - length
    return (np.arange(length.sum()) - np.repeat(start, length)).astype(np.int32)


def _flatten_orders(orders: Column) -> tuple[Column, np.ndarray, np.ndarray | None]:
    """Return the concatenated labels, each ranking's length, and each label's tie group."""
    if hasattr(orders, "__array__") and (matrix := np.asarray(orders)).ndim == 2:
        if matrix.dtype.kind == "i":
            problem = "{} looks like padding: use Rankings.from_indices"
            validate_rows(matrix == -1, matrix, "orders", problem)
        if matrix.dtype != object:
            return matrix.ravel(), np.full(len(matrix), matrix.shape[1], np.int32), None
        orders = matrix
    if not isinstance(orders, Iterable):
        raise DataError(f"expected a list of rankings, not {orders!r}", column="orders")
    labels: list[object] = []
    length, level = [], []
    for row, order in enumerate(orders, start=1):
        if isinstance(order, str | bytes | Set | Mapping) or not isinstance(order, Iterable):
            problem = f"a ranking must be a list of items, best first, not {order!r}"
            raise DataError(problem, row, "orders")
        start = len(labels)
        for index, entry in enumerate(order):
            group = entry if isinstance(entry, Set) else (entry,)
            labels.extend(group)
            level.extend([index] * len(group))
        length.append(len(labels) - start)
    return labels, np.array(length, np.int32), np.array(level)
