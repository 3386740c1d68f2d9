"""A model and its labelled judgements, as a NumPyro model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxrank.data import Judgements
from jaxrank.data.authors import Authors
from jaxrank.data.checks import Column
from jaxrank.errors import DataError
from jaxrank.fitting.api import create_job
from jaxrank.fitting.sampling.nuts import build_unpadded_dataset
from jaxrank.inference import numpyro_models
from jaxrank.inference.nuts import validate_proper_prior
from jaxrank.models import BayesRank, Model
from jaxrank.types import Array, Dataset, Scalar


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class NumPyroModel:
    """A NumPyro model. Pass it to NumPyro, or call its two methods from your own model.

    Attributes:
        items: the labels of the scores.
        graders: the labels of the reliabilities.
    """

    model: numpyro_models.SampledModel
    dataset: Dataset
    information: Array
    items: np.ndarray
    graders: np.ndarray

    def __call__(self) -> None:
        """Declare the prior and the likelihood."""
        self.observe(self.sample_scores())

    @property
    def n_scores(self) -> int:
        """The length of `score`: the items and then, for `RBTL`, the graders without an item."""
        return self.dataset.n_items

    def sample_scores(self, mean: Scalar = 0.0, prior_sd: Scalar | None = None) -> jax.Array:
        """Declare the site "score" under the model's prior, and return it, (n_scores,).

        Args:
            mean: added to the prior's mean. A scalar, or one value per item.
            prior_sd: a scalar that replaces the model's `prior_sd`.

        Raises:
            DataError: if `mean` has another shape.
        """
        if jnp.ndim(mean):
            _validate_length("mean", mean, len(self.items))
            mean = jnp.pad(mean, (0, self.n_scores - len(self.items)))
        mean = mean + self.model.mean_score
        prior_sd = self.model.prior_sd if prior_sd is None else prior_sd
        return numpyro_models.sample_scores(self.n_scores, mean, prior_sd, self.information)

    def observe(
        self,
        score: Array,
        *,
        reliability: Array | None = None,
        tie: Scalar | None = None,
        a: Scalar | None = None,
    ) -> None:
        """Add the likelihood of the judgements. A given value replaces its site and its prior.

        Args:
            score: (n_scores,).
            reliability: one value per grader.
            tie: the tie parameter, a scalar.
            a: RBTL's slope, a scalar.

        Raises:
            DataError: if a shape is wrong, or if the model does not learn a given value.
        """
        _validate_length("score", score, self.n_scores)
        model, blocks = self.model, self.dataset.blocks
        values = {"reliability": reliability, "tie": tie, "a": a}
        is_learned = {
            "reliability": not model.uses_authors and any(x.grader is not None for x in blocks),
            "tie": any(getattr(block, "tie", None) is not None for block in blocks),
            "a": vars(model).get("a", 0.0) is None,
        }
        for name, value in values.items():
            if value is not None and not is_learned[name]:
                raise DataError(f"{model} learns no {name} from these judgements: omit {name}")
        if reliability is not None:
            _validate_length("reliability", reliability, len(self.graders))
        numpyro_models.observe_dataset(model, self.dataset, score, **values)


def numpyro_model(
    data: Judgements | Sequence[Judgements],
    model: Model | None = None,
    *,
    staff: Column | str | int | None = None,
    authors: Authors | None = None,
    items: Column | None = None,
) -> NumPyroModel:
    """Return the NumPyro model that `fit(data, model, method="nuts")` samples.

    Args:
        data: comparisons, rankings, or a list of them.
        model: `BayesRank()` by default.
        staff: the labels of trusted graders, as in `fit`.
        authors: the author of each item, as in `fit`.
        items: a roster, as in `fit`.

    Raises:
        DataError: if the model has no NumPyro form, has `prior_sd=inf` or rejects the data.
    """
    model = BayesRank() if model is None else model
    if not isinstance(model, Model) or model.family not in numpyro_models.LIKELIHOODS:
        raise DataError(
            f"{model!r} has no NumPyro form: "
            "use BayesRank(), BTL(), RBTL(), PlackettLuce() or ScoreMallows()"
        )
    model = cast(numpyro_models.SampledModel, model)
    validate_proper_prior(model)
    job = create_job(data, model, "nuts", staff=staff, authors=authors, items=items)
    dataset = build_unpadded_dataset(job)
    information = numpyro_models.estimate_information(dataset)
    return NumPyroModel(model, dataset, information, job.pool.items, job.pool.graders)


def _validate_length(name: str, values: Scalar, length: int) -> None:
    if jnp.shape(values) != (length,):
        raise DataError(f"{name} must have the shape ({length},), not {jnp.shape(values)}")
