"""`CutoffPolicy` and other weighted policies in `assign`, and rounds on the command line."""

import io
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

import jaxrank
from jaxrank import DataError, Rankings, Scores, assign
from jaxrank.assignment import CutoffPolicy
from jaxrank.cli import app
from jaxrank.core.policies import resolve_policy
from tests.assignment.constraints import assert_no_self_review, count_reviews
from tests.assignment.test_history import create_fit

SCORE = np.linspace(-3, 3, 600)


def count_new_reviews(policy, history_count=10):
    fit = create_fit(Rankings([range(600)] * history_count), None, SCORE, params={"prior_sd": 1.0})
    bundles = assign(range(600), range(600), authors="same", fit=fit, policy=policy, seed=0)
    assert_no_self_review(bundles, range(600), {item: [item] for item in range(600)})
    return np.bincount(bundles.ravel(), minlength=600)


@pytest.mark.parametrize(
    ("policy", "boundaries"),
    [
        (CutoffPolicy(top=0.1), [2.4]),
        (CutoffPolicy(top=[0.75, 0.25]), [-1.5, 1.5]),
        (CutoffPolicy(boundaries=[-2, 0.5]), [-2, 0.5]),
    ],
)
def test_reviews_are_proportional_to_the_documented_weights(policy, boundaries):
    sd = (1 + 0.3 * 10) ** -0.5
    weight = sum(np.exp(-2 * ((SCORE - boundary) / sd) ** 2) for boundary in boundaries)
    # Random rounding moves each count by less than 1, and the common scale slightly.
    expected = 3000 * weight / weight.sum()
    np.testing.assert_allclose(count_new_reviews(policy), expected, atol=1, rtol=0.01)


def test_minimum_comes_before_the_boundary():
    assert count_new_reviews(CutoffPolicy(0.1, min_reviews=3), 1).min() == 2
    assert set(count_new_reviews(CutoffPolicy(0.1, min_reviews=9), 1)) == {5}


@given(st.integers(8, 30), st.integers(2, 4), st.integers(1, 12), st.integers(0, 2**32))
def test_small_classes_reach_the_minimum_whatever_the_batch_size(n, size, batch_size, seed):
    rng, policy = np.random.default_rng(seed), CutoffPolicy(0.2, min_reviews=size)
    grader, bundles, fit = np.arange(2 * n) % n, [], None
    for start in range(0, 2 * n, batch_size := min(batch_size, n)):
        options = {"fit": fit, "pending": [], "policy": policy, "seed": seed + start}
        graders = grader[start : start + batch_size]
        bundles += assign(range(n), graders, size, authors="same", **options).tolist()
        fit = create_fit(Rankings.from_indices(bundles, grader[: len(bundles)], n), rng)
    assert_no_self_review(bundles, grader, {item: [item] for item in range(n)})
    assert min(count_reviews(bundles, range(n))) >= size


def test_boundaries_are_marks_if_the_fit_has_marks():
    rng, item = np.random.default_rng(0), np.tile(np.arange(100), 6)
    history = Scores(item, 40 + item / 2 + rng.normal(0, 2, 600), rng.permutation(item) + 100)
    policy = CutoffPolicy(boundaries=55)
    bundles = assign(range(100), range(100), authors="same", history=history, policy=policy, seed=0)
    assert np.median(40 + bundles / 2) == pytest.approx(55, abs=2)


def test_marks_as_boundaries_of_a_fit_without_marks_raise():
    with pytest.raises(DataError, match="the fit has no marks: use top"):
        count_new_reviews(CutoffPolicy(boundaries=[50, 60]))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("top=0.1", CutoffPolicy(0.1)),
        ("top=.4/0.1:min_reviews=3", CutoffPolicy([0.1, 0.4], min_reviews=3)),
        ("boundaries=-1/50.5", CutoffPolicy(boundaries=np.array([-1, 50.5]))),
    ],
)
def test_text_form_and_repr_give_an_equal_policy(text, expected):
    assert resolve_policy(text) == eval(repr(expected)) == expected
    assert hash(resolve_policy(text)) == hash(expected)


@pytest.mark.parametrize(
    ("create_policy", "message"),
    [
        (CutoffPolicy, "exactly one"),
        (lambda: CutoffPolicy(0.1, boundaries=50), "exactly one"),
        (lambda: CutoffPolicy(10), "between 0 and 1"),
        (lambda: CutoffPolicy([]), "finite number"),
        (lambda: CutoffPolicy("0.1"), "finite number"),
        (lambda: CutoffPolicy(boundaries=np.nan), "finite number"),
        (lambda: CutoffPolicy(0.1, min_reviews=1.5), "min_reviews must be"),
        (lambda: resolve_policy("top=10%"), "cannot parse"),
        (lambda: resolve_policy(CutoffPolicy), "there is no policy"),
    ],
)
def test_invalid_cutoff_raises(create_policy, message):
    with pytest.raises(DataError, match=message):
        create_policy()


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"min_reviews": 2, "weigh_items": lambda estimate: estimate.score}, "non-negative"),
        ({"min_reviews": 2, "weigh_items": lambda estimate: 1.0}, "not values of shape"),
        ({"weigh_items": lambda estimate: estimate.sd}, "integer min_reviews"),
    ],
)
def test_invalid_weighted_policy_raises(attributes, message):
    with pytest.raises(DataError, match=message):
        count_new_reviews(SimpleNamespace(is_adaptive=True, propose_bundles=print, **attributes))


@pytest.fixture
def run_round(tmp_path, monkeypatch):
    """Return a function that assigns a round, and writes it back ranked without two dropouts."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "roster.csv").write_text("\n".join(["student", *(f"s{x:02}" for x in range(24))]))

    def run(name, options=""):
        line = f"assign roster.csv --authors same --size 4 --seed 0 {options}"
        result = CliRunner().invoke(app, line.split(), catch_exceptions=False)
        assert result.exit_code == 0, result.stderr
        rows = pd.read_csv(io.StringIO(result.stdout))
        returned = rows[:-8].assign(rank=rows.groupby("bundle")["item"].rank().astype(int))
        returned.to_csv(name, index=False)
        return rows

    return run


def test_rounds_use_every_history_file_and_can_be_stacked(run_round):
    rounds = [
        run_round("1.csv"),
        run_round("2.csv", "--history 1.csv --policy random"),
        run_round("3.csv", "--history 1.csv --history 2.csv --policy random"),
    ]
    assert pd.concat(rounds)["bundle"].unique().tolist() == list(range(1, 73))
    returned = pd.concat(pd.read_csv(f"{number}.csv") for number in (1, 2, 3))
    assert not returned.duplicated(["grader", "item"]).any()
    assert len(jaxrank.read(returned)) == 3 * 22
    late = run_round("late.csv", "--pending 3.csv --grader s23 --bundles 3")
    assert late["bundle"].min() > 70


def test_command_line_takes_a_cutoff(run_round):
    run_round("1.csv")
    counts = run_round("2.csv", "--history 1.csv --policy top=0.25")["item"].value_counts()
    assert counts.reindex(["s03", "s04", "s05", "s06", "s07", "s08"]).sum() > 40
    assert "s22" not in counts
