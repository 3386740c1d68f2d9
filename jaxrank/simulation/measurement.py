"""What a sweep records of each trial: its metrics, and the arrays that it keeps."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrank.core.generators import Truth
from jaxrank.core.metrics import METRICS, Metric
from jaxrank.errors import DataError
from jaxrank.simulation.config import validate_hashable
from jaxrank.simulation.grid import AXES
from jaxrank.simulation.trials import select_trials, stack_trials
from jaxrank.types import Estimate

type Columns = dict[str, np.ndarray]
"""Each metric, "converged" and each kept array, with the trials along the first axis."""
type Extractor = Callable[[Truth, Estimate], Any]
type Metrics = Mapping[str, Metric | str | None] | Iterable[str | Mapping[str, Metric | str | None]]
type Keep = str | Mapping[str, Extractor] | Iterable[str | Mapping[str, Extractor]]

_REQUIRED_METRICS = "tau", "rmse"
_RESERVED_NAMES = {*AXES, "setting", "estimator", "baseline", "trial", "trials", "converged"}


@dataclass(frozen=True)
class _Field:
    """Extracts a field of the estimate, or of the truth if its name starts with "true_"."""

    name: str

    def __call__(self, truth: Truth, estimate: Estimate) -> object:
        owner = truth if self.name.startswith("true_") else estimate
        return getattr(owner, self.name.removeprefix("true_"))


_FIELDS = {
    name: _Field(name)
    for name in (*Estimate._fields, *(f"true_{name}" for name in Truth._fields))
    if name != "converged"
}


class Measured(NamedTuple):
    """The values that could be traced, and the estimate if others must be computed on the host."""

    values: dict[str, Any]
    estimate: Estimate | None


class Measures(NamedTuple):
    """The functions of a trial by name. It is hashable, as a static argument of `jit`."""

    metrics: tuple[tuple[str, Metric], ...]
    kept: tuple[tuple[str, Extractor], ...] = ()

    @property
    def reads_only_scores(self) -> bool:
        return not self.kept and len(self.metrics) == len(_REQUIRED_METRICS)

    def measure_trial(self, truth: Truth, estimate: Estimate) -> Measured:
        """Call every function on traced arguments, and skip those that raise."""
        values, is_complete = {"converged": estimate.converged}, True
        for name, function in (*self.metrics, *self.kept):
            try:
                values[name] = jax.tree.map(jnp.asarray, function(truth, estimate))
            except Exception:  # On the host, an error that tracing did not cause is raised again.
                is_complete = False
        return Measured(values, None if is_complete else estimate)

    def collect_columns(self, truths: Truth, measured: Measured, trial_count: int) -> Columns:
        """Return the columns of the first `trial_count` trials of a batch.

        Raises:
            DataError: if a metric is not a scalar.
        """
        values, estimates = jax.tree.map(lambda x: np.asarray(x)[:trial_count], measured)
        for name, function in (*self.metrics, *self.kept):
            if name not in values:
                trials = (select_trials((truths, estimates), index) for index in range(trial_count))
                values[name] = stack_trials([function(*trial) for trial in trials])
        columns = {}
        for name, _ in self.metrics:
            if getattr(values[name], "shape", None) != (trial_count,):
                shape = jax.tree.map(lambda x: x.shape[1:], values[name])
                raise DataError(f"metric {name!r} must return a scalar, not {shape}: see keep")
            columns[name] = values[name].astype(float)
        columns["converged"] = values["converged"]
        for name, _ in self.kept:
            for path, leaf in jax.tree.leaves_with_path({name: values[name]}):
                columns[jax.tree_util.keystr(path, simple=True, separator=".")] = leaf
        return columns


def create_measures(
    metrics: Metrics | None = None, keep: Keep | None = None, defaults: Sequence[str] = ()
) -> Measures:
    """Resolve the arguments of `sweep`. A metric that maps to None is removed from `defaults`.

    Raises:
        DataError: if a name is unknown or reserved, or a value is not a function.
    """
    required = {name: METRICS[name] for name in _REQUIRED_METRICS}
    chosen = _resolve_functions("metrics", [*defaults, *_list_entries(metrics)], METRICS)
    kept = _resolve_functions("keep", _list_entries(keep), _FIELDS)
    for name, function in (*chosen.items(), *kept.items()):
        is_taken = function is not required.get(name, function) or name in _RESERVED_NAMES
        if not isinstance(name, str) or is_taken or name.endswith("_se"):
            raise DataError(f"the name {name!r} is reserved or not a string: rename it")
    chosen, kept = ({name: x for name, x in table.items() if x} for table in (chosen, kept))
    if shared_names := sorted(chosen.keys() & kept.keys()):
        raise DataError(f"{shared_names[0]!r} is in both metrics and keep: rename one")
    validate_hashable(**chosen, **kept)
    return Measures(tuple((required | chosen).items()), tuple(kept.items()))


def _list_entries(entries: Any) -> list[Any]:
    if entries is None:
        return []
    is_single = isinstance(entries, str | Mapping) or not isinstance(entries, Iterable)
    return [entries] if is_single else list(entries)


def _resolve_functions(
    argument: str, entries: Sequence[Any], built_in: Mapping[str, Any]
) -> dict[str, Any]:
    functions: dict[str, Any] = {}
    for entry in entries:
        named = {entry: entry} if isinstance(entry, str) else entry
        if isinstance(named, Mapping):
            named = {
                name: built_in.get(x, x) if isinstance(x, str) else x for name, x in named.items()
            }
        if not isinstance(named, Mapping) or not all(
            x is None or callable(x) for x in named.values()
        ):
            raise DataError(
                f"{argument} must map names to functions, or list any of {', '.join(built_in)}, "
                f"not {entry!r}"
            )
        functions |= named
    return functions
