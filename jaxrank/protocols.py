"""The extension points. Each is implemented by one class or function in user code."""

from typing import Any, Protocol, runtime_checkable

import jax

from jaxrank.types import Dataset, GaussianPosterior, Summary, WarmStart


@runtime_checkable
class InferenceMethod[State](Protocol):
    """A way to fit a model: a frozen dataclass of options, whose methods are pure functions.

    `model` is a `Model`, which an implementation narrows to the kinds that it supports.
    """

    def init_state(
        self, model: Any, dataset: Dataset, key: jax.Array, start: WarmStart, /
    ) -> State:
        """Return the initial state, a pytree. `start` holds NaN where nothing is known."""

    def update_state(self, model: Any, dataset: Dataset, state: State, /) -> State:
        """Iterate from `state` until convergence, or until the method's step limit."""

    def build_estimate(self, model: Any, dataset: Dataset, state: State, /) -> Summary:
        """Return the scores, the convergence status and whatever else the method estimates."""


@runtime_checkable
class GaussianMethod[State](InferenceMethod[State], Protocol):
    """A method whose sds follow from a sparse precision, and are computed only if they are read."""

    def build_posterior(self, model: Any, dataset: Dataset, state: State, /) -> GaussianPosterior:
        """Return the normal approximation at an updated `state`."""
