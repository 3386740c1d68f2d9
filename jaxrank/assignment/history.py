"""The bundles assigned so far, returned or pending, as index arrays."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from jaxrank.data.ordering import hash_rows


@dataclass(frozen=True, eq=False)
class AssignmentHistory:
    """`bundle` and `item` are (entries,). `grader` is (bundles,), with -1 for an unknown grader."""

    n_items: int
    bundle: np.ndarray
    item: np.ndarray
    grader: np.ndarray

    @classmethod
    def create_empty(cls, n_items: int) -> Self:
        return cls(n_items, np.arange(0), np.arange(0), np.arange(0))

    @classmethod
    def from_rows(cls, n_items: int, rows: np.ndarray, grader: np.ndarray) -> Self:
        return cls(n_items, np.repeat(np.arange(len(rows)), rows.shape[1]), rows.ravel(), grader)

    @cached_property
    def review_counts(self) -> np.ndarray:
        return np.bincount(self.item, minlength=self.n_items)

    def append_bundles(self, other: Self) -> Self:
        if not len(self.grader):
            return type(self)(self.n_items, other.bundle, other.item, other.grader.astype(np.intp))
        bundle = np.append(self.bundle, other.bundle + len(self.grader))
        item, grader = np.append(self.item, other.item), np.append(self.grader, other.grader)
        return type(self)(self.n_items, bundle, item, grader)

    def append_rows(self, rows: np.ndarray, grader: np.ndarray) -> Self:
        return self.append_bundles(self.from_rows(self.n_items, rows, grader))

    def filter_entries(self, mask: np.ndarray) -> Self:
        """Keep the masked entries, and the bundles that still have any."""
        is_kept = np.bincount(self.bundle[mask], minlength=len(self.grader)) > 0
        bundle = (np.cumsum(is_kept) - 1)[self.bundle[mask]]
        return type(self)(self.n_items, bundle, self.item[mask], self.grader[is_kept])

    def encode_pairs(self) -> np.ndarray:
        """Return `grader * n_items + item` for each entry; negative if the grader is unknown."""
        return self.grader[self.bundle].astype(np.int64) * self.n_items + self.item

    def find_seen_pairs(self, graders: np.ndarray) -> np.ndarray:
        """Return `encode_pairs()` for the entries of `graders` only."""
        if not (is_selected := np.isin(self.grader, graders)).any():
            return np.arange(0)
        entries = np.flatnonzero(is_selected[self.bundle])
        return self.grader[self.bundle[entries]] * self.n_items + self.item[entries]

    def hash_bundles(self) -> np.ndarray:
        """Hash each bundle with its grader, independently of the order of its items."""
        hashes = np.zeros(len(self.grader), np.uint64)
        np.add.at(hashes, self.bundle, hash_rows(self.grader[self.bundle], self.item))
        return hashes
