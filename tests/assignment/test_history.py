"""Constraints with a history or pending bundles, adaptive policies, and staff selection."""

from itertools import combinations, product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxrank
from jaxrank import Comparisons, DataError, Fit, Rankings, Scores, assign
from jaxrank.assignment import POLICIES, pieces_for_staff, pieces_to_mark
from jaxrank.assignment.encoding import encode_history
from jaxrank.core.policies import REFIT_TOLERANCE
from jaxrank.data import Pool
from jaxrank.results.record import FitRecord
from jaxrank.types import ScoreUncertainty
from tests.assignment.constraints import (
    assert_no_self_review,
    compute_count_range,
    count_reviews,
    create_teams,
    is_connected,
)

seeds, policies = st.integers(0, 2**32), st.sampled_from(list(POLICIES))


def create_fit(history, rng, score=None, sd=0.3, covariance=None, params=None):
    """Return a fit with given scores, to test the constraints without running inference."""
    pool = Pool.of(history)
    score = rng.normal(size=pool.n_items) if score is None else np.asarray(score, float)
    uncertainty = None
    if sd is not None:
        uncertainty = ScoreUncertainty(np.full(pool.n_items, sd), covariance=covariance)
    record = FitRecord(
        items=pool.items,
        graders=pool.graders,
        score=score,
        converged=True,
        params=params or {},
        diagnostics={},
        convergence_message="",
        notes=(),
        data_notes=(),
        item_counts=pool.item_counts,
        grader_counts=pool.grader_counts,
        components=np.zeros(pool.n_items, int),
        uncertainty=uncertainty,
        joint_uncertainty=uncertainty,
    )
    return Fit(jaxrank.BayesRank(), "ep", record, pool)


def run_algorithm_1(mean, eligible, size):
    distance = (mean[eligible, None] - mean[eligible]) ** 2
    neighbours = np.argsort(distance, axis=1)[:, :size]
    return set(
        eligible[neighbours[np.take_along_axis(distance, neighbours, axis=1).sum(1).argmin()]]
    )


@settings(max_examples=60)
@given(
    st.integers(3, 9),
    st.integers(1, 4),
    st.booleans(),
    st.integers(2, 6),
    st.booleans(),
    policies,
    seeds,
)
def test_sequential_assignment_ends_balanced(
    n_teams, team_size, item_per_student, size, returns, policy, seed
):
    rng = np.random.default_rng(seed)
    graders, authors = create_teams([team_size] * n_teams, item_per_student)
    size = min(size, len(authors) - (team_size if item_per_student else 1))
    returned, pending = {}, {}
    for step, grader in enumerate(graders):  # teammates are consecutive: the worst case
        history = Rankings(list(returned.values()), list(returned)) if returned else None
        options = {
            "history": history,
            "fit": history and create_fit(history, rng),
            "pending": pending,
        }
        (bundle,) = assign(
            list(authors),
            [grader],
            size,
            authors=authors,
            policy=policy,
            seed=seed + step,
            **options,
        )
        (returned if returns and rng.random() < 0.6 else pending)[grader] = list(bundle)
    bundles = returned | pending
    assert_no_self_review(bundles.values(), bundles, authors)
    assert compute_count_range(bundles.values(), authors) <= 1
    assert is_connected(bundles.values(), authors) or (returns and policy != "random")


@pytest.mark.parametrize(("n", "size"), [(50, 2), (61, 5)])
def test_earlier_results_are_accepted_as_pending(n, size):
    results = []
    for grader in range(n):
        results.append(
            assign(range(n), [grader], size, authors="same", pending=results, seed=grader)
        )
    bundles = np.concatenate(results)
    assert_no_self_review(bundles, range(n), {item: [item] for item in range(n)})
    assert compute_count_range(bundles, range(n)) == 0
    assert is_connected(bundles, range(n))


@settings(max_examples=80)
@given(st.integers(5, 30), st.integers(2, 5), st.sampled_from([0, 0.3]), policies, seeds)
def test_rounds_with_dropouts_give_unseen_items_first_and_no_duplicate_bundle(
    n, size, dropout, policy, seed
):
    rng, size = np.random.default_rng(seed), min(size, n - 2)
    orders, graders = [list(range(1, size + 1))], [0]
    for step in range(3):
        history = Rankings(orders, graders)
        options = {"history": history, "fit": create_fit(history, rng)}
        bundles = assign(
            range(n), range(n), size, authors="same", policy=policy, seed=seed + step, **options
        )
        assert_no_self_review(bundles, range(n), {item: [item] for item in range(n)})
        for grader, bundle in enumerate(bundles.tolist()):
            before = [set(order) for order, by in zip(orders, graders, strict=True) if by == grader]
            unseen = set(range(n)).difference([grader], *before)
            assert set(bundle) not in before
            assert len(set(bundle) & unseen) == min(size, len(unseen))
            if rng.random() >= dropout:
                orders.append(bundle)
                graders.append(grader)


@settings(max_examples=150)
@given(st.integers(6, 7), st.integers(1, 3), st.integers(1, 8), policies, seeds)
def test_review_counts_are_optimally_balanced(n, n_graders, n_earlier, policy, seed):
    rng = np.random.default_rng(seed)
    earlier = [rng.choice(n, 2, replace=False).tolist() for _ in range(n_earlier)]
    history = Rankings(earlier, range(n_earlier))
    seen = [
        {grader, *(earlier[grader] if grader < n_earlier else ())} for grader in range(n_graders)
    ]
    options = {"history": history, "fit": create_fit(history, rng), "policy": policy, "seed": seed}
    bundles = assign(
        range(n), range(n_graders), 2, authors={item: item for item in range(n_graders)}, **options
    )

    def sum_squared_counts(design):
        return sum(count**2 for count in count_reviews([*earlier, *design], range(n)))

    choices = [combinations(set(range(n)) - forbidden, 2) for forbidden in seen]
    assert sum_squared_counts(bundles.tolist()) == min(map(sum_squared_counts, product(*choices)))


@settings(max_examples=100)
@given(st.integers(45, 120), st.integers(2, 7), seeds)
def test_nearest_matches_algorithm_1_on_least_reviewed_items(n, size, seed):
    rng = np.random.default_rng(seed)
    reviewed_twice = rng.choice(n, n // 3, replace=False)
    history = Rankings([rng.permutation(n), reviewed_twice], ["ta1", "ta2"])
    fit = create_fit(history, rng)
    (bundle,) = assign(range(n), [0], size, authors="same", fit=fit, policy="nearest", seed=seed)
    assert set(bundle) == run_algorithm_1(
        fit.score, np.setdiff1d(np.arange(1, n), reviewed_twice), size
    )


def test_late_item_is_assigned_first_with_its_nearest_neighbours():
    history = Rankings([range(11)])
    fit = create_fit(history, None, score=np.arange(11))
    bundles = assign(range(12), ["ta1"], 4, authors="none", fit=fit, policy="nearest", seed=0)
    assert set(bundles[0]) == {11, 4, 5, 6}
    bundles = assign(range(12), list("abc"), 4, authors="none", fit=fit, seed=0)
    assert (bundles == 11).sum() == 2


def test_withdrawn_items_are_not_assigned():
    history = Rankings([range(12)])
    fit = create_fit(history, np.random.default_rng(0))
    assert (
        count_reviews(assign(range(8), range(4), 4, authors="none", fit=fit, seed=0), range(8))
        == [2] * 8
    )


def test_nearest_partitions_sorted_items_and_shuffles_bundles():
    rng = np.random.default_rng(0)
    fit = create_fit(Rankings([range(200)]), rng)
    bundles = assign(range(200), range(40), authors="none", fit=fit, policy="nearest", seed=0)
    assert set(map(frozenset, bundles.tolist())) == set(
        map(frozenset, np.argsort(fit.score).reshape(-1, 5).tolist())
    )
    scores = fit.score[bundles]
    assert abs(np.corrcoef(scores.mean(1), np.arange(40))[0, 1]) < 0.5
    assert (np.ptp(np.sign(np.diff(scores)), axis=1) == 0).mean() < 0.2


@pytest.mark.parametrize(
    "params", [{"prior_sd": 1.0, "alpha": 5, "beta": 5}, {"prior_sd": np.inf}, {}]
)
def test_default_policy_groups_close_scores_for_any_model(params):
    fit = create_fit(Rankings([range(300)] * 9), np.random.default_rng(0), params=params)
    close, random = (
        fit.score[assign(range(300), range(300), authors="same", fit=fit, seed=0, **policy)]
        .std(1)
        .mean()
        for policy in ({}, {"policy": "random"})
    )
    assert close < random / 2


def test_returned_pending_bundle_counts_once():
    history = Rankings([[0, 1], [2, 3], [2, 3]], ["a", "b", "c"])
    for pending in ({"a": [1, 0]}, Rankings([[1, 0]], ["a"]), Comparisons([1], [0], ["a"])):
        for seed in range(5):
            bundles = assign(
                range(4),
                ["d"],
                2,
                authors="none",
                history=history,
                pending=pending,
                policy="random",
                seed=seed,
            )
            assert set(bundles[0]) == {0, 1}


@pytest.mark.parametrize(
    "history", [Comparisons([0], [1], ["a"]), Scores([0, 1], [5, 6], ["a", "a"])]
)
def test_comparisons_and_marks_count_as_seen(history):
    pending = np.array([[2, 3], [2, 3]])
    bundles = assign(
        range(4),
        ["a"],
        2,
        authors="none",
        history=history,
        pending=pending,
        policy="random",
        seed=0,
    )
    assert set(bundles[0]) == {2, 3}


def test_grader_without_an_item_gets_a_bundle():
    assert set(assign(range(4), [9], 2, authors="same", pending={0: [1, 2]}, seed=0)[0]) == {0, 3}


def test_grader_with_no_new_bundle_raises():
    history = Rankings([[0, 1], [1, 2], [2, 0]], ["a"] * 3)
    with pytest.raises(DataError, match="'a' has had every possible bundle"):
        assign(range(3), ["a"], 2, authors="none", history=history, policy="random")


def test_history_of_other_items_raises():
    with pytest.raises(DataError, match="none of the items"):
        assign(range(6), range(6), 2, authors="same", history=Rankings([["0", "1"]]))


def test_loaded_fit_requires_history(tmp_path):
    history = Rankings([range(6)])
    create_fit(history, np.random.default_rng(0)).save(tmp_path / "fit")
    fit = Fit.load(tmp_path / "fit")
    assert assign(range(6), range(6), 2, authors="same", history=history, fit=fit).shape == (6, 2)
    with pytest.raises(DataError, match="history too"):
        assign(range(6), range(6), 2, authors="same", fit=fit)


def test_history_is_fitted_without_a_fit():
    history = jaxrank.simulate(50, jaxrank.BTL(), reviews=10).data
    refitted, given_fit = (
        assign(range(50), range(50), authors="same", history=history, fit=fit, seed=1)
        for fit in (None, jaxrank.fit(history, method="ep", tolerance=REFIT_TOLERANCE))
    )
    assert np.array_equal(refitted, given_fit)


def test_staff_get_uncertain_items_where_scores_are_dense():
    score, sd = np.linspace(-3, 3, 21), np.full(21, 0.3)
    sd[[0, 7, 10]] = 0.6
    assert pieces_for_staff(create_fit(Rankings([range(21)]), None, score, sd), 2).tolist() == [
        10,
        7,
    ]


def test_staff_selection_covers_correlated_groups():
    group = np.arange(12) // 4
    covariance = (group[:, None] == group) * np.array([0.6, 0.5, 0.5])[group] + 0.05 * np.eye(12)
    fit = create_fit(
        Rankings([range(12)]), None, np.zeros(12), np.sqrt(covariance.diagonal()), covariance
    )
    assert sorted(group[pieces_for_staff(fit, 3)]) == [0, 1, 2]
    assert sorted(pieces_for_staff(fit, 99)) == list(range(12))


def test_staff_selection_reduces_rank_error_more_than_largest_sd_or_random():
    rng = np.random.default_rng(0)
    mean, sd = rng.normal(size=60), rng.uniform(0.3, 0.7, 60)
    truth = mean + sd * rng.normal(size=(3000, 60))

    def compute_rank_error(graded):
        estimate = np.where(np.isin(np.arange(60), graded), truth, mean)
        return np.mean((estimate.argsort().argsort() - truth.argsort().argsort()) ** 2)

    chosen = pieces_for_staff(create_fit(Rankings([range(60)]), None, mean, sd), 8)
    alternatives = [np.argsort(-sd)[:8], *(rng.choice(60, 8, replace=False) for _ in range(10))]
    assert compute_rank_error(chosen) < min(map(compute_rank_error, alternatives))


def test_staff_selection_requires_uncertainty():
    with pytest.raises(DataError, match="no finite sds"):
        pieces_for_staff(create_fit(Rankings([range(5)]), np.random.default_rng(0), sd=None))


def test_pending_bundle_returned_as_marks_counts_once():
    marks = Scores(["a", "b", "c", "d"], [1, 2, 3, 4], ["g", "g", "h", "h"])
    pending = {"g": ["a", "b"], "i": ["c", "e"], "j": ["d", "e"]}
    for seed in range(8):
        options = {"history": marks, "pending": pending, "policy": "random", "seed": seed}
        assert set(assign(list("abcde"), ["k"], 2, authors="none", **options)[0]) == {"a", "b"}


def count_history_reviews(history, pending, size):
    return encode_history(np.arange(8), Pool.of(history), pending, size)[0].review_counts.tolist()


@pytest.mark.parametrize("pending", [{}, {"g": [3, 2, 1, 0]}])
@pytest.mark.parametrize(
    "pairs", [list(combinations(range(4), 2)), [(0, 1), (1, 2), (2, 3)], [(0, 1), (2, 3)]]
)
def test_bundle_returned_as_pairs_counts_once(pairs, pending):
    history = Comparisons(*zip(*pairs, strict=True), ["g"] * len(pairs))
    assert count_history_reviews(history, pending | {"h": [3, 4, 5, 6]}, 4) == [
        1,
        1,
        1,
        2,
        1,
        1,
        1,
        0,
    ]


@pytest.mark.parametrize("history", [Comparisons([0], [1], ["g"]), Rankings([[2, 0, 1]], ["g"])])
def test_remainder_of_partly_returned_bundle_stays_pending(history):
    assert count_history_reviews(history, {"g": [0, 1, 2, 3]}, 4) == [1, 1, 1, 1, 0, 0, 0, 0]


def test_size_two_counts_each_pair_and_keeps_new_pair_pending():
    history = Comparisons([0, 1], [1, 2], ["g", "g"])
    assert count_history_reviews(history, {"g": [[0, 1], [0, 2]]}, 2) == [2, 2, 2, 0, 0, 0, 0, 0]


def test_history_with_mostly_withdrawn_items_is_counted():
    history = [Comparisons([20], [21], ["g"]), Rankings([[0, 20]], ["g"])]
    assert count_history_reviews(history, {"g": [0, 1, 20]}, 3) == [1, 1, 0, 0, 0, 0, 0, 0]


def test_pieces_to_mark_are_evenly_spaced_in_rank():
    fit = create_fit(Rankings([range(61)]), None, np.arange(61))
    assert pieces_to_mark(fit).tolist() == [58, 44, 30, 16, 2]
    assert sorted(pieces_to_mark(fit, 61)) == list(range(61))
    with pytest.raises(DataError, match="from 2 to the 61"):
        pieces_to_mark(fit, 62)


def test_grader_may_have_several_pending_bundles():
    for bundles in ([["a", "b"], ["c", "d"]], np.array([["a", "b"], ["c", "d"]])):
        assert set(assign(list("abcdef"), ["g"], 2, authors="none", pending={"g": bundles})[0]) == {
            "e",
            "f",
        }


def test_grader_id_type_mismatch_with_history_raises():
    with pytest.raises(DataError, match="both as strings, or both as numbers"):
        assign(
            list("abcd"),
            [7],
            2,
            authors="none",
            history=Rankings([["a", "b"]], ["7"]),
            policy="random",
        )


def test_first_grader_may_be_an_author_without_a_submission():
    authors = {"a": "s1", "b": "s2", "late": "s3"}
    assert set(assign(["a", "b"], ["s3"], 2, authors=authors, pending=[])[0]) == {"a", "b"}


def test_empty_list_is_no_history():
    results = [
        assign(range(9), range(9), 3, authors="same", history=history, seed=0)
        for history in ([], None)
    ]
    np.testing.assert_array_equal(*results)


def test_judgements_passed_as_fit_raise():
    with pytest.raises(DataError, match="pass judgements as history"):
        assign(range(4), [0], 2, authors="same", fit=Rankings([[1, 2]]))


@pytest.mark.parametrize("policy", POLICIES)
def test_bundles_are_independent_of_history_row_order(policy):
    rng = np.random.default_rng(0)
    orders = np.array([rng.choice(12, 3, replace=False) for _ in range(15)])
    grader = rng.integers(12, size=15)
    fit, results = create_fit(Rankings(orders, grader), rng), []
    for rows in (np.arange(15), rng.permutation(15)):
        options = {"history": Rankings(orders[rows], grader[rows]), "fit": fit, "policy": policy}
        results.append(assign(range(12), range(12), 3, authors="same", seed=0, **options))
    np.testing.assert_array_equal(*results)


class ConstantPolicy:
    """Proposes one candidate index for every cell."""

    is_adaptive = False

    def __init__(self, index):
        self.index = index

    def propose_bundles(self, key, estimate, review_counts, bundle_count, bundle_size):
        return np.full((bundle_count, bundle_size), self.index)


def test_constraints_are_enforced_on_a_custom_policy():
    bundles = assign(range(12), range(12), 3, authors="same", policy=ConstantPolicy(0), seed=0)
    assert_no_self_review(bundles, range(12), {item: [item] for item in range(12)})
    assert compute_count_range(bundles, range(12)) == 0
    assert is_connected(bundles, range(12))


@pytest.mark.parametrize("index", [-1, 1000, 0.5])
def test_invalid_proposal_raises(index):
    with pytest.raises(DataError, match="propose_bundles must return"):
        assign(range(12), range(12), 3, authors="same", policy=ConstantPolicy(index))
