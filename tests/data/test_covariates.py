"""Covariates and sides stay with their judgements."""

import numpy as np
import pandas as pd
import pytest

from jaxrank import Comparisons, DataError, Rankings
from jaxrank.data import Pool
from jaxrank.data.comparisons import LOSER_FIRST, UNKNOWN_SIDE, WINNER_FIRST
from jaxrank.data.screening import screen_judgements


def test_reordered_draw_negates_its_covariates_and_swaps_its_side():
    data = Comparisons(
        ["b", "b", "a", "a"],
        ["a", "a", "a", "b"],
        tie=[1, 0, 0, 0],
        covariates=pd.DataFrame({"length": [1, 2, 3, 4]}),
        winner_first=[True, True, False, None],
    )
    assert data.covariates[:, 0].tolist() == [-1, 2, 4]
    assert data.side.tolist() == [LOSER_FIRST, WINNER_FIRST, UNKNOWN_SIDE]


@pytest.mark.parametrize("has_covariates", [False, True])
def test_canonical_order_and_merging_keep_sides_and_covariates(has_covariates):
    rng = np.random.default_rng(0)
    columns = rng.integers(2, size=(5, 200))

    def build_data(winner, loser, grader, is_first, length):
        covariates = {"length": length} if has_covariates else None
        return Comparisons.from_indices(
            winner, loser + 2, grader, covariates=covariates, winner_first=is_first > 0
        )

    data, shuffled = build_data(*columns), build_data(*rng.permutation(columns, axis=1))
    for name in ("winner", "loser", "grader", "side", "covariates"):
        expected = getattr(data.canonical, name)
        np.testing.assert_array_equal(getattr(shuffled.canonical, name), expected)
    merged = data.canonical.merge_repeats()
    assert merged.weight @ (merged.side == WINNER_FIRST) == columns[3].sum()
    assert not has_covariates or merged.weight @ merged.covariates[:, 0] == columns[4].sum()


def test_ranking_covariates_follow_their_items():
    length = {"a": 1e9 + 1, "b": 1e9 + 2, "c": 1e9 + 4, "d": 1e9 + 8}
    orders = [["d", {"c", "a", "b"}], ["b", "a"], ["c"], ["a", "d", "c"]]
    rows = [length, [length["b"], length["a"]], [0], length]
    data = Rankings(orders, covariates={"length": rows})
    pooled = Pool.of([data, data.take([1]), data.drop_entries(data.item == 3)]).rankings
    pairs = pooled.canonical.to_comparisons()
    values = np.array(list(length.values()))
    assert pairs.covariate_names == ("length",)
    np.testing.assert_array_equal(pairs.covariates.T[0], values[pairs.winner] - values[pairs.loser])


def test_padding_of_indexed_rankings_is_ignored():
    covariates = {"x": [[1, 3, np.nan], [0, 1, 2]]}
    data = Rankings.from_indices([[0, 1, -1], [2, 1, 0]], covariates=covariates)
    assert data.covariates[:, 0].tolist() == [0, 2, 0, 1, 2]


def test_pooled_covariates_are_matched_by_name():
    first = Comparisons(["a"], ["b"], covariates={"x": [1], "y": [2]})
    second = Comparisons(["c"], ["b"], covariates={"y": [4], "x": [3]}, winner_first=[True])
    pooled = Pool.of([first, second]).comparisons
    assert pooled.covariates.tolist() == [[1, 2], [3, 4]]
    assert pooled.side.tolist() == [UNKNOWN_SIDE, WINNER_FIRST]
    with pytest.raises(DataError, match="only some of the judgements have the covariate 'x'"):
        screen_judgements([first, Rankings([["a", "c"]])])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Comparisons([1, 2], [2, 3], covariates={"x": [0, None]}), "row 2, column 'x'"),
        (lambda: Comparisons([1, 2], [2, 3], covariates={"x": [0]}), "equal lengths"),
        (lambda: Comparisons([1], [2], covariates={"x": ["long"]}), "must be a number"),
        (lambda: Comparisons([1], [2], covariates=[[1.0]]), "mapping from names"),
        (lambda: Comparisons([1], [2], winner_first=[-1]), "true, false or None"),
        (lambda: Rankings([[1, 2], [2, 3]], covariates={"x": [[0, 1], {2: 0}]}), "row 2, col"),
        (lambda: Rankings([[1, 2]], covariates={"x": [5]}), "expected 2 values"),
        (lambda: Rankings([[1, {2, 3}]], covariates={"x": [[0, 1, 2]]}), "tie group"),
    ],
)
def test_invalid_covariate_raises(build, message):
    with pytest.raises(DataError, match=message):
        build()
