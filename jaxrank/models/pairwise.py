"""A model of comparisons that is defined by one formula."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxrank.errors import DataError
from jaxrank.models.base import Params, Sample, resolve_prior_sd
from jaxrank.models.btl import mean_sigmoid
from jaxrank.models.smooth import Involved, Shared, SmoothModel, convert_to_pairs, prepare_pairs
from jaxrank.numerics.quadrature import integrate_normal
from jaxrank.types import Array, Block, Pairs, Scalar

if TYPE_CHECKING:
    from jaxrank.data import Pool


@dataclass(frozen=True)
class PairwiseModel(SmoothModel):
    """The base class of a frozen dataclass that implements `log_win`.

    A field that is None is learned under the prior N(0, 1); `log_win` reads it from `self` like
    any other. A grader's reliability is the slope of the log odds at a gap of 0, which is 1 in BTL.

    Attributes:
        uses_skill: whether `log_win` depends on the score of the grader's own item.
    """

    uses_skill: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        cls.name = vars(cls).get("name", cls.__name__.lower())
        cls.has_traceable_sample = vars(cls).get("has_traceable_sample", True)
        super().__init_subclass__()

    @abstractmethod
    def log_win(self, gap: Array, skill: Any) -> Array:
        """Return the log probability that the first item wins, elementwise.

        Args:
            gap: the first score minus the second. The probabilities at ±`gap` must sum to 1.
            skill: the score of the grader's own item if `uses_skill`, else None.
        """

    @property
    def grader_latent(self) -> Literal["none", "score"]:
        return "score" if self.uses_skill else "none"

    def prepare(self, pool: "Pool") -> "Pool":
        self._validate_no_draws(pool.comparisons is not None and pool.comparisons.tie is not None)
        return prepare_pairs(self, pool)

    def convert_block(self, block: Block) -> Block:
        self._validate_no_draws(isinstance(block, Pairs) and block.tie is not None)
        return convert_to_pairs(self, block)

    def choose_method(self, pool: "Pool | None" = None) -> str:
        learns_scalars = self.prior_sd is None or self.get_shared_names(())
        return "vi" if learns_scalars or self.uses_skill else "map"

    def get_shared_names(self, blocks: Sequence[Block]) -> tuple[str, ...]:
        settings = vars(self).items()
        return tuple(name for name, value in settings if value is None and name != "prior_sd")

    def log_shared_prior(self, shared: Shared) -> Scalar:
        return sum((-0.5 * jnp.square(x) for x in self._get_learned(shared).values()), 0.0)

    def compute_params(self, shared: Shared) -> dict[str, Scalar]:
        return super().compute_params(shared) | self._get_learned(shared)

    def log_likelihood(self, value: Involved, shared: Shared, row: Pairs) -> Array:
        return self._bind_learned(shared).log_win(value.score[0] - value.score[1], value.grader)

    def expected_log_likelihood(
        self, mean: Involved, variance: Involved, shared: Shared, row: Pairs
    ) -> Array:
        return _integrate_pair(self._bind_learned(shared).log_win, mean, variance)

    def compute_hessian_factor(
        self, mean: Involved, variance: Involved | None, shared: Shared, row: Pairs
    ) -> Involved:
        """Return a factor of the Fisher information, which is always positive semidefinite."""
        model = self._bind_learned(shared)

        def compute_outcome_variance(gap: Array, skill: Array) -> Array:
            return jnp.exp(model.log_win(gap, skill) + model.log_win(-gap, skill))

        gradient = jax.grad(lambda x: model._log_odds(x.score[0] - x.score[1], x.grader))(mean)
        variance = variance or jax.tree.map(jnp.zeros_like, mean)
        scale = jnp.sqrt(_integrate_pair(compute_outcome_variance, mean, variance))
        return jax.tree.map(lambda leaf: (scale * leaf)[None], gradient)

    def compute_reliability(self, mean: Array, variance: Scalar, shared: Shared) -> Scalar:
        return integrate_normal(self._bind_learned(shared)._compute_slope, mean, variance)

    def win_probability(self, gap: np.ndarray, variance: np.ndarray, params: Params) -> np.ndarray:
        model = self._bind_learned(params)
        means = Involved((gap, 0.0), 0.0 if self.uses_skill else None)
        variances = Involved((variance, 0.0), params["prior_sd"] ** 2)
        result = _integrate_pair(lambda *x: jnp.exp(model.log_win(*x)), means, variances, 21, 21)
        return np.asarray(result, np.float64)

    def grader_win_probability(
        self, gap: np.ndarray, variance: np.ndarray, params: Params, reliability: np.ndarray
    ) -> np.ndarray:
        """Approximate a known grader as logistic, with `reliability` as the slope."""
        if not self.uses_skill:
            return self.win_probability(gap, variance, params)
        return mean_sigmoid(reliability * gap, reliability**2 * variance)

    def sample(
        self, key: Array, bundles: Array, grader: Array, n_items: int, n_graders: int
    ) -> Sample:
        if bundles.shape[1] != 2:
            name, size = type(self).__name__, bundles.shape[1]
            raise DataError(f"{name} models pairs, so it simulates only size=2, not {size=}")
        model, (score_key, noise_key) = self._bind_learned({}), jax.random.split(key)
        standard_score = jax.random.normal(score_key, (max(n_items, n_graders),))
        skill = standard_score * resolve_prior_sd(self.prior_sd)
        gap = skill[bundles[:, 0]] - skill[bundles[:, 1]]
        log_win = model.log_win(gap, skill[grader] if self.uses_skill else None)
        first_wins = jax.random.bernoulli(noise_key, jnp.exp(log_win))
        orders = jnp.where(first_wins[:, None], bundles, bundles[:, ::-1])
        return Sample(skill[:n_items], model._compute_slope(skill[:n_graders]), orders)

    def _validate_no_draws(self, has_draws: bool) -> None:
        if has_draws:
            name = type(self).__name__
            raise DataError(f"{name} gives a draw zero probability: remove the draws, or fit BTL")

    def _get_learned(self, shared: Shared) -> dict[str, Scalar]:
        """Return the learned fields, at the prior median where `shared` has no value."""
        return {name: shared.get(name, 0.0) for name in self.get_shared_names(())}

    def _bind_learned(self, shared: Shared) -> Self:
        return self.replace_settings(**self._get_learned(shared))

    def _log_odds(self, gap: Array, skill: Array | None) -> Array:
        return self.log_win(gap, skill) - self.log_win(-gap, skill)

    def _compute_slope(self, skill: Array) -> Array:
        used_skill = skill if self.uses_skill else None
        return jax.grad(lambda gap: self._log_odds(gap, used_skill).sum())(jnp.zeros_like(skill))


def _integrate_pair(
    function: Callable[..., Array],
    mean: Involved,
    variance: Involved,
    gap_node_count: int = 5,
    skill_node_count: int = 3,
) -> Array:
    """Return the mean of `function(gap, skill)` over independent normal scores and skill."""
    gap, gap_variance = mean.score[0] - mean.score[1], variance.score[0] + variance.score[1]

    def integrate_gap(skill: Array | None) -> Array:
        return integrate_normal(lambda gap: function(gap, skill), gap, gap_variance, gap_node_count)

    if mean.grader is None:
        return integrate_gap(None)
    return integrate_normal(integrate_gap, mean.grader, variance.grader, skill_node_count)
