"""What the cells of a matrix of bundles may hold, and the cost of each item's reviews.

A matrix `item` is (rows, size). An empty cell holds `n_items`, so arrays by item have one more
entry.
"""

from dataclasses import dataclass

from jaxrank.core.allocation.backend import Backend, PairSet, Rows, Values

MAX_LEVEL = 2**30
_SHORTFALL_PRIORITY = 2**29


@dataclass(frozen=True, eq=False)
class Constraints:
    """A review's level is its item's `base_level` plus the number of its cells before it.

    Attributes:
        grader: (rows,), one row that represents each row's grader. None if all are distinct.
        forbidden: the pairs of a grader and an item that they wrote, or have seen.
        is_eligible: (n_items + 1,), the items that movable cells may hold.
        base_level: (n_items + 1,), the previous review counts, less any policy's targets.
        shortfall: (n_items + 1,), the cells that an item needs to reach a policy's minimum.
    """

    backend: Backend
    grader: Values
    forbidden: PairSet
    is_eligible: Values
    base_level: Values
    shortfall: Values = None

    @property
    def n_items(self) -> int:
        return len(self.is_eligible) - 1

    def count_cells(self, item: Values, mask: Values = None) -> Values:
        return self.backend.count_by_index(item, self.n_items + 1, mask)

    def get_next_level(self, cell_counts: Values) -> Values:
        """Return the level of each item's next review. Lower levels are assigned first."""
        level = self.base_level + cell_counts
        if self.shortfall is None:
            return level
        return level - _SHORTFALL_PRIORITY * (cell_counts < self.shortfall)

    def expand_to_graders(self, row_mask: Values) -> Values:
        """Mask all the rows of the graders who have a masked row."""
        if self.grader is None:
            return row_mask
        return self.backend.count_by_index(self.grader, len(row_mask), row_mask)[self.grader] > 0

    def is_forbidden(self, rows: Rows, items: Values) -> Values:
        return self.forbidden.contains(rows, items) | ~self.is_eligible[items]

    def can_take(self, item: Values, rows: Rows, items: Values) -> Values:
        """Mask the `items`, (rows, k), that the row's grader may get and does not have."""
        cells = self.backend.index_cells(item, self.grader, rows)
        return ~(self.is_forbidden(rows, items) | cells.contains(rows, items))

    def find_allowed_items(self, row: Values) -> Values:
        """Mask the items that are not forbidden to the grader of `row`."""
        return ~self.is_forbidden(row[None], self.backend.xp.arange(self.n_items + 1)[None])[0]

    def count_available_graders(self, item: Values, row_mask: Values) -> Values:
        """For each item, count the graders of the masked rows who can take it."""
        row_mask = is_counted = self.expand_to_graders(row_mask)
        if self.grader is not None:
            is_counted = row_mask & (self.grader == self.backend.xp.arange(len(row_mask)))
        held_counts = self.count_cells(item, row_mask[:, None] & (item < self.n_items))
        blocked_counts = self.forbidden.count_by_item(row_mask) + held_counts
        return self.is_eligible * (is_counted.sum() - blocked_counts)
