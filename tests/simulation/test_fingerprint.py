import sys
from types import ModuleType

import pytest

from jaxrank.simulation.fingerprint import compute_fingerprint

SOURCE = """
import functools, jax, numpy as np, optax
from dataclasses import dataclass

SCALE, TABLE, OPTIONS, calls, call_count = 2.0, np.zeros(5000), {"power": 3}, [], 0
OPTIMIZER = optax.sgd(0.25)

@jax.jit
def transform(x, offset=7):
    return np.sin(x) + offset + helpers.shift(x)

@jax.custom_jvp
def activate(x):
    return x * 17

def create_link(slope):
    return lambda x: slope * x

class Base:
    threshold = 11

    @functools.cached_property
    def weight(self):
        return 13

@dataclass(frozen=True)
class Part(Base):
    link: object = create_link(5)

    def __call__(self, x):
        "Docstring."
        global call_count
        call_count += 1  # comment
        calls.append(OPTIMIZER.update)
        return SCALE * transform(x) ** OPTIONS["power"] + TABLE[2500] + activate(x)

part = Part()
"""


def load_part(source, helper_source="def shift(x): return x + 1"):
    helpers = ModuleType("helpers")
    exec(helper_source, vars(helpers))
    exec(source, namespace := {"__name__": "__main__", "helpers": helpers})
    return namespace["part"]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("2.0, np", "2.5, np"),
        ("np.zeros(5000)", "1.0 * (np.arange(5000) == 2500)"),
        ('"power": 3', '"power": 4'),
        ("sgd(0.25)", "sgd(0.5)"),
        ("np.sin", "np.cos"),
        ("offset=7", "offset=8"),
        ("x * 17", "x * 18"),
        ("slope * x", "slope / x"),
        ("create_link(5)", "create_link(6)"),
        ("threshold = 11", "threshold = 12"),
        ("return 13", "return 14"),
    ],
)
def test_edit_to_code_or_to_a_value_that_it_reads_changes_the_fingerprint(old, new):
    edited = load_part(SOURCE.replace(old, new))
    assert compute_fingerprint(edited) != compute_fingerprint(load_part(SOURCE))


def test_edit_to_an_imported_module_changes_the_fingerprint():
    assert "helpers" not in sys.modules
    edited = load_part(SOURCE, "def shift(x): return x + 2")
    assert compute_fingerprint(edited) != compute_fingerprint(load_part(SOURCE))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("# comment", ""),
        ("Docstring.", "Other."),
        ("@jax.jit", "\n\n@jax.jit"),
        ("[], 0", "[1], 1"),
    ],
)
def test_layout_and_counters_do_not_change_the_fingerprint(old, new):
    edited = load_part(SOURCE.replace(old, new))
    assert edited.weight == 13
    assert compute_fingerprint(edited) == compute_fingerprint(load_part(SOURCE))
