"""Reference implementations of the assignment constraints."""

from collections import Counter, defaultdict


def create_teams(sizes, item_per_student):
    """Return the students and each item's authors, with one item per student or per team."""
    teams = [[f"s{team}.{member}" for member in range(size)] for team, size in enumerate(sizes)]
    students = [student for team in teams for student in team]
    if item_per_student:
        return students, {f"by {student}": team for team in teams for student in team}
    return students, {f"team {number}": team for number, team in enumerate(teams)}


def assert_no_self_review(bundles, graders, authors):
    for grader, bundle in zip(graders, bundles, strict=True):
        assert len(set(bundle)) == len(bundle)
        assert not any(grader in authors.get(item, ()) for item in bundle)


def count_reviews(bundles, items):
    counts = Counter(item for bundle in bundles for item in bundle)
    return [counts[item] for item in items]


def compute_count_range(bundles, items):
    counts = count_reviews(bundles, items)
    return max(counts) - min(counts)


def is_connected(bundles, items):
    neighbours = defaultdict(set)
    for bundle in bundles:
        for item in bundle:
            neighbours[item].update(bundle)
    visited, frontier = set(), {next(iter(items))}
    while frontier:
        visited |= frontier
        frontier = set().union(*(neighbours[item] for item in frontier)) - visited
    return visited == set(items)
