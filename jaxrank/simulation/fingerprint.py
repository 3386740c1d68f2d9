"""Identify a value by what it computes: its code, and the values that the code reads."""

import dis
import hashlib
import pickle
import sys
import sysconfig
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Set
from contextlib import suppress
from dataclasses import fields, is_dataclass
from functools import cache, cached_property, partial
from numbers import Real
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import jax
import numpy as np

_LIBRARY_DIRECTORIES = [Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")]
_MUTATING_METHODS = {"add", "append", "clear", "extend", "insert", "pop", "setdefault", "update"}
_ASSIGNING_OPCODES = {"STORE_ATTR", "STORE_SUBSCR", "STORE_GLOBAL", "STORE_DEREF"}
_SPECIAL_METHODS = FunctionType, staticmethod, classmethod

_last_fingerprints: WeakKeyDictionary[object, str] = WeakKeyDictionary()


class _CodeSummary(NamedTuple):
    """A digest of the instructions, and the names that they use, assign to and call mutators on."""

    digest: str
    names: frozenset[str]
    assigned_names: frozenset[str]
    mutated_names: frozenset[str]

    def is_state(self, name: str, value: object) -> bool:
        """Return whether the code changes the variable, as it would a counter or a cache."""
        is_container = isinstance(value, list | dict | set | deque)
        return name in self.assigned_names or (is_container and name in self.mutated_names)


def compute_fingerprint(value: object) -> str:
    """Return a digest that is equal in every process for equal code and values.

    It covers the fields of objects, the methods of user-defined classes, and the closures, defaults
    and globals that their code reads. It omits names of classes and functions, comments,
    docstrings, and variables that the code itself changes.
    """
    return _hash_text(repr(_Describer().describe(value)))


def is_library_object(value: object) -> bool:
    """Return whether `value`, or its class, is jaxrank's own or Python's."""
    return str(getattr(value, "__module__", "builtins")).partition(".")[0] in (
        "jaxrank",
        "builtins",
    )


def clear_stale_programs(values: Iterable[object]) -> None:
    """Clear JAX's caches if a value has changed since it was last seen here.

    JAX identifies a function or a class by its address, so after a change to a global that it
    reads, or to a method, it would run the old program.
    """
    for part in (part for value in values for part in (value, type(value))):
        if is_library_object(part):
            continue
        fingerprint = compute_fingerprint(part)
        with suppress(TypeError):  # It is unhashable or has no weak references.
            if _last_fingerprints.setdefault(part, fingerprint) != fingerprint:
                _last_fingerprints[part] = fingerprint
                jax.clear_caches()


class _Describer:
    """Converts values to nested lists of strings. A value that recurs becomes a reference."""

    def __init__(self) -> None:
        self._ancestors: list[int] = []
        self._definitions: dict[object, str] = {}

    def describe(self, value: Any) -> object:
        if value is None or isinstance(value, bool | str | bytes):
            return value
        if isinstance(value, Real):
            return float(value) if float(value) == value else repr(value)
        if id(value) in self._ancestors:
            return ["cycle", self._ancestors[::-1].index(id(value))]
        self._ancestors.append(id(value))
        try:
            if not isinstance(value, type | FunctionType):
                return self._describe_object(value)
            if value not in self._definitions:
                describe: Any = (
                    self._describe_class if isinstance(value, type) else self._describe_function
                )
                self._definitions[value] = _hash_text(repr(describe(value)))
            return self._definitions[value]
        finally:
            self._ancestors.pop()

    def _describe_object(self, value: Any) -> object:
        if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            value = jax.random.key_data(value)
        if isinstance(value, jax.Array | np.ndarray | np.generic):
            array = np.asarray(value)
            if array.dtype == object:
                return self.describe(array.tolist())
            return [array.dtype.str, array.shape, hashlib.sha256(array.tobytes()).hexdigest()]
        if isinstance(value, ModuleType):
            return _describe_library(value.__name__)
        if isinstance(value, MethodType):
            return self.describe([value.__self__, value.__func__])
        if isinstance(value, partial):
            return self.describe([value.func, value.args, value.keywords])
        if isinstance(value, property):
            return self.describe(value.fget)
        if isinstance(value, cached_property):
            return self.describe(value.func)
        return [self.describe(type(value)), self._describe_contents(value)]

    def _describe_contents(self, value: Any) -> object:
        if isinstance(value, Mapping):
            return [[self.describe(key), self.describe(x)] for key, x in value.items()]
        if isinstance(value, Set):
            return sorted(repr(self.describe(element)) for element in value)
        if isinstance(value, list | tuple | deque):
            return [self.describe(element) for element in value]
        if callable(value) and hasattr(value, "__wrapped__"):  # jax.jit, functools.cache
            return self.describe(value.__wrapped__)
        if isinstance(value, jax.custom_jvp | jax.custom_vjp):
            return self.describe(vars(value))
        if is_dataclass(value):
            attributes = {field.name: getattr(value, field.name, None) for field in fields(value)}
        elif _is_library_module(type(value).__module__) or not hasattr(value, "__dict__"):
            with suppress(Exception):  # A file or a lock, whose type must do.
                return hashlib.sha256(pickle.dumps(value)).hexdigest()
            return None
        else:
            attributes = vars(value)
        return self._describe_attributes(type(value), attributes)

    def _describe_attributes(self, owner: type, attributes: Mapping[str, object]) -> object:
        methods = list(_summarize_methods(owner))
        return [
            [name, self.describe(value)]
            for name, value in sorted(attributes.items())
            if not any(method.is_state(name, value) for method in methods)
            and (isinstance(value, cached_property) or not _is_cached_property(owner, name))
        ]

    def _describe_class(self, owner: type) -> object:
        if _is_library_module(owner.__module__):
            return [_describe_library(owner.__module__), owner.__qualname__]
        members = {
            name: getattr(member, "__func__", member)
            for name, member in vars(owner).items()
            if _is_user_member(name, member)
        }
        return [self.describe(owner.__bases__), self._describe_attributes(owner, members)]

    def _describe_function(self, function: FunctionType) -> object:
        code = _summarize_code(function.__code__)
        variables = {}
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            with suppress(ValueError):  # The cell is empty.
                variables[name] = cell.cell_contents
        module_name = function.__globals__.get("__name__", "")
        if is_library := _is_library_module(module_name):
            identity = [_describe_library(module_name), function.__code__.co_qualname]
        else:
            identity = []
            variables = _select_names(function.__globals__, code.names) | variables
        for name, value in list(variables.items()):
            if code.is_state(name, value):
                del variables[name]
            elif not is_library:
                variables |= _select_module_members(name, value, code.names)
        defaults = function.__defaults__, function.__kwdefaults__
        return [identity, code.digest, self.describe([sorted(variables.items()), defaults])]


def _select_names(namespace: Mapping[str, object], names: Set[str]) -> dict[str, object]:
    return {name: namespace[name] for name in names if name in namespace}


def _select_module_members(path: str, value: object, names: Set[str]) -> dict[str, object]:
    """Return the members of a user's module that code may read, such as `helpers.transform`."""
    if not isinstance(value, ModuleType) or _is_library_module(value.__name__):
        return {}
    members = {}
    for name, member in _select_names(vars(value), names).items():
        members[f"{path}.{name}"] = member
        members |= _select_module_members(f"{path}.{name}", member, names - {name})
    return members


def _is_user_member(name: str, member: object) -> bool:
    """Exclude what Python, `abc` and `dataclasses` add to a class."""
    if name.startswith(("__annotate", "_abc_")):
        return False
    if not name.startswith("__"):
        return True
    code = getattr(getattr(member, "__func__", member), "__code__", None)
    return isinstance(member, _SPECIAL_METHODS) and name != "__repr__" and code is not None


def _is_cached_property(owner: type, name: str) -> bool:
    return isinstance(getattr(owner, name, None), cached_property)


def _summarize_methods(owner: type) -> Iterator[_CodeSummary]:
    """Yield the user-defined methods that can run after an instance is constructed."""
    for base in owner.__mro__:
        if not _is_library_module(base.__module__):
            for name, member in vars(base).items():
                if isinstance(member, FunctionType) and name not in ("__init__", "__post_init__"):
                    yield _summarize_code(member.__code__)


@cache
def _summarize_code(code: CodeType) -> _CodeSummary:
    instructions = list(dis.get_instructions(code))
    operations, names, assigned, mutated = [], set(code.co_names), set[str](), set[str]()
    # In `a.b[c] = d` and `a.b.append(d)`, the instructions for `a` and `b` start where it does.
    names_by_start: dict[object, set[str]] = {}
    for instruction in instructions:
        argument, position = instruction.argval, instruction.positions
        start = position and (position.lineno, position.col_offset)
        target = names_by_start.setdefault(start, set())
        if isinstance(argument, CodeType):
            nested = _summarize_code(argument)
            argument, names = nested.digest, names | nested.names
            assigned, mutated = assigned | nested.assigned_names, mutated | nested.mutated_names
        elif isinstance(argument, frozenset):
            argument = sorted(map(repr, argument))
        elif isinstance(argument, str) and instruction.opcode not in dis.hasconst:
            target.add(argument)
        if instruction.opname in _ASSIGNING_OPCODES and argument not in code.co_cellvars:
            assigned |= target
        elif instruction.opname == "LOAD_ATTR" and argument in _MUTATING_METHODS:
            mutated |= target
        operations.append((instruction.opname, argument))
    digest = _hash_text(repr([code.co_varnames[: code.co_argcount], operations]))
    return _CodeSummary(digest, frozenset(names), frozenset(assigned), frozenset(mutated))


@cache
def _is_library_module(name: str) -> bool:
    """Return whether a module is jaxrank's, Python's or an installed package's."""
    package = str(name).partition(".")[0]
    path = getattr(sys.modules.get(name), "__file__", None)
    if package == "jaxrank" or path is None:
        return package == "jaxrank" or package in sys.stdlib_module_names
    return name != "__main__" and any(map(Path(path).is_relative_to, _LIBRARY_DIRECTORIES))


def _describe_library(module_name: str) -> str:
    package = sys.modules.get(module_name.partition(".")[0])
    return f"{module_name} {vars(package).get('__version__') if package else None}"


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:20]
