"""Update a large EP fit near a few new judgements. Their effect decays within two steps."""

from functools import partial
from typing import Any, NamedTuple, cast

import jax
import numpy as np

from jaxrank.data import Judgements
from jaxrank.data.packing import bucket, pad_rows
from jaxrank.fitting.appending import Appended, append_rows, get_item_matrix
from jaxrank.fitting.execution import CoreResult, create_result
from jaxrank.fitting.job import FitJob
from jaxrank.inference.ep.local import absorb_rows
from jaxrank.inference.ep.method import EPState
from jaxrank.inference.ep.state import Point, Posterior, Prior, State
from jaxrank.models import BayesRank
from jaxrank.types import Block

# Beyond these limits, the new rows would move the parameters that all rows share.
_MIN_ITEM_COUNT, _MAX_ADDED_SHARE = 10_000, 0.002
_MAX_SCALE_DRIFT = 1e-3  # in the second moment of the scores, over the prior variance
_MIN_ALPHA_GRADER_COUNT = 1000  # graders with several rows, for one new row
_MAX_LOCAL_ROW_COUNT, _MIN_PADDED_ROW_COUNT = 4096, 1024


class _Region(NamedTuple):
    """The indices of the local rows of each block, and of their items and graders."""

    rows: list[np.ndarray]
    items: np.ndarray
    graders: np.ndarray


def update_locally(
    job: FitJob, result: CoreResult, new: Judgements
) -> tuple[FitJob, CoreResult] | None:
    """Return the job and the result with `new` added, or None if that needs a full fit."""
    added_count = len(new) + int((result.summary.diagnostics or {}).get("updated_rows", 0))
    if not _allows_local_update(job, result, added_count) or result.dataset is None:
        return None
    if (appended := append_rows(job, result.dataset, new)) is None:
        return None
    fitted = cast(EPState, jax.device_get(result.state))
    if (region := _find_region(appended, job, added_count)) is None:
        return None
    old = cast(Posterior, fitted.posterior)
    state = _reorder_graders(old.state, appended.grader_source)
    local, has_converged = jax.device_get(
        absorb_rows(*_select_region(appended, region, state, fitted))
    )
    if not has_converged:
        return None

    summary, sd = result.summary, old.params["prior_sd"]
    before, state = state, _replace_region(state, region, local)
    moments = [np.square(x.point.mean) + 1 / x.precision for x in (before, state)]
    drift = (summary.diagnostics or {}).get("scale_drift", 0) + np.sum(
        moments[1] - moments[0]
    ) / job.data.n_items
    if abs(drift) > _MAX_SCALE_DRIFT:
        return None
    item_count, reliability = len(old.mean), summary.reliability
    if reliability is not None:
        change = state.point.log_relative_precision - before.point.log_relative_precision
        reliability = np.asarray(reliability)[appended.grader_source] * np.exp(change)
    mean, variance = sd * state.point.mean[:item_count], sd**2 / state.precision[:item_count]
    posterior = old._replace(mean=mean, variance=variance, state=state)
    diagnostics = {**(summary.diagnostics or {}), "updated_rows": added_count, "scale_drift": drift}
    summary = summary._replace(score=mean, reliability=reliability, diagnostics=diagnostics)
    fitted = fitted._replace(posterior=posterior)
    return appended.job, create_result(appended.job, appended.dataset, summary, fitted)


def _allows_local_update(job: FitJob, result: CoreResult, added_count: int) -> bool:
    row_count, summary = sum(map(len, job.data.parts)), result.summary
    if not isinstance(state := result.state, EPState) or not summary.converged:
        return False
    has_sections = summary.section is not None and np.max(summary.section) >= 0
    has_cells = state.cells is not None
    has_shared_terms = has_sections or has_cells or state.design is not None or job.data.scores
    is_large = (
        job.data.n_items >= _MIN_ITEM_COUNT and 0 < added_count <= _MAX_ADDED_SHARE * row_count
    )
    is_weighted = any(part.weight is not None for part in job.data.parts)
    return is_large and not (has_shared_terms or is_weighted or job.is_staff.any())


def _find_region(appended: Appended, old_job: FitJob, added_count: int) -> _Region | None:
    """Return the rows within two steps of the new ones, or within one if those are too many."""
    dataset, masks = appended.dataset, appended.is_new
    matrices = list(map(get_item_matrix, dataset.blocks))

    def list_graders(masks: list[np.ndarray]) -> np.ndarray:
        pairs = zip(dataset.blocks, masks, strict=True)
        columns = [x.grader[mask] for x, mask in pairs if x.grader is not None]
        return np.unique(np.concatenate([np.arange(0), *columns]))

    row_counts, new_graders = appended.job.data.grader_counts, list_graders(masks)
    informs_alpha = (
        cast(BayesRank, old_job.model).learns_alpha and (row_counts[new_graders] > 1).any()
    )
    if (
        informs_alpha
        and np.count_nonzero(row_counts > 1) < _MIN_ALPHA_GRADER_COUNT * added_count**0.5
    ):
        return None
    is_used = [x.weight > 0 for x in dataset.blocks]  # type: ignore[operator]
    for distance in range(2):
        is_near, is_near_grader = np.zeros(dataset.n_items, bool), np.zeros(dataset.n_graders, bool)
        is_near_grader[new_graders] = True
        for matrix, mask in zip(matrices, masks, strict=True):
            is_near[matrix[:, mask]] = True
        wider = [
            own & (is_near[matrix].any(0) | (x.grader is not None and is_near_grader[x.grader]))
            for x, matrix, own in zip(dataset.blocks, matrices, is_used, strict=True)
        ]
        if sum(map(np.count_nonzero, wider)) <= _MAX_LOCAL_ROW_COUNT:
            masks = wider
        elif distance == 0:
            return None
    items = [matrix[:, mask].ravel() for matrix, mask in zip(matrices, masks, strict=True)]
    rows = list(map(np.flatnonzero, masks))
    return _Region(rows, np.unique(np.concatenate(items)), list_graders(masks))


def _reorder_graders(state: State, source: np.ndarray) -> State:
    point = state.point._replace(log_relative_precision=state.point.log_relative_precision[source])
    return state._replace(point=point, log_precision_variance=state.log_precision_variance[source])


def _select_region(
    appended: Appended, region: _Region, state: State, fitted: EPState
) -> tuple[list[Block], list[np.ndarray], State, Prior]:
    """Return the arguments of `absorb_rows`, in a few padded sizes. Padding repeats index 0."""
    size = max(bucket(max(map(len, region.rows))), _MIN_PADDED_ROW_COUNT)
    blocks, is_new, sites, entry_count = [], [], [], 0
    for block, rows, mask, own in zip(
        appended.dataset.blocks, region.rows, appended.is_new, state.sites, strict=True
    ):
        index, is_used = pad_rows(rows, size), np.arange(size) < len(rows)
        block = jax.tree.map(lambda column, index=index: column[index], block)
        tables = dict.fromkeys(("winner", "loser", "item"), region.items) | {
            "grader": region.graders
        }
        renumbered = {
            name: np.searchsorted(table, column).clip(max=max(len(table) - 1, 0)).astype(np.int32)
            for name, table in tables.items()
            if (column := getattr(block, name, None)) is not None
        }
        blocks.append(block._replace(weight=is_used.astype(np.float32), **renumbered))
        is_new.append(mask[index] & is_used)
        sites.append(jax.tree.map(lambda x, index=index: x[..., index], own))
        entry_count += own.precision.shape[0] * size
    items = pad_rows(region.items, entry_count)
    graders = pad_rows(region.graders, size * len(blocks) * bool(appended.dataset.n_graders))
    point = state.point
    local_point = Point(point.mean[items], point.log_relative_precision[graders], point.shared)
    by_node = state.precision[items], state.mean_shift[items]
    local = State(local_point, *by_node, state.log_precision_variance[graders], tuple(sites))
    model, params = cast(BayesRank, appended.job.model), cast(Posterior, fitted.posterior).params
    alpha, noise = (
        float(params.get("alpha", model.noise_prior[0])),
        1 / model.anonymous_reliability,
    )
    return blocks, is_new, local, Prior(alpha=alpha, beta=alpha * noise, anonymous_noise=noise)


def _replace_region(state: State, region: _Region, local: State) -> State:
    def write(table: Any, values: Any, index: np.ndarray) -> Any:
        table = np.array(table)
        table[..., index] = values[..., : len(index)]
        return table

    mean, log_precision = state.point[:2]
    point = state.point._replace(
        mean=write(mean, local.point.mean, region.items),
        log_relative_precision=write(log_precision, local.point[1], region.graders),
    )
    sites = zip(state.sites, local.sites, region.rows, strict=True)
    return State(
        point,
        write(state.precision, local.precision, region.items),
        write(state.mean_shift, local.mean_shift, region.items),
        write(state.log_precision_variance, local.log_precision_variance, region.graders),
        tuple(jax.tree.map(partial(write, index=rows), old, new) for old, new, rows in sites),
    )
