"""Short text for the settings of a sweep."""

from collections.abc import Mapping
from dataclasses import MISSING, fields, is_dataclass
from functools import partial

import numpy as np

_MAX_LISTED_VALUE_COUNT = 8


def format_value(value: object) -> str:
    """Return text that is the same in every process: no default fields, and no addresses."""
    if value is None or np.isscalar(value):
        return str(value)
    if isinstance(value, partial):
        return _format_call(format_value(value.func), value.keywords)
    if callable(value) and hasattr(value, "__name__"):
        return value.__name__
    if hasattr(value, "_asdict"):
        return _format_call(type(value).__name__, value._asdict())
    if isinstance(value, list | tuple) and len(value) <= _MAX_LISTED_VALUE_COUNT:
        return f"({', '.join(map(format_value, value))})"
    if hasattr(value, "shape") or isinstance(value, list | tuple | Mapping):
        shape = getattr(value, "shape", None) or (len(value),) if np.ndim(value) else ()  # type: ignore[arg-type]
        return f"<{' × '.join(map(str, shape))} values>" if shape else str(value)
    if type(value).__str__ is not object.__str__:
        return str(value)
    if not is_dataclass(value):
        return _format_call(type(value).__name__, getattr(value, "__dict__", {}))
    values = {field.name: (getattr(value, field.name), field.default) for field in fields(value)}
    changed = {name: x for name, (x, default) in values.items() if not _is_default(x, default)}
    return _format_call(type(value).__name__, changed)


def format_method(method: object, options: Mapping[str, object], level: float) -> str:
    """Return the method of an estimator with its options, such as "gibbs(draws=500)"."""
    options = {**options, **({} if level == 0.9 else {"level": level})}
    return _format_call(format_value(method), options) if options else format_value(method)


def list_numbers(value: object) -> dict[str, float | np.number]:
    """Return the fields of a dataclass that are numbers."""
    values = {x.name: getattr(value, x.name) for x in fields(value)} if is_dataclass(value) else {}
    return {
        name: x
        for name, x in values.items()
        if isinstance(x, int | float | np.number) and not isinstance(x, bool)
    }


def _is_default(value: object, default: object) -> bool:
    if default is MISSING or value is None or default is None:
        return value is default
    return format_value(value) == format_value(default) or (np.isscalar(value) and value == default)


def _format_call(name: str, arguments: Mapping[str, object]) -> str:
    return f"{name}({', '.join(f'{key}={format_value(x)}' for key, x in arguments.items())})"
