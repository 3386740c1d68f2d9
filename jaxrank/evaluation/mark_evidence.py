"""Evidence that a grader marks carelessly, from the marks that others gave the same items."""

from functools import cache, cached_property
from itertools import pairwise

import numpy as np
from scipy.sparse import csr_array

from jaxrank.data import Scores
from jaxrank.data.chunks import map_tasks
from jaxrank.evaluation.mark_model import (
    GRID,
    MarkLevels,
    MarkModel,
    MarkRows,
    compute_row_likelihoods,
    integrate_nodes,
    sum_by_grader,
)

KIND_PRIORS = {
    "typical": 0.9,
    "random": 0.04,
    "reversed": 0.01,
    "outlier": 0.025,
    "constant": 0.015,
    "off scale": 0.01,
}
"""Kinds of graders: all marks random, reversed, equal or far from the class's, or one mark wild."""

_CHUNK_ROW_COUNT = 2**13
_SAMPLE_ROW_COUNT = 2000
_TOTAL_SDS = np.geomspace(0.02, 0.5, 16)
_BIAS_FRACTIONS = np.array([0.1, 0.3, 0.5])
_OFFSET_NODES = np.linspace(-0.1, 1.1, 25)
_OFF_SCALE_TAIL = 0.1
_MAX_PAIR_OFFSET = 64


class MarkCheck:
    """Compares each of `marks`, which are in canonical order, with the other marks of its item."""

    def __init__(self, marks: Scores) -> None:
        self.marks, self.levels = marks, MarkLevels.create(marks.score)
        level, level_count = self.levels.encode(marks.score), len(self.levels.center)
        grader = np.arange(len(marks)) if marks.grader is None else marks.grader
        self.rows = MarkRows(marks.item, grader, level)
        counts = csr_array(
            (np.ones(len(marks), np.float32), (marks.item, level)), (marks.n_items, level_count)
        )
        self.model = self._select_model(counts)

    @property
    def predictions(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the variance of each mark for a typical grader, given the other marks."""
        levels = self.levels
        mean, variance = self._results[0]
        return levels.lowest + levels.span * mean, levels.span**2 * np.maximum(variance, 1e-12)

    @property
    def evidence(self) -> np.ndarray:
        """(kinds, n_graders), the log likelihood of each grader's marks for each kind."""
        return self._results[1]

    def simulate_evidence(self, is_simulated: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return `evidence` for each masked grader, if they alone had marked at random."""
        evidence = np.zeros((len(KIND_PRIORS), self.marks.n_graders))
        for rows in _split_graders(self.rows.select(is_simulated[self.rows.grader])):
            cavity, starts = self.model.compute_cavities(rows), rows.find_grader_starts()
            level = self._draw_random_marks(rows.grader, rng)
            evidence[:, rows.grader[starts]] = self._compare_kinds(cavity, level, starts)
        return evidence

    @cached_property
    def _results(self) -> tuple[np.ndarray, np.ndarray]:
        """The moments and the evidence, from one computation of the cavities."""
        grid_moments = np.float32(self.levels.center ** np.c_[[1, 2]] @ self.model.mark_table)
        evidence = np.zeros((len(KIND_PRIORS), max(self.marks.n_graders, self.rows.grader[-1] + 1)))

        def process_chunk(rows: MarkRows) -> np.ndarray:
            cavity, starts = self.model.compute_cavities(rows), rows.find_grader_starts()
            evidence[:, rows.grader[starts]] = self._compare_kinds(cavity, rows.level, starts)
            mean, square = np.einsum("rg,mg->mr", cavity, grid_moments).astype(float)
            return np.stack([mean, square - mean**2])

        return np.hstack(map_tasks(process_chunk, _split_graders(self.rows))), evidence

    def count_agreeing_pairs(self) -> np.ndarray:
        """Return (2, n_graders): the pairs that a grader orders, and those that others order alike.

        Each mark is paired with at most 64 later ones, which are in pseudorandom order.
        """
        grader, mark, expected = self.rows.grader, self.marks.score, self.predictions[0]
        counts = np.zeros((2, self.marks.n_graders))
        for offset in range(1, min(int(np.bincount(grader).max()), _MAX_PAIR_OFFSET + 1)):
            first = np.flatnonzero(grader[offset:] == grader[:-offset])
            sign, expected_sign = (np.sign(x[first] - x[first + offset]) for x in (mark, expected))
            terms = sign**2, (sign**2 + sign * expected_sign) / 2
            counts += [np.bincount(grader[first], term, counts.shape[1]) for term in terms]
        return counts

    @cached_property
    def _random_marks(self) -> np.ndarray:
        """(levels, nodes): from uniform on the scale to distributed as the class's marks are."""
        fraction = np.linspace(0, 1, 3)
        return np.outer(self.levels.uniform, 1 - fraction) + np.outer(self.model.marginal, fraction)

    @cached_property
    def _reversed_table(self) -> np.ndarray:
        """(levels, GRID, nodes), for a mean item marked at each of `_OFFSET_NODES`."""
        mean = _OFFSET_NODES - (GRID - GRID @ self.model.prior)[:, None]
        return self.levels.compute_probabilities(mean, self.model.noise_sd)

    @cached_property
    def _off_scale_table(self) -> np.ndarray:
        """(levels, nodes), for marks that cluster in either tail of the class's marks."""
        center = self.levels.center
        low, high = np.quantile(center[self.rows.level], [_OFF_SCALE_TAIL, 1 - _OFF_SCALE_TAIL])
        mean = GRID[(low > GRID) | (high < GRID)]
        noise_sds = self.model.noise_sd / 2, self.model.noise_sd * 2
        return np.hstack([self.levels.compute_probabilities(mean, sd) for sd in noise_sds])

    def _draw_random_marks(self, grader: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        cdf = self._random_marks.cumsum(0)[:-1]
        node = rng.integers(cdf.shape[1], size=np.ptp(grader) + 1)[grader - grader[0]]
        return np.count_nonzero(cdf[:, node] < rng.random(len(grader)), axis=0)

    def _compare_kinds(
        self, cavity: np.ndarray, level: np.ndarray, starts: np.ndarray
    ) -> np.ndarray:
        def integrate_evenly(log_likelihood: np.ndarray) -> np.ndarray:
            node_count = log_likelihood.shape[1]
            weights = np.full(node_count, 1 / node_count)
            return integrate_nodes(sum_by_grader(log_likelihood, starts), weights)

        likelihood = compute_row_likelihoods(cavity, level, self.model.grader_table)
        log_typical = sum_by_grader(np.log(likelihood), starts)
        # Replacing each mark's factor in turn by a uniform one multiplies the product by this mean.
        row_counts = np.diff(starts, append=len(level))
        careless = self.levels.careless[level] / row_counts.repeat(row_counts)
        outlier_ratio = sum_by_grader(careless.astype(np.float32)[:, None] / likelihood, starts)
        is_constant = np.minimum.reduceat(level, starts) == np.maximum.reduceat(level, starts)
        log_first_mark = np.log(self._random_marks.mean(1))[level[starts]]
        weights = self.model.grader_weights
        evidence = {
            "typical": integrate_nodes(log_typical, weights),
            "random": integrate_evenly(np.log(self._random_marks)[level]),
            "reversed": integrate_evenly(
                np.log(compute_row_likelihoods(cavity, level, self._reversed_table))
            ),
            "outlier": integrate_nodes(log_typical + np.log(outlier_ratio), weights),
            "constant": np.where(is_constant, log_first_mark, -np.inf),
            "off scale": integrate_evenly(np.log(self._off_scale_table, dtype=np.float32)[level]),
        }
        return np.stack([evidence[kind] for kind in KIND_PRIORS])

    def _select_model(self, counts: csr_array) -> MarkModel:
        """Choose the noise and the bias that best predict a sample of the graders."""
        grader = self.rows.grader
        dense_grader = np.cumsum(np.diff(grader, prepend=grader[0]) > 0)
        stride = min(-(-len(grader) // _SAMPLE_ROW_COUNT), int(dense_grader[-1]) // 20 + 1)
        sample = self.rows.select(dense_grader % stride == 0)
        starts, items = sample.find_grader_starts(), np.unique(sample.item)

        @cache
        def evaluate_model(total_sd: float, bias_fraction: float) -> tuple[float, MarkModel]:
            noise_sd, bias_sd = total_sd * np.sqrt([1 - bias_fraction, bias_fraction])
            model = MarkModel.create(self.levels, counts, noise_sd, bias_sd, items)
            cavity = model.compute_cavities(sample)
            likelihood = compute_row_likelihoods(cavity, sample.level, model.grader_table)
            typical = integrate_nodes(
                sum_by_grader(np.log(likelihood), starts), model.grader_weights
            )
            # Careless graders must not inflate the noise, which would hide them.
            careless = np.add.reduceat(np.log(self.levels.careless)[sample.level], starts)
            odds = KIND_PRIORS["typical"] / (1 - KIND_PRIORS["typical"])
            return np.logaddexp(typical + np.log(odds), careless).sum(), model

        total_sd = max(_TOTAL_SDS, key=lambda sd: evaluate_model(sd, _BIAS_FRACTIONS[1])[0])
        fraction = max(_BIAS_FRACTIONS, key=lambda x: evaluate_model(total_sd, x)[0])
        return evaluate_model(total_sd, fraction)[1]


def _split_graders(rows: MarkRows) -> list[MarkRows]:
    """Return chunks of rows that hold whole graders, which bounds the memory."""
    bounds = np.unique(np.searchsorted(rows.grader, rows.grader[::_CHUNK_ROW_COUNT]))
    return [rows.select(slice(*pair)) for pair in pairwise([*bounds, len(rows.grader)])]
