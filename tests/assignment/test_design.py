"""Constraints on a design without history, checked against exhaustive search."""

import pickle
from collections import Counter
from itertools import combinations, product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import chisquare

from jaxrank import DataError, assign
from tests.assignment.constraints import (
    assert_no_self_review,
    compute_count_range,
    create_teams,
    is_connected,
)

seeds = st.integers(0, 2**32)


def assert_valid_design(bundles, items, graders, authors):
    assert_no_self_review(bundles, graders, authors)
    assert compute_count_range(bundles, items) <= 1
    assert is_connected(bundles, items)


@settings(max_examples=150)
@given(st.integers(3, 70), st.data(), seeds)
def test_design_is_valid_for_any_class_size_and_bundle_size(n, data, seed):
    size = data.draw(st.integers(2, n - 1))
    bundles = assign(range(n), range(n), size, authors="same", seed=seed)
    assert bundles.shape == (n, size)
    assert_valid_design(bundles, range(n), range(n), {item: [item] for item in range(n)})


@settings(max_examples=100)
@given(st.integers(2, 60), st.integers(2, 9), st.integers(0, 3), seeds)
def test_minimum_number_of_external_graders_connects_all_items(n, size, extra, seed):
    size = min(size, n)
    graders = [f"t{number}" for number in range(-(-(n - 1) // (size - 1)) + extra)]
    assert_valid_design(
        assign(range(n), graders, size, authors="none", seed=seed), range(n), graders, {}
    )


@settings(max_examples=100)
@given(st.integers(3, 14), st.integers(1, 5), st.booleans(), st.data(), seeds)
def test_teams_never_get_their_own_items(n_teams, team_size, item_per_student, data, seed):
    graders, authors = create_teams([team_size] * n_teams, item_per_student)
    size = data.draw(st.integers(2, len(authors) - (team_size if item_per_student else 1)))
    assert_valid_design(
        assign(list(authors), graders, size, authors=authors, seed=seed), authors, graders, authors
    )


@settings(max_examples=150)
@given(st.integers(3, 5), st.integers(2, 5), st.integers(2, 3), st.data(), seeds)
def test_assign_raises_exactly_when_no_design_exists(n, n_graders, size, data, seed):
    graders = range(n_graders)
    authors = {
        item: data.draw(st.sets(st.sampled_from(graders), min_size=item == 0, max_size=2))
        for item in range(n)
    }
    choices = [
        combinations([item for item in authors if grader not in authors[item]], size)
        for grader in graders
    ]
    if any(
        compute_count_range(design, authors) <= 1 and is_connected(design, authors)
        for design in product(*choices)
    ):
        assert_valid_design(
            assign(range(n), graders, size, authors=authors, seed=seed), authors, graders, authors
        )
    else:
        with pytest.raises(DataError, match=r"too large|cannot connect|without self-review"):
            assign(range(n), graders, size, authors=authors, seed=seed)


@given(st.integers(6, 20), st.integers(2, 5), st.integers(2, 12), seeds)
def test_repeated_grader_gets_unseen_items_first_and_no_duplicate_bundle(
    n, n_judges, bundle_count, seed
):
    bundle_count = min(max(bundle_count, n), n * (n - 1) // 2)
    graders = np.tile(np.arange(n_judges), bundle_count)
    bundles = assign(range(n), graders, 2, authors="none", seed=seed)
    assert_valid_design(bundles, range(n), graders, {})
    for judge in range(n_judges):
        judge_bundles = bundles[graders == judge]
        assert len(set(map(frozenset, judge_bundles.tolist()))) == bundle_count
        assert len(set(judge_bundles[: n // 2].ravel())) == n // 2 * 2


@given(st.integers(10, 40), st.integers(1, 3), st.integers(2, 5), st.booleans(), seeds)
def test_each_bundle_has_one_anchor_that_its_grader_did_not_write(
    n, n_anchors, size, from_class, seed
):
    anchors = (
        list(range(n_anchors)) if from_class else [f"old{number}" for number in range(n_anchors)]
    )
    size = max(size, 3)
    bundles = assign(range(n), range(n), size, authors="same", anchors=anchors, seed=seed)
    assert_no_self_review(bundles, range(n), {item: [item] for item in range(n)})
    for grader, bundle in enumerate(bundles.tolist()):
        assert len(set(bundle) & set(anchors)) == (anchors != [grader])
    assert compute_count_range(bundles, anchors) <= 1
    assert compute_count_range(bundles, set(range(n)) - set(anchors)) <= 1
    assert is_connected(bundles, {*range(n), *anchors})


def test_bundles_and_their_order_are_independent_of_roster_order():
    designs = np.array(
        [assign(range(7), range(7), 3, authors="same", seed=seed) for seed in range(700)]
    )
    for grader, column in product((0, 3, 6), range(3)):
        assert (
            chisquare(
                np.delete(np.bincount(designs[:, grader, column], minlength=7), grader)
            ).pvalue
            > 1e-4
        )
    assert chisquare(list(Counter(map(frozenset, designs[:, 0].tolist())).values())).pvalue > 1e-4
    # A bundle must not determine the next grader's, as it does if a list is rotated.
    assert np.mean([set((design[0] + 1) % 7) == set(design[1]) for design in designs]) < 0.1


def test_default_seed_is_random_and_reproduces_the_design(capsys):
    first, second = (assign(range(30), range(30), authors="same") for _ in range(2))
    assert first.seed != second.seed
    assert max(first.seed, second.seed) > 2**64
    assert (first != second).any()
    assert np.array_equal(first, assign(range(30), range(30), authors="same", seed=first.seed))
    assert pickle.loads(pickle.dumps(first)).seed == first.seed
    assert capsys.readouterr() == ("", "")


def test_labels_of_any_type_round_trip():
    items = ["007", 7, ("a", 1), "=1+1", "NA"]
    assert set(assign(items, items, 4, authors="same", seed=0)[0]) == set(items[1:])


@pytest.mark.parametrize(
    ("items", "graders", "options", "message"),
    [
        (range(5), range(5), {"size": 5}, "eligible for only 4"),
        (range(100), range(3), {}, "25 bundles, or size=34"),
        (range(9), range(9), {"size": 1}, "size must be"),
        (range(9), range(9), {"size": 2.5}, "size must be"),
        (range(9), range(9), {"seed": -1}, "seed must be"),
        (range(9), [], {}, "must be from 1 to"),
        ([], range(9), {}, "no grader is the author|items"),
        ([1, 2, 2, 3], range(9), {}, "2 more than once"),
        (range(9), list("012345678"), {}, "no grader is the author"),
        (range(9), ["3"], {"pending": {1: [2, 3]}}, "no grader is the author"),
        (range(9), range(9), {"policy": "best"}, "adaptive, nearest, random"),
        (range(9), [0], {"pending": {1: ["x", "y"]}}, "no item is labelled"),
        (range(9), [0], {"pending": "s01"}, "pending must be"),
        (
            range(4),
            range(4),
            {"size": 2, "authors": {0: [0, 1], 1: [0, 1], 2: [2, 3], 3: [2, 3]}},
            "no bundle connects",
        ),
        (range(4), range(4), {"size": 2, "authors": {0: [0, 1, 2, 3]}}, "0 can get only 0 reviews"),
    ],
)
def test_invalid_request_raises_with_explanation(items, graders, options, message):
    with pytest.raises(DataError, match=message):
        assign(items, graders, **{"authors": "same", **options})


def test_notes_list_unmatched_ids():
    students = list("abcdef")
    assert assign(students, students, 2, authors="same", anchors=["model answer"]).notes == ()
    (note,) = assign(students, [*students, "ta"], 2, authors="same").notes
    assert "none of the work: 'ta'" in note
    authors = {f"by {name}": name for name in "abcd"} | {"by e": "typo"}
    bundles = assign(
        [f"by {name}" for name in students], students, 2, authors=authors, anchors=["model answer"]
    )
    no_author, no_item = pickle.loads(pickle.dumps(bundles)).notes
    assert "listed for 'by f'," in no_author
    assert "none of the work: 'e', 'f'" in no_item


@pytest.mark.parametrize(("item", "grader"), [("e", "E"), ("e", "e "), ("7", 7)])
def test_id_with_two_spellings_raises(item, grader):
    with pytest.raises(DataError, match="spell each id one way"):
        assign([*"abcd", item], [*"abcd", grader], 2, authors="same")


def test_authors_argument_is_required():
    with pytest.raises(TypeError, match="authors"):
        assign(range(9), range(9))


@pytest.mark.parametrize(("n", "size"), [(30_000, 2), (30_001, 5)])
def test_large_class_satisfies_constraints(n, size):
    bundles = assign(np.arange(n), np.arange(n), size, authors="same", seed=0)
    assert_valid_design(bundles, range(n), range(n), {item: [item] for item in range(n)})
