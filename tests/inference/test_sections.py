"""Finding sections from the design of a class."""

import csv
import subprocess
import sys
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrank
from benchmarks.sections import compute_recovery, sample_bundles, sample_design
from jaxrank.data.packing import pad_rows
from jaxrank.inference import sections
from jaxrank.inference.hypergraph import build_hypergraph
from jaxrank.inference.sections import MIN_SECTION_SIZE, find_sections
from jaxrank.types import Marks, Orders, Pairs

ITEM_COUNT, ROW_COUNT, WIDTH = 1024, 4096, 10
SEEDS = range(10)


def pack_bundles(bundles, weight=1.0):
    """Return bundles of any sizes in one shape, so that most tests share a compiled program."""
    item = np.zeros((ROW_COUNT, WIDTH), np.int32)
    for row, bundle in zip(item, bundles, strict=False):
        row[: len(bundle)] = bundle
    length = pad_rows(np.int32([len(bundle) for bundle in bundles]), ROW_COUNT, WIDTH)
    return Orders(item, None, pad_rows(np.full(len(bundles), weight, "f4"), ROW_COUNT), length)


def pack_graders(bundles):
    """Return marks in which each bundle has its own grader."""
    item = np.concatenate(list(bundles)).astype(np.int32)
    grader = np.arange(len(bundles), dtype=np.int32).repeat([len(x) for x in bundles])
    weight = np.ones(len(item), np.float32)
    return Marks(*(pad_rows(x, 2**15) for x in (item, weight, grader, weight)))


def find_in_blocks(*blocks):
    return np.asarray(find_sections(blocks, ITEM_COUNT, ROW_COUNT))


def find_in_bundles(bundles, weight=1.0):
    return find_in_blocks(pack_bundles(bundles, weight))


def get_expected(section):
    lowest = np.unique(section, return_index=True)[1]
    return pad_rows(lowest[section], ITEM_COUNT, -1)


def create_band(item_count, size, is_ring=True):
    return (
        np.arange(item_count - (0 if is_ring else size - 1))[:, None] + range(size)
    ) % item_count


@pytest.mark.parametrize("pack", [pack_bundles, pack_graders])
@pytest.mark.parametrize(
    ("sizes", "link_count", "bundle_size", "reviews"),
    [
        *(([size] * 2, links, 5, 5) for size in (20, 30, 500) for links in (0, 1, 10)),
        ([10, 10], 1, 5, 5),
        ([30, 30], 10, 2, 10),
        ([30, 30], 10, 10, 20),
        ([500, 500], 30, 3, 3),
        ([500, 500], 1, 2, 4),
        ([500, 500], 120, 5, 5),
        ([10, 20, 200, 700], 3, 5, 5),
        ([20] * 50, 30, 5, 5),
    ],
)
def test_finds_sections(pack, sizes, link_count, bundle_size, reviews):
    recoveries = []
    for seed in SEEDS:
        design = sample_design(np.random.default_rng(seed), sizes, link_count, bundle_size, reviews)
        found = find_in_blocks(pack(design.bundles))
        recoveries.append(compute_recovery(design, found[: sum(sizes)]))
    assert np.mean(recoveries) >= 0.95


@pytest.mark.parametrize("pack", [pack_bundles, pack_graders])
def test_one_grader_who_sees_every_section_does_not_merge_them(pack):
    bundles, section = sample_design(np.random.default_rng(0), [30] * 3)
    shared = np.concatenate([np.flatnonzero(section == index)[:3] for index in range(3)])
    np.testing.assert_array_equal(find_in_blocks(pack([*bundles, shared])), get_expected(section))


def test_unjudged_items_and_small_components_are_in_no_section():
    bundles, section = sample_design(np.random.default_rng(0), [30, 30])
    small = [[70, 71], range(80, 80 + MIN_SECTION_SIZE - 1)]
    np.testing.assert_array_equal(find_in_bundles([*bundles, *small]), get_expected(section))
    assert find_in_bundles([*bundles[:30], *small]).max() == -1


def test_components_are_sections_however_weakly_each_is_connected():
    found = find_in_bundles([*create_band(40, 3), *(40 + create_band(25, 2, is_ring=False))])
    np.testing.assert_array_equal(found, get_expected(np.repeat([0, 1], [40, 25])))


@pytest.mark.parametrize("item_count", [12, 24, 60, 500])
@pytest.mark.parametrize(("size", "reviews"), [(5, 5), (5, 2), (3, 3), (2, 6), (10, 3)])
def test_random_design_has_no_sections(item_count, size, reviews):
    for seed in SEEDS:
        bundles = sample_bundles(np.random.default_rng(seed), item_count, size, reviews)
        assert find_in_bundles(bundles).max() == -1


@pytest.mark.parametrize(("item_count", "row_count"), [(20, 4000), (60, 200), (500, 1500)])
def test_heavy_tailed_degrees_give_no_sections(item_count, row_count):
    rng, popularity = np.random.default_rng(0), 1 / np.arange(1, item_count + 1)
    sample = partial(rng.choice, item_count, 2, replace=False, p=popularity / popularity.sum())
    assert find_in_bundles([sample() for _ in range(row_count)]).max() == -1


@pytest.mark.parametrize("is_ring", [True, False])
@pytest.mark.parametrize("size", [2, 3, 5])
@pytest.mark.parametrize("item_count", [20, 60, 1000])
def test_banded_design_has_no_sections(item_count, size, is_ring):
    for seed in SEEDS:
        label = np.random.default_rng(seed).permutation(item_count)
        assert find_in_bundles(label[create_band(item_count, size, is_ring)]).max() == -1


@pytest.mark.parametrize("policy", ["random", "adaptive", "nearest"])
def test_assigned_rounds_have_no_sections(policy):
    students, rng = np.arange(60), np.random.default_rng(0)
    score, orders = rng.normal(size=60), np.zeros((0, 5), int)
    for seed in range(2):
        history = jaxrank.Rankings(orders, students) if seed else None
        options = {"authors": "same", "history": history, "policy": policy, "seed": seed}
        bundles = np.asarray(jaxrank.assign(students, students, **options))
        order = np.argsort(-score[bundles] + 0.3 * rng.normal(size=bundles.shape))
        orders = np.vstack([orders, np.take_along_axis(bundles, order, 1)])
        assert find_in_bundles(orders).max() == -1


def test_designs_with_one_bundle_or_none_have_no_sections():
    assert find_in_blocks(pack_graders([np.arange(1000)])).max() == -1
    assert find_in_bundles(create_band(60, 3), weight=0).max() == -1
    assert find_in_blocks(pack_graders(create_band(60, 3))._replace(grader=None)).max() == -1


def test_real_cohorts_have_no_sections(real_data):
    paths = sorted(real_data.glob("judgement-studies/*/comparisons.csv"))
    assert paths
    for path in paths:
        rows = csv.DictReader(path.read_text().splitlines())
        pairs = np.unique([[x["winner"], x["loser"]] for x in rows], return_inverse=True)[1]
        assert find_in_bundles(pairs).max() == -1, path


def test_result_ignores_order_padding_and_the_form_of_weights():
    rng = np.random.default_rng(0)
    bundles, section = sample_design(rng, [30, 30], 10)
    expected = get_expected(section)
    shuffled = rng.permuted(rng.permutation(bundles), axis=1)
    np.testing.assert_array_equal(find_in_bundles(shuffled), expected)
    np.testing.assert_array_equal(find_in_bundles(bundles, weight=2), expected)
    np.testing.assert_array_equal(find_in_bundles(bundles.repeat(2, 0)), expected)
    np.testing.assert_array_equal(find_in_bundles(bundles.repeat(4, 0), weight=0.25), expected)
    np.testing.assert_array_equal(find_in_bundles(bundles, weight=1e6), expected)
    np.testing.assert_array_equal(find_sections([Orders(bundles)], 60, 0), expected[:60])


def test_heavy_links_merge_sections():
    bundles = sample_design(np.random.default_rng(0), [30, 30], 30).bundles
    assert find_in_bundles(bundles, np.repeat([1, 3], [60, 30])).max() == -1
    assert len(set(find_in_bundles(bundles, np.repeat([1, 0.1], [60, 30]))[:60])) == 2


def test_vmap_gives_each_class_its_own_sections():
    rng = np.random.default_rng(0)
    designs = [sample_design(rng, [60]), sample_design(rng, [30, 30], 1)]
    blocks = jax.tree.map(lambda *x: np.stack(x), *(pack_bundles(x.bundles) for x in designs))
    found = jax.vmap(lambda block: find_sections([block], ITEM_COUNT, 0))(blocks)
    assert found[0].max() == -1
    np.testing.assert_array_equal(found[1], get_expected(designs[1].section))


def test_ordinary_class_needs_no_search():
    @jax.jit
    def is_well_mixed(block):
        graph = build_hypergraph([block], ITEM_COUNT, 0)
        return sections._is_well_mixed(graph, sections._choose_max_eigenvalue(graph))

    rng = np.random.default_rng(0)
    for item_count in (30, 60, 200, 800):
        for shape in (5, 5), (2, 10):
            assert is_well_mixed(pack_bundles(sample_bundles(rng, item_count, *shape)))


def test_laplacian_matches_the_dense_random_walk():
    blocks = [
        Orders(
            np.array([[0, 1, 2], [3, 4, 0]]), weight=np.float32([2, 1]), length=np.array([3, 2])
        ),
        Pairs(np.array([0, 5]), np.array([5, 2]), weight=np.float32([0.5, 0])),
        Marks(np.array([1, 3, 5]), np.zeros(3), np.array([0, 1, 0]), np.float32([1, 1, 3])),
        Marks(np.array([2, 4]), np.zeros(2)),
    ]
    incidence = np.array(
        [
            [2, 2, 2, 0, 0, 0],
            [0, 0, 0, 1, 1, 0],
            [0.5, 0, 0, 0, 0, 0.5],
            [0, 1, 0, 0, 0, 3],
            [0, 0, 0, 1, 0, 0],
            [0, 0, 1, 0, 1, 0],
        ]
    )
    walk = (incidence / incidence.sum(0)).T @ (incidence / incidence.sum(1, keepdims=True))
    laplacian = jax.jit(lambda x: build_hypergraph(x, 6, 2).apply_laplacian(jnp.eye(6)))(blocks)
    np.testing.assert_allclose(laplacian, np.eye(6) - walk, atol=1e-6)


SHARDED_PROGRAM = """
import jax, numpy as np
jax.config.update("jax_num_cpu_devices", 4)
from benchmarks.sections import sample_design
from jaxrank.arrays import ROW_AXIS
from jaxrank.inference.sections import find_sections
from jaxrank.types import Marks, Orders

bundles, section = sample_design(np.random.default_rng(0), [30, 30], 4)
item, grader = bundles[1::2].T.ravel(), np.tile(np.arange(32), 5)  # a grader spans the shards
blocks = Orders(bundles[::2]), Marks(item, np.zeros(len(item)), grader)
find = jax.shard_map(
    lambda blocks: find_sections(blocks, 60, 32),
    mesh=jax.sharding.Mesh(np.array(jax.devices("cpu")), ROW_AXIS),
    in_specs=jax.P(ROW_AXIS), out_specs=jax.P(), check_vma=False,
)
expected = np.unique(section, return_index=True)[1][section]
np.testing.assert_array_equal(jax.jit(find)(blocks), expected)
"""


@pytest.mark.slow
def test_rows_may_be_split_among_devices():
    subprocess.run(
        [sys.executable, "-c", SHARDED_PROGRAM], cwd=Path(__file__).parents[2], check=True
    )
