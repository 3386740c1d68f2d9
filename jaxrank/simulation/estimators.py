"""What a sweep fits: a model with a method and its options, or a plain function."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp

from jaxrank.core.generators import Truth
from jaxrank.errors import DataError, validate_option
from jaxrank.inference.registry import Method, MethodName, create_method
from jaxrank.models import Model
from jaxrank.simulation.fingerprint import compute_fingerprint
from jaxrank.types import Block

type EstimatorFunction = Callable[..., Any]
"""`function(judgements, n_items)`, which may also declare `n_graders` and `key`."""

_INPUT_NAMES = "item_covariates", "anchors", "criterion_weights"


@dataclass(frozen=True, init=False, eq=False)
class Estimator:
    """One way to estimate the scores of a simulated class.

    Args:
        model: a model, or a function `(judgements, n_items)` of a `Pairs`, `Orders` or `Marks`.
            The function also receives `n_graders` and a random `key` if it has parameters of
            those names. It returns the scores, (n_items,), or a `Summary`, `Estimate` or `Fit`.
        method: as for `fit`.
        level: the probability of each rank interval.
        options: the options of the method, as for `fit`, or keyword arguments of the function.
            A model also takes `item_covariates`, `anchors` and `criterion_weights`, each an array
            as for `fit_arrays`, or a traceable function that returns one given the `Truth`.

    Raises:
        DataError: if the model has no such method, or the method no such option.
    """

    model: Model | EstimatorFunction
    method: str | Method
    level: float
    options: dict[str, Any]
    inputs: dict[str, Any]

    def __init__(
        self,
        model: Model | EstimatorFunction,
        method: MethodName | Method = "auto",
        *,
        level: float = 0.9,
        **options: Any,
    ) -> None:
        validate_option("level", level, 1e-9, 1 - 1e-9)
        inputs = {}
        if isinstance(model, Model):
            inputs = {name: options.pop(name) for name in _INPUT_NAMES if name in options}
            if method != "auto":  # "auto" depends on the data
                create_method(model, method, **options)
        elif not callable(model) or isinstance(model, type):
            raise DataError(f"model must be an instance of Model or a function, not {model!r}")
        elif method != "auto":
            raise DataError(f"a function has no method: omit method={method!r}")
        vars(self).update(model=model, method=method, level=level, options=options, inputs=inputs)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Estimator) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    @cached_property
    def _identity(self) -> tuple[object, str]:
        """Equal estimators share a compiled program, even if their options are not hashable."""
        definition = id(self.model) if callable(self.model) else type(self.model)
        return definition, compute_fingerprint(self)

    def compute_inputs(self, truth: Truth) -> dict[str, Any]:
        """Return the keyword arguments of `fit_arrays` for one trial."""
        values = {name: x(truth) if callable(x) else x for name, x in self.inputs.items()}
        return {name: jnp.asarray(x, float) for name, x in values.items() if x is not None}

    def call_function(self, judgements: Block, n_items: int, n_graders: int, key: jax.Array) -> Any:
        """Call `model`, if it is a function, with the optional arguments that it declares."""
        assert callable(self.model)
        parameters = inspect.signature(self.model).parameters
        optional = {"n_graders": n_graders, "key": key}
        declared = {name: value for name, value in optional.items() if name in parameters}
        return self.model(judgements, n_items, **declared, **self.options)
