"""Fits of classes whose sections differ in strength."""

from functools import partial

import numpy as np
import pytest

import jaxrank
from benchmarks.sections import KINDS, LINK_COUNTS, NOISE_SDS, measure_coverage, sample_class


def test_one_linking_bundle_leaves_the_sections_uncertain():
    sample = partial(sample_class, kind="rankings", sizes=[30, 30], link_count=1, noise_sd=0.3)
    assert measure_coverage(sample, 20) >= 0.85


def test_one_section_has_no_level():
    rankings, _ = sample_class(np.random.default_rng(0), "rankings", [60], 0)
    assert "section_sd" not in jaxrank.fit(rankings).params


@pytest.mark.slow
@pytest.mark.parametrize("link_count", LINK_COUNTS)
@pytest.mark.parametrize("noise_sd", NOISE_SDS.values())
@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        *((kind, [30, 30]) for kind in KINDS),
        ("rankings", [20, 20]),
        ("rankings", [200, 200]),
        ("rankings", [80] * 5),
    ],
)
def test_rank_intervals_cover_sections_one_sd_apart(kind, sizes, noise_sd, link_count):
    sample = partial(sample_class, kind=kind, sizes=sizes, link_count=link_count, noise_sd=noise_sd)
    assert measure_coverage(sample, 50) >= 0.85


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_rank_intervals_of_one_section_are_calibrated(kind):
    sample = partial(sample_class, kind=kind, sizes=[60], link_count=0)
    assert 0.87 <= measure_coverage(sample, 50) <= 0.94
