"""`fit_arrays` inside a caller's `shard_map`. A result is (sharded, unsharded), by case."""

from functools import partial

import jax
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from jaxrank import BTL, BayesRank
from jaxrank.arrays import ROW_AXIS, fit_arrays
from tests.core.datasets import simulate_orders, simulate_pairs, stack_trees

MODELS = {"btl": (BTL(1.0), simulate_pairs), "bayesrank": (BayesRank(), simulate_orders)}
CASES = [(name, item_count) for name in MODELS for item_count in (24, 160)]


def create_case(name, item_count):
    """Return a function that fits a block, and a function that simulates one from a seed."""
    model, simulate_block = MODELS[name]
    fit_block = partial(fit_arrays, model, n_items=item_count, n_graders=item_count)
    return fit_block, partial(simulate_block, item_count=item_count)


def run_sharded(function, block, devices, axis, out_specs, **options):
    mesh = Mesh(np.array(devices), axis)
    sharded = jax.shard_map(
        function, mesh=mesh, in_specs=PartitionSpec(axis), out_specs=out_specs, **options
    )
    return jax.device_get(jax.jit(sharded)(block))


def shard_trials(placement):
    results, axis = {}, "trials"
    for case in CASES:
        fit_block, simulate_block = create_case(*case)
        blocks = [simulate_block(seed) for seed in range(2 * len(placement.devices))]
        actual = run_sharded(
            jax.vmap(fit_block), stack_trees(blocks), placement.devices, axis, PartitionSpec(axis)
        )
        results[case] = actual, stack_trees(map(fit_block, blocks))
    return results


def shard_rows(placement, check_vma=False):
    results = {}
    for case in CASES:
        fit_block, simulate_block = create_case(*case)
        block = simulate_block(0)
        actual = run_sharded(
            fit_block, block, placement.devices, ROW_AXIS, PartitionSpec(), check_vma=check_vma
        )
        results[case] = actual, jax.device_get(fit_block(block))
    return results


def shard_rows_with_check_vma(placement):
    return shard_rows(placement, check_vma=True)
