"""The combinations of a sweep's arguments."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import product
from typing import Any

from jaxrank.core.generators import Generator
from jaxrank.core.policies import BundlePolicy
from jaxrank.errors import DataError
from jaxrank.models import Model
from jaxrank.simulation.config import DEFAULT_TRUTH, SweepConfig, create_config
from jaxrank.simulation.estimators import Estimator, EstimatorFunction
from jaxrank.simulation.fingerprint import compute_fingerprint
from jaxrank.simulation.labels import format_value

type Estimators = Mapping[str, Estimator | Model | EstimatorFunction]
type Settings = Iterable[Mapping[str, Any]] | Mapping[str, Mapping[str, Any]]

AXES = ("students", "size", "reviews", "graders", "truth", "misfits", "policy", "refit_every")
AXES += ("model", "method")  # type: ignore[assignment]


def create_grid(
    settings: Settings | None = None, estimators: Estimators | None = None, **axes: Any
) -> list[SweepConfig]:
    """Return the distinct combinations of `axes`, for each of `settings` and of `estimators`."""
    axes = {name: _list_values(name, values) for name, values in axes.items()}
    cells = [
        (labels, dict(zip(listed, cell, strict=True)))
        for labels, listed in _list_settings(settings, axes)
        for cell in product(*listed.values())
    ]
    model_kinds = {type(cell["model"]) for _, cell in cells if cell.get("model") is not None}
    named_estimators = _list_estimators(estimators)
    configs: dict[object, SweepConfig] = {}
    for (labels, cell), (name, estimator) in product(cells, named_estimators):
        if cell.get("students") is None:
            raise DataError("give students, as an argument or in each of the settings")
        if estimator and (cell.get("model") is not None or cell.get("method", "auto") != "auto"):
            raise DataError("estimators replaces model and method: give one or the other")
        # A model that is scored on its own generator has an advantage over the others.
        is_shared = len(model_kinds) > 1 and cell.get("truth") is None
        config = create_config(
            **cell | {"truth": DEFAULT_TRUTH} if is_shared else cell, estimator=estimator
        )
        config = replace(config, labels=labels | name, arguments=cell)
        configs.setdefault(_identify_config(config), config)
    return list(configs.values())


def _identify_config(config: SweepConfig) -> object:
    """Return a key that is equal only for a setting that the call gave twice."""
    parts = config.truth, config.policy, config.estimator.model
    definitions = tuple(id(part) if callable(part) else type(part) for part in parts)
    fingerprint = compute_fingerprint((config.simulation_parts, config.estimator))
    return fingerprint, definitions, tuple(config.labels.items())


def _list_values(name: str, values: Any) -> list[Any]:
    is_single = isinstance(values, str | Generator | BundlePolicy)
    listed = list(values) if isinstance(values, Iterable) and not is_single else [values]
    if not listed:
        raise DataError(f"give at least one value for {name}")
    return listed


def _list_settings(
    settings: Settings | None, axes: dict[str, list[Any]]
) -> Iterator[tuple[dict[str, str], dict[str, list[Any]]]]:
    """Yield the label and the axes of each listed setting."""
    entries: list[tuple[dict[str, str], Any]] = [({}, {})]
    if isinstance(settings, Mapping):
        entries = [({"setting": str(name)}, values) for name, values in settings.items()]
    elif settings is not None:
        entries = [({}, values) for values in _list_values("settings", settings)]
    if not entries:
        raise DataError("give at least one value for settings")
    for label, values in entries:
        if not isinstance(values, Mapping) or not values.keys() <= set(AXES):
            raise DataError(
                f"each of settings must be a mapping with keys from {', '.join(AXES)}, "
                f"not {values!r}"
            )
        yield label, axes | {name: _list_values(name, x) for name, x in values.items()}


def _list_estimators(estimators: Any) -> list[tuple[dict[str, str], Estimator | None]]:
    if estimators is None:
        return [({}, None)]
    if isinstance(estimators, Mapping):
        named = list(estimators.items())
    else:
        values = _list_values("estimators", estimators)
        named = [(format_value(x.model if isinstance(x, Estimator) else x), x) for x in values]
    if not named or len({str(name) for name, _ in named}) < len(named):
        raise DataError("estimators must map one or more distinct names to estimators")
    return [
        ({"estimator": str(name)}, value if isinstance(value, Estimator) else Estimator(value))
        for name, value in named
    ]
