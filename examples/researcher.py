"""Define a likelihood, a generator, a policy and a metric, and compare them with built-in ones."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

import jaxrank
from jaxrank.arrays import Orders, PairwiseModel
from jaxrank.simulation import Classroom, Truth


@dataclass(frozen=True)
class QuadraticRBTL(PairwiseModel):  # The likelihood. A field left None is learned.
    uses_skill = True
    quadratic: float | None = None

    def log_win(self, gap, skill):
        return jax.nn.log_sigmoid((1 + self.quadratic * skill**2) * gap)


class AverageStudentsJudgeBest:  # The generator.
    def sample_truth(self, key, n_items, n_graders):
        score = jax.random.normal(key, (n_items,))
        return Truth(score, reliability=1 - score**2 / 2)

    def sample_judgements(self, key, truth, bundles, grader):
        utility = truth.reliability[grader, None] * truth.score[bundles]
        utility += 0.7 * jax.random.normal(key, bundles.shape)
        return Orders(jnp.take_along_axis(bundles, jnp.argsort(-utility), axis=1))


class ThompsonPolicy:  # It bundles neighbours in a draw from the posterior.
    is_adaptive = True

    def propose_bundles(self, key, estimate, review_counts, bundle_count, bundle_size):
        draw = estimate.score + estimate.sd * jax.random.normal(key, estimate.score.shape)
        order = jnp.lexsort([draw, review_counts])
        return order[: bundle_count * bundle_size].reshape(bundle_count, bundle_size)


def is_best_in_top_five(truth, estimate):  # The metric.
    return estimate.rank[truth.score.argmax()] <= 5


generator = AverageStudentsJudgeBest()
settings = {
    "own generator": {"truth": generator},
    "own generator and policy": {"truth": generator, "policy": ThompsonPolicy()},
    "built-in generator": {"truth": Classroom()},
}
estimators = {"quadratic": QuadraticRBTL(), "btl": jaxrank.BTL()}
metrics = ["top_precision", {"best_in_5": is_best_in_top_five}]
result = jaxrank.sweep(
    60, size=2, reviews=32, settings=settings, estimators=estimators, metrics=metrics, trials=40
)
print(result.table[["setting", "estimator", "tau", "top_precision", "best_in_5"]].to_string())
print(result.compare(baseline="btl")[["setting", "estimator", "tau", "tau_se"]])
