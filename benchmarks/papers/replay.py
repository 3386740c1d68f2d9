"""Observed judgements as settings of a sweep, so that real and simulated data share one API."""

from collections.abc import Mapping
from dataclasses import dataclass

import jax
import numpy as np

import jaxrank
from jaxrank.arrays import Marks, Orders, Pairs
from jaxrank.simulation import FixedDesign, Sweep, Truth

type Judgements = jaxrank.Comparisons | jaxrank.Rankings | jaxrank.Scores


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Replay:
    """A generator that returns the same judgements, all for the one bundle of its design."""

    truth: Truth
    judgements: Pairs | Orders | Marks

    def sample_truth(self, key, n_items, n_graders):
        return self.truth

    def sample_judgements(self, key, truth, bundles, grader):
        return self.judgements


def sweep_observed(classes: Mapping[str, tuple[Judgements, np.ndarray]], **options) -> Sweep:
    """Run one trial per class of data and true scores, which are NaN where they are unknown.

    The classes are padded to one shape, so that each estimator compiles once.
    """
    student_count = max(max(data.n_items, data.n_graders) for data, _ in classes.values())
    row_count, settings = max(len(data) for data, _ in classes.values()), {}
    for name, (data, true_score) in classes.items():
        score = np.full(student_count, np.nan, np.float32)
        score[: len(true_score)] = true_score
        is_grading = np.isin(np.arange(student_count), data.grader)
        truth = Truth(np.nan_to_num(score), latent=(np.isfinite(score), is_grading))
        settings[name] = {"truth": Replay(truth, _pack_judgements(data, row_count))}
    design = FixedDesign([[0, 1]], [0])
    return jaxrank.sweep(
        student_count, settings=settings, policy=design, trials=1, batch_size=1, **options
    )


def _pack_judgements(data: Judgements, row_count: int) -> Pairs | Orders | Marks:
    if isinstance(data, jaxrank.Comparisons):
        block = Pairs(data.winner, data.loser, data.grader)
    elif isinstance(data, jaxrank.Scores):
        block = Marks(data.item, data.score, data.grader)
    else:
        index, length = np.arange(data.length.max()), data.length[:, None]
        entry = np.cumsum(length)[:, None] - length + np.minimum(index, length - 1)
        block = Orders(data.item[entry], data.grader)
        if data.level is not None or np.ptp(length):
            level = data.get_tie_group_indices()[entry] + np.maximum(index - length + 1, 0)
            block = block._replace(length=data.length, level=level)
    rows = np.arange(row_count)
    block = jax.tree.map(lambda column: column[rows % len(data)], block)
    return block._replace(weight=np.float32(rows < len(data)))
