from pathlib import Path

import numpy as np
import pytest

import jaxrank

COLUMNS = (
    "items",
    "graders",
    "grader",
    "weight",
    "winner",
    "loser",
    "tie",
    "item",
    "length",
    "level",
    "score",
)


@pytest.fixture
def save_file(tmp_path):
    """Save text or bytes, and return the path."""

    def save(content, name="export.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return save


@pytest.fixture
def read(save_file):
    return lambda content, **options: jaxrank.read(save_file(content), **options)


@pytest.fixture(scope="session")
def assert_data_equal():
    """Assert that two sets of judgements are equal, array for array."""

    def check(actual, expected):
        assert type(actual) is type(expected)
        for name in COLUMNS:
            np.testing.assert_array_equal(
                getattr(actual, name, None), getattr(expected, name, None), name
            )

    return check


@pytest.fixture(scope="session")
def cases():
    """Return the directory of invented exports."""
    return Path(__file__).parent / "cases"
