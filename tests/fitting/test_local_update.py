"""`Fit.update` on a large class, against a fit of all the judgements."""

import numpy as np
import pytest

import jaxrank
from jaxrank import Comparisons, Rankings

ITEM_COUNT = 12_000
pytestmark = pytest.mark.slow


def sample_orders(row_count, size):
    rng = np.random.default_rng(0)
    offsets = np.cumsum(rng.integers(1, ITEM_COUNT // size, (row_count, size)), axis=1)
    bundles = (rng.integers(ITEM_COUNT, size=(row_count, 1)) + offsets) % ITEM_COUNT
    utility = rng.normal(1.5 * rng.normal(size=ITEM_COUNT)[bundles])
    return np.take_along_axis(bundles, np.argsort(-utility), 1)


def assert_equals_refit(updated, parts):
    expected = jaxrank.fit(parts, updated.model)
    np.testing.assert_array_equal(updated.graders, expected.graders)
    np.testing.assert_array_equal(updated.judgements, expected.judgements)
    assert np.max(np.abs(updated.score - expected.score) / expected.sd) < 0.02
    np.testing.assert_allclose(updated.sd, expected.sd, rtol=0.02)
    np.testing.assert_allclose(updated.reliability, expected.reliability, rtol=0.02)


def test_a_stream_of_new_graders_equals_a_refit():
    orders, roster = sample_orders(ITEM_COUNT, 5), range(ITEM_COUNT)
    orders[0] = orders[0, ::-1]  # a surprising ranking moves the scores most
    grader = np.array([f"g{7919 * row % ITEM_COUNT}" for row in roster], object)
    parts = [Rankings(orders[12:], grader[12:], items=roster)]
    first = updated = jaxrank.fit(parts[0])
    first_score = first.score.copy()
    for rows in np.split(np.arange(12), [1, 2, 3, 8]):
        parts.append(Rankings(orders[rows], grader[rows]))
        updated = updated.update(parts[-1])
    assert updated.diagnostics["updated_rows"] == 12
    assert_equals_refit(updated, parts)
    np.testing.assert_array_equal(first.update(parts[1]).score, first.update(parts[1]).score)
    np.testing.assert_array_equal(first.score, first_score)

    # A resubmission replaces the earlier ranking, which takes a full fit.
    parts.append(Rankings(orders[:1, ::-1], grader[:1]))
    replaced = updated.update(parts[-1])
    assert "updated_rows" not in replaced.diagnostics
    assert_equals_refit(replaced, parts)


def test_comparisons_by_known_graders_equal_a_refit():
    orders = sample_orders(5 * ITEM_COUNT, 2)
    grader = ITEM_COUNT + np.arange(len(orders)) % ITEM_COUNT
    model = jaxrank.BayesRank(item_effects=False)
    parts = [Comparisons(*orders[x].T, grader[x]) for x in (slice(2, None), slice(2))]
    fit = jaxrank.fit(parts[0], model)
    updated = fit.update(parts[1])
    assert updated.diagnostics["updated_rows"] == 2
    assert_equals_refit(updated, parts)

    # Upsets by the worst items over the best ones shrink every score.
    worst, best = fit.items[fit.order[-20:]], fit.items[fit.order[:20]]
    parts[1] = Comparisons(worst, best, grader[:20])
    assert_equals_refit(fit.update(parts[1]), parts)
