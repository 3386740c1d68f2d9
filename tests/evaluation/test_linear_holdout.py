import numpy as np
import pytest

from jaxrank import Comparisons, Rankings
from jaxrank.data import Pool
from jaxrank.evaluation import flag_graders, flags, linear_holdout

STUDENT_COUNT, REVERSED_COUNT = 300, 15


def sample_orders(size, round_count):
    """The first graders reverse their orders."""
    rng, grader = np.random.default_rng(0), np.arange(STUDENT_COUNT).repeat(round_count)
    bundles = rng.random((len(grader), STUDENT_COUNT)).argsort(1)[:, :size]
    utility = rng.normal(0, 1.5, STUDENT_COUNT)[bundles] + rng.normal(size=bundles.shape)
    utility[grader < REVERSED_COUNT] *= -1
    return np.take_along_axis(bundles, np.argsort(-utility, 1), 1), grader


@pytest.mark.parametrize("size", [2, 5])
def test_large_class_flags_reversed_graders_without_a_fit(size, monkeypatch):
    monkeypatch.setattr(flags, "MAX_REFITTED_ROW_COUNT", 0)
    monkeypatch.setattr(flags, "fit_each_without_warning", None)
    monkeypatch.setattr(linear_holdout, "_MAX_SAMPLE_SIZE", 1200)  # one per ranking of 5
    orders, grader = sample_orders(size, 20 if size == 2 else 4)
    data = Comparisons(*orders.T, grader) if size == 2 else Rankings(orders, grader)
    flag = flag_graders(data, authors="none")["flag"]
    assert (flag[:REVERSED_COUNT] == "reversed").mean() >= 0.8
    assert (flag[REVERSED_COUNT:] != "").mean() <= 0.01


def test_held_out_scores_exclude_every_judgement_of_the_grader(monkeypatch):
    monkeypatch.setattr(linear_holdout, "_SWEEP_COUNT", 1)
    data = Comparisons(list("aaab"), list("bbba"), ["amy", "amy", "amy", "ben"])
    (held_out,) = linear_holdout.predict_pairs(Pool.of(data))
    # Each score is (wins - losses) / (pairs + 2), from the other grader alone.
    np.testing.assert_allclose(held_out.difference, [-2 / 3] * 3 + [-6 / 5], rtol=1e-6)
