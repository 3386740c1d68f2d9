import numpy as np
import pytest
from scipy.special import expit, ndtr

import jaxrank
from jaxrank import DataError, simulate
from jaxrank.models import BTL, RBTL, BayesRank, Mallows, Median, PlackettLuce, ScoreMallows
from jaxrank.simulation import Marking, Misfits

STUDENT_COUNT = 2000


@pytest.mark.parametrize(
    ("model", "win_probability"),
    [
        (
            BayesRank(prior_sd=2, alpha=3, beta=6),
            lambda difference, reliability: ndtr(difference * np.sqrt(reliability / 2)),
        ),
        (BTL(prior_sd=2), lambda difference, _: expit(difference)),
        (RBTL(a=1.0), lambda difference, reliability: expit(difference * reliability)),
        (PlackettLuce(), lambda difference, _: expit(difference)),
        (ScoreMallows(), lambda difference, _: expit(difference)),
        (Mallows(eta=0.7), lambda difference, _: expit(0.7 * np.sign(difference))),
    ],
)
def test_win_frequency_matches_model_probability(model, win_probability):
    simulated = simulate(STUDENT_COUNT, model, size=2, reviews=8)
    difference = simulated.score[simulated.data.winner] - simulated.score[simulated.data.loser]
    expected = win_probability(np.abs(difference), simulated.reliability[simulated.data.grader])
    assert abs((difference > 0).sum() - expected.sum()) < 4 * np.sqrt(
        (expected * (1 - expected)).sum()
    )
    assert simulated.score.std() == pytest.approx(
        getattr(model, "prior_sd", None) or 1, rel=4 / np.sqrt(2 * STUDENT_COUNT)
    )


def test_each_misfit_kind_reorders_bundles_as_documented():
    simulated = simulate(
        STUDENT_COUNT,
        BTL(prior_sd=1e6),
        misfits=Misfits(random=0.2, reversed=0.1, biased=0.3, absent=0.15),
    )
    expected_counts = {"random": 400, "reversed": 200, "biased": 600, "absent": 300, "model": 500}
    assert {kind: (simulated.kind == kind).sum() for kind in expected_counts} == expected_counts
    orders, kind = simulated.data.item.reshape(-1, 5), simulated.kind[simulated.data.grader]
    decreases = np.diff(simulated.score[orders]) < 0
    assert len(orders) == STUDENT_COUNT - 300
    assert "absent" not in kind
    assert decreases[kind == "model"].all()
    assert not decreases[kind == "reversed"].any()
    assert decreases[kind == "random"].mean() == pytest.approx(0.5, abs=0.04)
    # A biased order is two decreasing runs, and all graders favour the same items.
    has_two_runs = (kind == "biased") & ~decreases.all(1)
    assert ((~decreases[has_two_runs]).sum(1) == 1).all()
    is_favoured = np.arange(5) <= decreases[has_two_runs].argmin(1)[:, None]
    assert has_two_runs.sum() > 200
    assert not set(orders[has_two_runs][is_favoured]) & set(orders[has_two_runs][~is_favoured])


def test_marks_equal_true_mark_plus_grader_bias_and_noise():
    simulated = simulate(
        STUDENT_COUNT, marking=Marking(offset=500, scale=20, bias_mean=30, bias_sd=10, highest=1000)
    )
    np.testing.assert_allclose(simulated.mark, 500 + 20 * simulated.score, rtol=1e-6)
    by_grader = np.argsort(simulated.data.grader, kind="stable")
    error = (simulated.data.score - simulated.mark[simulated.data.item])[by_grader].reshape(
        STUDENT_COUNT, 5
    )
    noise_variance = 20**2 / simulated.reliability
    assert np.mean(error.var(1, ddof=1) / noise_variance) == pytest.approx(
        1, abs=4 * np.sqrt(0.5 / STUDENT_COUNT)
    )
    z_score = (error.mean(1) - 30) / np.sqrt(10**2 + noise_variance / 5)
    assert abs(z_score.mean()) < 4 / np.sqrt(STUDENT_COUNT)
    assert z_score.std() == pytest.approx(1, abs=4 / np.sqrt(2 * STUDENT_COUNT))


@pytest.mark.slow
def test_marking_keeps_the_class_and_clips_marks_to_the_scale():
    options = {"model": BayesRank(prior_sd=100), "misfits": Misfits(reversed=0.3, absent=0.2)}
    ranked, marked = (
        simulate(50, **options),
        simulate(50, **options, marking=Marking(5, 0.03, 0, 0, highest=10)),
    )
    np.testing.assert_allclose(marked.score, ranked.score, rtol=1e-6)
    assert marked.kind.tolist() == ranked.kind.tolist()
    assert set(marked.data.score) == set(range(11))
    assert len(marked.data) == 40 * 5
    for grader in np.unique(marked.data.grader):
        grader_marks = marked.data.take(marked.data.grader == grader)
        correlation = np.corrcoef(grader_marks.score, marked.mark[grader_marks.item])[0, 1]
        assert (correlation < 0) == (marked.kind[grader] == "reversed")


def test_design_is_balanced_and_excludes_own_items():
    data = simulate(50, BTL(), reviews=10).data
    assert isinstance(data, jaxrank.Rankings)
    assert (np.bincount(data.item) == 10).all()
    assert (np.bincount(data.grader) == 2).all()
    assert not (data.item.reshape(-1, 5) == data.grader[:, None]).any()


def test_seed_determines_the_class():
    first, repeated, other = (simulate(50, BTL(), reviews=10, seed=seed) for seed in (1, 1, 2))
    assert np.array_equal(first.data.item, repeated.data.item)
    assert np.array_equal(first.score, repeated.score)
    assert not np.array_equal(first.score, other.score)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: simulate(5), "students must be .* 6"),
        (lambda: simulate(9, reviews=0), "reviews must be"),
        (lambda: simulate(10**9), "at most"),
        (lambda: simulate(9, seed=2**40), "seed must be at most"),
        (lambda: simulate(9, Median()), "cannot simulate"),
        (lambda: simulate(9, BTL), "instance of Model"),
        (lambda: simulate(9, BTL(prior_sd=np.inf)), "finite prior_sd"),
        (lambda: Misfits(random=0.7, biased=0.7), "fractions"),
        (lambda: simulate(9, BTL(), marking=Marking()), "only BayesRank"),
        (lambda: Marking(highest=10), "offset from 0 to highest"),
        (lambda: Misfits(absent=1), "absent"),
        (lambda: simulate(9, misfits=Misfits(absent=0.99)), "absent"),
    ],
)
def test_invalid_settings_raise_data_error(call, message):
    with pytest.raises(DataError, match=message):
        call()
