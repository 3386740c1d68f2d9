import numpy as np
import pytest

import jaxrank

UNUSUAL_LABELS = ["=1+1", "<b>x</b>", "</script>", r"$\frac$", "名前", "\x1b[2J", "../up", "con"]


@pytest.fixture(scope="session")
def rankings_factory():
    """Return a factory of rankings of five: item 0 is best, and grader 0 reverses every order."""

    def create_rankings(size, rounds=4):
        rng = np.random.default_rng(0)
        grader = np.arange(size * rounds) % size
        bundles = (
            grader[:, None] + rng.integers(1, (size - 1) // 5 + 1, (len(grader), 5)).cumsum(1)
        ) % size
        bundles = rng.permutation(size)[bundles]
        utility = np.linspace(3, -3, size)[bundles] + rng.normal(0, 0.7, bundles.shape)
        order = np.argsort(np.where(grader[:, None] == 0, utility, -utility), axis=1)
        items = np.array(
            [
                *UNUSUAL_LABELS,
                *(f"piece-{number:06}" for number in range(len(UNUSUAL_LABELS), size)),
            ],
            dtype=object,
        )
        return jaxrank.Rankings(
            items[np.take_along_axis(bundles, order, 1)], [f"grader-{g:06}" for g in grader]
        )

    return create_rankings


@pytest.fixture(scope="session")
def data(rankings_factory):
    return rankings_factory(30)


@pytest.fixture(scope="session")
def fit(data):
    return jaxrank.fit(data, items=["late"])
