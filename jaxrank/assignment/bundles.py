"""The return type of `assign`."""

from typing import Any, Self

import numpy as np


class Bundles(np.ndarray):
    """A (graders, size) array of item labels. A slice or a copy has only the labels.

    Attributes:
        graders: the grader of each row.
        seed: reproduces the assignment. With it and the roster, students could compute who
            grades whom, so keep it secret.
        notes: sentences that list the items without an author and the graders without an item.
    """

    graders: np.ndarray | None = None
    seed: int | None = None
    notes: tuple[str, ...] = ()

    @classmethod
    def of(
        cls, labels: np.ndarray, graders: np.ndarray, seed: int | None, notes: tuple[str, ...]
    ) -> Self:
        """Return a view of `labels` with the given attributes."""
        bundles = labels.view(cls)
        bundles.graders, bundles.seed, bundles.notes = graders, seed, notes
        return bundles

    def __array_wrap__(
        self, array: np.ndarray, context: object = None, return_scalar: bool = False, /
    ) -> Any:
        return np.asarray(array)[()] if return_scalar else np.asarray(array)

    def __reduce__(self) -> tuple[object, ...]:
        return Bundles.of, (np.asarray(self), self.graders, self.seed, self.notes)
