"""Cells that look like part of a ranking, but are ratings or codes for a missing entry."""

import re

import numpy as np

from jaxrank.data.rankings import compute_segment_indices
from jaxrank.errors import DataError
from jaxrank.io.cells import holds_ordinals
from jaxrank.io.headers import format_names, split_grid_name
from jaxrank.io.layouts.long_table import LongTable

_RANK_WORDING = re.compile(r"\b(rank|order)", re.IGNORECASE)
_RATING_WORDING = re.compile(r"\b(rat(e|ings?)|scores?|marks?|grades?|points|stars)\b", re.I)
_HIGH_IS_BEST = re.compile(
    r"\b(?!1\b)\d+\s*(=|:|is|being|for)\s*(the )?(best|highest|top|most|excellent)"
    r"|\b1\s*(=|:|is|being|for)\s*(the )?(worst|lowest|least|poor)|worst (first|to best)",
    re.IGNORECASE,
)
_NULL_WORDS = ("NA", "NULL", "None", "nan")
_MIN_VALID_FRACTION = 0.8


def find_unranked_entries(
    long: LongTable, item: np.ndarray, rank: np.ndarray, ranking: np.ndarray
) -> np.ndarray:
    """Mask the entries whose rank of 0 means unranked. Raise `DataError` if that is unclear.

    In a grid, 0 is the usual code for an unranked item. Elsewhere, ranks may start at 0.
    """
    is_zero = rank == 0
    if long.options.zero_rank is not None or not is_zero.any():
        return is_zero & (long.options.zero_rank == "unranked")
    length, zero_count = np.bincount(ranking), np.bincount(ranking, is_zero)
    is_zero_based = bool((zero_count[length > 1] > 0).all())
    if long.shape == "grid":
        # With one 0 per row, only the ranks that other rows give those items tell the two apart.
        is_evidence = ~is_zero & np.isin(item, item[is_zero])
        zero_votes = np.bincount(item, is_zero)[item[is_evidence]]
        is_low = zero_votes @ (rank[is_evidence] - length[ranking[is_evidence]] / 2) > 0
        is_unclear = is_zero_based and zero_count.max() == 1 and not is_low
    else:
        has_excess = zero_count > np.maximum(np.bincount(ranking, rank == 1), 1)
        is_unclear = not is_zero_based or 2 * has_excess.sum() > np.count_nonzero(length)
    problem = (
        "{} could be the best rank or mean unranked: choose zero_rank='best' (--zero-rank best) "
        "or zero_rank='unranked' (--zero-rank unranked)"
    )
    long.table.validate_rows(is_zero & is_unclear, long.roles["rank"], problem)
    return is_zero & (long.shape == "grid")


def validate_no_padding(long: LongTable, rank: np.ndarray, ranking: np.ndarray) -> None:
    """Raise `DataError` for an item such as `NA` or 0 that only ever ends rankings."""
    table, column = long.table, long.roles["item"]
    is_null = table.match_words(column, _NULL_WORDS)
    is_padding = is_null & (is_null.sum() > 1)
    if (is_zero := table.match_value(column, "0")).any():
        is_padding |= is_zero & (sum(map(str.isdigit, table.list_values(column))) == 1)
    if not is_padding.any():
        return
    last_item_rank = np.zeros(ranking.max() + 1)
    np.maximum.at(last_item_rank, ranking[~is_padding], rank[~is_padding])
    if (rank > last_item_rank[ranking])[is_padding].all():
        problem = "{} only ever ends a ranking: if it is padding, pass it as missing= (--missing)"
        table.validate_rows(is_padding, column, problem + "; if it is an item, rename it")


def validate_grid_ranks(long: LongTable, rank: np.ndarray, ranking: np.ndarray) -> None:
    """Raise `DataError` unless a grid's wording and numbers show ranks, with 1 best."""
    table, columns = long.table, long.series["ranks"]
    if long.options.ties or holds_ordinals(table, long.roles["rank"]):
        return
    has_questions = len(table.names) > long.source_width + 2
    wording = " ".join(table.list_values(long.source_width + 2)) if has_questions else ""
    says_rank = bool(_RANK_WORDING.search(wording))
    says_rating = _HIGH_IS_BEST.search(wording) or (
        _RATING_WORDING.search(wording) and not says_rank
    )
    first_rank = int(rank.min() > 0)
    is_valid, has_first = _inspect_rankings(rank - first_rank, ranking)
    is_stated = says_rank or long.options.layout is not None
    is_plausible = has_first.mean() > 0.5 if is_stated else is_valid.mean() >= _MIN_VALID_FRACTION
    if says_rating or not is_plausible or rank.max() > len(columns):
        names = format_names([split_grid_name(table.names[column])[1] for column in columns])
        raise DataError(
            f"the numbers for {names} could be ratings or ranks. For ratings, where higher is "
            "better, choose layout='ratings' (--layout ratings). For ranks, where lower is better "
            "and equal numbers are ties, choose layout='grid', ties=True (--layout grid --ties)"
        )


def _inspect_rankings(offset: np.ndarray, ranking: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Mask the rankings like 0, 1, 2 or 0, 0, 2 or 0.5, 0.5, 2, and those with a first rank."""
    order = np.lexsort((offset, ranking))
    offset, ranking = offset[order], np.unique(ranking[order], return_inverse=True)[1]
    index = compute_segment_indices(np.bincount(ranking))
    group = np.cumsum((index == 0) | (np.diff(offset, prepend=0) != 0)) - 1
    group_size = np.bincount(group)
    group_start = index[np.cumsum(group_size) - group_size][group]
    is_regular = (offset == group_start) | (offset == group_start + (group_size[group] - 1) / 2)
    return np.bincount(ranking, ~is_regular) == 0, (is_regular | (offset == 0))[index == 0]
