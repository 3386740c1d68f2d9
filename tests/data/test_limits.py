"""Work that cannot fit in memory or in int32 indices is refused before it starts."""

import numpy as np
import pytest

import jaxrank
from jaxrank import BTL, Comparisons, DataError, Rankings
from jaxrank.arrays import Orders, fit_arrays

LONG_RANKING = np.arange(10_000)[None]


@pytest.mark.parametrize(
    "run",
    [
        lambda: jaxrank.fit(Rankings(LONG_RANKING), BTL()),
        lambda: jaxrank.fit(Rankings([[{-2, -1}, *range(9_998)]]), BTL()),
        lambda: fit_arrays(BTL(), Orders(LONG_RANKING), 10_000),
    ],
)
def test_long_ranking_is_not_expanded_into_pairs(run):
    with pytest.raises(DataError, match=r"49,99\d,\d+ pairs.*use PlackettLuce"):
        run()


@pytest.mark.parametrize(
    "run",
    [
        lambda: Rankings.from_indices(np.broadcast_to(np.arange(4), (2**29 + 1, 4))),
        lambda: Comparisons(*np.broadcast_to([[0], [1]], (2, 2**31))),
        lambda: jaxrank.fit([Comparisons.from_indices([0] * 2**18, [1] * 2**18)] * 2**12),
    ],
)
def test_too_many_entries_raise(run):
    with pytest.raises(DataError, match="entries and the limit is"):
        run()
