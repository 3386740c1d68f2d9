"""Conversion of a long table to comparisons."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from jaxrank.data import Comparisons
from jaxrank.data.checks import INVALID_WEIGHT_MESSAGE, find_invalid_weights
from jaxrank.io.cells import DRAW_WORDS, parse_counts, parse_flags
from jaxrank.io.headers import normalize_header
from jaxrank.io.layouts.covariates import is_by_side
from jaxrank.io.layouts.long_table import LongTable
from jaxrank.io.layouts.repeats import ParsedTable

_LEFT, _RIGHT, _DRAW, _UNKNOWN = range(4)
_WINNER_NAMES = ("winner", "chosen", "candidate_chosen")
_LOSER_NAMES = ("loser", "notChosen", "not chosen", "not_chosen", "candidate_not_chosen")


def parse_pairs(long: LongTable) -> ParsedTable:
    """Each row names its winner and its loser."""
    with ThreadPoolExecutor(1) as executor:
        executor.submit(lambda: long.graders)  # Fills the cache while the items are encoded.
        items, (winner, loser) = long.table.encode_ids(long.roles["winner"], long.roles["loser"])
    _validate_pair_ids(long)
    tie = parse_flags(long.table, long.roles["tie"]) if "tie" in long.roles else None
    winner_first = _find_winner_sides(long, items)
    covariates, weight = _orient_covariates(long, winner_first), long.parse_weights()
    return _build_comparisons(long, items, winner, loser, tie, winner_first, weight, covariates)


def parse_sides(long: LongTable) -> ParsedTable:
    """The winner is one of the row's two ids, the name of a side, or a word for a draw."""
    table, column = long.table, long.roles["winner"]
    items, (left, right) = table.encode_ids(long.roles["left"], long.roles["right"])
    item_index = {label: index for index, label in enumerate(items.tolist())}
    named_item = table.map_cells(column, lambda text: item_index.get(text, -1), np.int32)
    named_side = np.select([named_item == left, named_item == right], [_LEFT, _RIGHT], _UNKNOWN)
    is_filled = ~(table.match_value(column, "") | long.find_placeholders("winner"))
    word = _parse_outcome_words(long, use_suffixes=False)
    if (is_filled & (word == _UNKNOWN) & (named_side == _UNKNOWN)).any():
        word = _parse_outcome_words(long, use_suffixes=True)
    outcome = np.where(named_side == _UNKNOWN, word, named_side)
    problem = "{} could be the id of an item or a word for the outcome: rename that item"
    table.validate_rows((word != _UNKNOWN) & (word != outcome) & (left != right), column, problem)
    if "tie" in long.roles:
        is_tie = parse_flags(table, long.roles["tie"])
        outcome[is_tie], is_filled = _DRAW, is_filled | is_tie
    sides = " or ".join(repr(table.names[long.roles[role]]) for role in ("left", "right"))
    problem = f"{{}} is not an outcome: write one of the row's two ids, {sides}, or 'tie'"
    if set(table.take_head().list_values(column)) <= {"0", "1"}:
        problem += (
            ". If 1 is a win for the first item, pass left_wins=NAME (--column left_wins=NAME)"
        )
    table.validate_rows(is_filled & (outcome == _UNKNOWN), column, problem)
    long = long.drop_rows(~is_filled, "comparison", "with no winner")
    left, right, outcome = left[is_filled], right[is_filled], outcome[is_filled]
    return _build_from_sides(long, items, left, right, outcome, long.parse_weights(), True)


def parse_wins(long: LongTable) -> ParsedTable:
    """Each row has the wins of each side and the draws: counts, one-hot flags, or one flag."""
    items, (left, right) = long.table.encode_ids(long.roles["left"], long.roles["right"])
    counts = _parse_outcome_counts(long)
    has_outcome = counts.any(axis=1)
    long = long.drop_rows(~has_outcome, "comparison", "with no winner")
    counts, left, right = counts[has_outcome], left[has_outcome], right[has_outcome]
    _validate_unmirrored(long, left, right, counts)
    rows, outcome = np.nonzero(counts)
    long, count = long.take(rows), counts[rows, outcome]
    is_one_hot, weight = len(rows) == len(counts) and bool((count == 1).all()), long.parse_weights()
    if not is_one_hot:
        weight = count if weight is None else count * weight
    # A table of totals lists each pair once, in an order that need not be the one shown.
    return _build_from_sides(long, items, left[rows], right[rows], outcome, weight, is_one_hot)


def _validate_pair_ids(long: LongTable) -> None:
    """Raise for a word in place of an id: a draw, or the header of another export."""
    table, winner, loser = long.table, long.roles["winner"], long.roles["loser"]
    if (is_word := table.match_words(winner, [*DRAW_WORDS, *_WINNER_NAMES])).any():
        problem = "{} is a column name: stack only tables with the same header"
        table.validate_rows(is_word & table.match_words(loser, _LOSER_NAMES), winner, problem)
        is_draw = table.match_words(winner, DRAW_WORDS)
        is_item = (table.match_words(loser, DRAW_WORDS) & ~is_draw).any()
        problem = "{} is not an item: name both items of a draw, and add a column 'tie'"
        table.validate_rows(is_draw & ~is_item, winner, problem)


def _validate_unmirrored(
    long: LongTable, left: np.ndarray, right: np.ndarray, counts: np.ndarray
) -> None:
    """Raise if a table of totals states every result twice, once from each side."""
    rows = np.column_stack([left, right, counts])
    mirrored = np.column_stack([right, left, counts[:, [_RIGHT, _LEFT, _DRAW]]])
    if counts.max() > 1 and np.array_equal(np.unique(rows, axis=0), np.unique(mirrored, axis=0)):
        problem = (
            "each pair is also listed in reverse with the same totals: keep one of the two rows"
        )
        long.table.raise_error(0, long.roles["left"], problem)


def _parse_outcome_words(long: LongTable, use_suffixes: bool) -> np.ndarray:
    """With `use_suffixes`, `B` also means `Option B`. Such short words are often ids."""
    words = dict.fromkeys(map(normalize_header, DRAW_WORDS), _DRAW)
    for role, outcome, suffixes in (("left", _LEFT, ("a", "1")), ("right", _RIGHT, ("b", "2"))):
        key = normalize_header(long.table.names[long.roles[role]])
        words |= {role: outcome, key: outcome}
        if use_suffixes and key.endswith(suffixes):
            words[key[-1]] = outcome
    words.pop("", None)

    def parse_word(text: str) -> int:
        # A sign is part of a code such as -1.
        return _UNKNOWN if text[:1] == "-" else words.get(normalize_header(text), _UNKNOWN)

    return long.table.map_cells(long.roles["winner"], parse_word, np.int8)


def _parse_outcome_counts(long: LongTable) -> np.ndarray:
    """Return (rows, 3): the wins of the left item, those of the right item, and the draws."""
    table, counts = long.table, np.full((len(long.table), 3), np.nan)
    for outcome, role in enumerate(("left_wins", "right_wins", "tie")):
        if (column := long.roles.get(role)) is not None:
            counts[:, outcome] = count = parse_counts(table, column, long.options.decimal)
            is_invalid = find_invalid_weights(count) & ~np.isnan(count)
            table.validate_rows(
                is_invalid, column, INVALID_WEIGHT_MESSAGE.replace("weight", "count")
            )
    if "right_wins" not in long.roles:
        flag = counts[:, _LEFT].copy()
        problem = (
            "{} is not 1, 0 or 0.5: for counts, name the other side's wins with right_wins=NAME "
            "(--column right_wins=NAME)"
        )
        is_valid = np.isin(flag, [0, 0.5, 1]) | np.isnan(flag)
        table.validate_rows(~is_valid, long.roles["left_wins"], problem)
        is_draw = (flag == 0.5) | (counts[:, _DRAW] > 0)
        return np.stack([(flag == 1) & ~is_draw, (flag == 0) & ~is_draw, is_draw], 1).astype(float)
    return np.nan_to_num(counts)


def _find_winner_sides(long: LongTable, items: np.ndarray) -> np.ndarray | None:
    """Return 1 where the winner was on the left, 0 on the right, and NaN if that is unknown."""
    table, roles = long.table, long.roles
    if "winner_first" in roles:
        flag = parse_counts(table, roles["winner_first"], long.options.decimal)
        is_invalid = ~(np.isin(flag, [0, 1]) | np.isnan(flag))
        table.validate_rows(is_invalid, roles["winner_first"], "{} is neither true nor false")
        return flag
    if not {"left", "right"} <= roles.keys():
        return None
    side_keys = {normalize_header(table.names[roles[role]]) for role in ("left", "right")}
    if len(items) <= 3 and side_keys & set(map(normalize_header, items)):
        problem = "the winners are sides, not ids: choose layout='sides' (--layout sides)"
        table.raise_error(0, roles["winner"], problem)
    _, (winner, left, right) = table.encode_labels(*(roles[x] for x in ("winner", "left", "right")))
    flag = np.select([winner == left, winner == right], [1.0, 0.0], np.nan)
    return None if np.isnan(flag).all() else flag


def _build_from_sides(
    long: LongTable,
    items: np.ndarray,
    left: np.ndarray,
    right: np.ndarray,
    outcome: np.ndarray,
    weight: np.ndarray | None,
    has_sides: bool,
) -> ParsedTable:
    winner_first = outcome != _RIGHT
    winner, loser = np.where(winner_first, left, right), np.where(winner_first, right, left)
    sides = winner_first if has_sides else None
    tie, covariates = outcome == _DRAW, _orient_covariates(long, winner_first)
    return _build_comparisons(long, items, winner, loser, tie, sides, weight, covariates)


def _orient_covariates(long: LongTable, winner_first: np.ndarray | None) -> dict[str, np.ndarray]:
    """Return each covariate as the winner's value minus the loser's."""
    table, covariates = long.table, long.parse_covariates()
    for name, columns in long.covariates.items():
        if is_by_side([table.names[x] for x in columns], default=long.shape != "pairs"):
            flag = np.full(len(table), np.nan) if winner_first is None else winner_first * 1.0
            problem = (
                "this covariate is given by side, but the winner's side is unknown: add the "
                "columns left and right, or give it as NAME_winner and NAME_loser"
            )
            table.validate_rows(np.isnan(flag), columns[0], problem)
            covariates[name] = np.where(flag == 1, covariates[name], 0 - covariates[name])
    return covariates


def _build_comparisons(
    long: LongTable,
    items: np.ndarray,
    winner: np.ndarray,
    loser: np.ndarray,
    tie: np.ndarray | None,
    winner_first: np.ndarray | None,
    weight: np.ndarray | None,
    covariates: dict[str, np.ndarray],
) -> ParsedTable:
    graders, grader = long.graders
    data = Comparisons.from_indices(
        winner,
        loser,
        grader,
        len(items),
        n_graders=len(graders),
        tie=tie,
        weight=weight,
        covariates=covariates,
        winner_first=winner_first,
    )
    return ParsedTable(data.with_labels(items, graders, long.table.notes), long)
