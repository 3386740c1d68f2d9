"""A generator with the effects that real classes add to BayesRank's model."""

from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass, field
from numbers import Integral
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxrank.core.generators import ModelGenerator, Truth
from jaxrank.core.misfits import COLLUDING, MODEL
from jaxrank.data.checks import validate_integer
from jaxrank.errors import DataError, validate_option
from jaxrank.models import BayesRank
from jaxrank.models.base import sort_bundles, validate_positive
from jaxrank.numerics.moves import convert_to_normal
from jaxrank.numerics.reductions import hash_values
from jaxrank.types import Array, Marks, Orders

_STATIC_FIELDS = "sections", "marking"


@dataclass(frozen=True)
class Marking:
    """The scale on which simulated graders give marks. Every field is in marks.

    Args:
        offset: the true mark of an item is `offset + scale * score`.
        scale: see `offset`.
        bias_mean: the mean of the graders' biases, which they add to each mark with their noise.
        bias_sd: the sd of those biases.
        highest: marks are clipped to the range from 0 to this. The graders' marks are integers.

    Raises:
        DataError: unless `scale > 0`, `bias_sd >= 0` and `0 <= offset <= highest`.
    """

    offset: float = 65.0
    scale: float = 8.0
    bias_mean: float = 0.0
    bias_sd: float = 4.0
    highest: float = 100.0

    def __post_init__(self) -> None:
        is_in_range = self.scale > 0 and self.bias_sd >= 0 and 0 <= self.offset <= self.highest
        if not (is_in_range and np.isfinite(astuple(self)[:-1]).all()):
            raise DataError(
                f"scale must be above 0, bias_sd at least 0, and offset from 0 to highest: {self}"
            )

    def convert_scores(self, score: Array) -> Array:
        """Return the unrounded mark of each value of `score`: in float64 unless it is JAX's."""
        score = score if isinstance(score, jax.Array) else np.asarray(score, np.float64)
        return (self.offset + self.scale * score).clip(0, self.highest)


class ClassroomLatent(NamedTuple):
    """`Truth.latent` of a `Classroom`: each item's section, and who colludes, (n_graders,)."""

    section: Array
    is_colluding: Array


@jax.tree_util.register_pytree_node_class
@dataclass(frozen=True, eq=False)
class Classroom:
    """BayesRank's graders, with effects that the model lacks. All sizes are in score units.

    Args:
        prior_sd: the sd of the scores within a section.
        alpha: the shape of the inverse-gamma distribution of a grader's noise variance.
        beta: the scale of that distribution.
        position_bias: what graders add to the first item of a bundle. It falls linearly to 0 for
            the last.
        collusion: the fraction of people in a group whose members favour each other's items.
        collusion_bonus: what a member adds to another member's item.
        item_effect_sd: the sd of what a grader adds to an item every time that they see it.
        sections: the number of sections, or their relative sizes. A sweep assigns every bundle
            within one section.
        section_sd: the sd of the sections' mean scores.
        marking: if given, graders give marks on this scale instead of rankings.
        scores: (students,), the true scores of every trial, instead of random ones.

    Raises:
        DataError: if a value is out of range.
    """

    prior_sd: float = 1.0
    alpha: float = 5.0
    beta: float = 5.0
    position_bias: float = 0.0
    collusion: float = 0.0
    collusion_bonus: float = 3.0
    item_effect_sd: float = 0.0
    sections: int | Sequence[float] = 1
    section_sd: float = 0.7
    marking: Marking | None = None
    scores: ArrayLike | Sequence[float] | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        for name in "prior_sd", "alpha", "beta":
            validate_positive(name, getattr(self, name))
        for name, minimum, maximum in (
            ("position_bias", -1e6, 1e6),
            ("collusion", 0, 1),
            ("collusion_bonus", -1e6, 1e6),
            ("item_effect_sd", 0, 1e6),
            ("section_sd", 0, 1e6),
        ):
            validate_option(name, getattr(self, name), minimum, maximum)
        if isinstance(self.sections, Iterable):
            vars(self)["sections"] = tuple(self.sections)
            validate_positive("sections", np.array(self.sections or 0))
        else:
            validate_integer("sections", self.sections, 1)
        if not isinstance(self.marking, Marking | None):
            raise DataError(f"marking must be an instance of Marking, not {self.marking!r}")
        if self.scores is not None:
            vars(self)["scores"] = scores = np.array(self.scores, np.float32)
            if scores.ndim != 1 or not np.isfinite(scores).all():
                raise DataError("scores must hold one finite number per student")

    def split_into_sections(self, count: int) -> list[int]:
        """Return how many of `count` consecutive people are in each section."""
        sizes = np.ones(self.sections) if isinstance(self.sections, Integral) else self.sections
        bounds = np.round(count * np.cumsum(sizes) / np.sum(sizes))
        return np.diff(bounds, prepend=0).astype(int).tolist()

    def sample_truth(self, key: jax.Array, n_items: int, n_graders: int) -> Truth:
        """Return the class that `BayesRank` draws from `key`, with the effects added."""
        settings = {"prior_sd": self.prior_sd, "alpha": self.alpha, "beta": self.beta}
        model = BayesRank().replace_settings(**settings)
        truth = ModelGenerator(model).sample_truth(key, n_items, n_graders)
        level_key, member_key = jax.random.split(jax.random.fold_in(key, 2**31))
        sizes = self.split_into_sections(n_items)
        section, score = np.repeat(np.arange(len(sizes)), sizes), truth.score
        if self.scores is not None:
            if (score := jnp.asarray(self.scores)).shape != (n_items,):
                raise DataError(f"scores has {len(score)} values, but students is {n_items}")
        elif len(sizes) > 1:
            score += self.section_sd * jax.random.normal(level_key, (len(sizes),))[section]
            settings["section_sd"] = self.section_sd
        member_count = jnp.round(self.collusion * n_graders)
        is_colluding = jax.random.permutation(member_key, n_graders) < member_count
        latent = ClassroomLatent(jnp.asarray(section), is_colluding)
        kind = jnp.where(is_colluding, COLLUDING, MODEL)
        return Truth(score, truth.reliability, latent, kind, settings)

    def sample_judgements(
        self, key: jax.Array, truth: Truth, bundles: jax.Array, grader: jax.Array
    ) -> Orders | Marks:
        """Return a ranking of each bundle, or a mark for each of its items."""
        noise_key, effect_key, bias_key = jax.random.split(key, 3)
        precision, grader = jnp.asarray(truth.reliability), grader[:, None]
        noise = jax.random.normal(noise_key, bundles.shape) / jnp.sqrt(precision[grader])
        # A hash gives each grader and item one effect without a table of all their combinations.
        bits = hash_values(jax.random.bits(effect_key), grader, bundles)
        item_effect = self.item_effect_sd * convert_to_normal(((bits >> 9) + 0.5) * 2.0**-23)
        is_colluding = jnp.asarray(ClassroomLatent._make(truth.latent).is_colluding)  # type: ignore[arg-type]
        bonus = self.collusion_bonus * (is_colluding[grader] & is_colluding[bundles])
        position_effect = self.position_bias * jnp.linspace(1, 0, bundles.shape[1])
        utility = truth.score[bundles] + noise + item_effect + bonus + position_effect
        if (marking := self.marking) is None:
            return Orders(sort_bundles(bundles, utility))
        bias = marking.bias_mean + marking.bias_sd * jax.random.normal(bias_key, precision.shape)
        return Marks(
            bundles, marking.convert_scores(utility + bias[grader] / marking.scale).round()
        )

    def tree_flatten(self) -> tuple[list[dict[str, object]], tuple[object, ...]]:
        """Make the numbers leaves, so that changing them does not recompile."""
        numbers = {name: x for name, x in vars(self).items() if name not in _STATIC_FIELDS}
        leaves = {name: float(x) if isinstance(x, int) else x for name, x in numbers.items()}
        return [leaves], tuple(getattr(self, name) for name in _STATIC_FIELDS)

    @classmethod
    def tree_unflatten(
        cls, static: tuple[object, ...], leaves: Sequence[dict[str, object]]
    ) -> Self:
        """Rebuild the generator without validation, since the leaves may be tracers."""
        classroom = object.__new__(cls)
        vars(classroom).update(zip(_STATIC_FIELDS, static, strict=True), **leaves[0])
        return classroom
