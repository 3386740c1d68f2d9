"""Simulated judgements as index arrays, sampled in NumPy independently of jaxrank's generators."""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from scipy.special import expit

import jaxrank

PAIRS_PER_ITEM = 10
_CHUNK_COUNT = 16


class ComparisonArrays(NamedTuple):
    winner: np.ndarray
    loser: np.ndarray
    grader: np.ndarray | None
    true_score: np.ndarray

    def build_data(self) -> jaxrank.Comparisons:
        item_count = len(self.true_score)
        return jaxrank.Comparisons.from_indices(self.winner, self.loser, self.grader, item_count)


class RankingArrays(NamedTuple):
    orders: np.ndarray
    grader: np.ndarray
    true_score: np.ndarray

    def build_data(self) -> jaxrank.Rankings:
        return jaxrank.Rankings.from_indices(self.orders, self.grader, len(self.true_score))


type IndexArrays = ComparisonArrays | RankingArrays


def sample_pairs(item_count: int, pair_count: int, rng: Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return uniformly random pairs of distinct items."""
    first = rng.integers(item_count, size=pair_count, dtype=np.int32)
    offset = rng.integers(1, item_count, size=pair_count, dtype=np.int32)
    return first, (first + offset) % item_count


def sample_section_bundles(
    section_count: int, section_size: int, bundle_count: int, bundle_size: int, rng: Generator
) -> np.ndarray:
    """Return random bundles within sections. One bundle joins each section to the next."""
    max_step = (section_size - 1) // (bundle_size - 1)
    steps = rng.integers(1, max_step + 1, (bundle_count, bundle_size))
    offsets = (rng.integers(section_size, size=(bundle_count, 1)) + steps.cumsum(1)) % section_size
    bundles = section_size * (np.arange(bundle_count)[:, None] % section_count) + offsets
    bundles[: section_count - 1, 0] += section_size
    return bundles


def sample_outcomes(
    first: np.ndarray,
    second: np.ndarray,
    score: np.ndarray,
    rng: Generator,
    ability: np.ndarray | float = 1.0,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the winner and the loser of each pair under BTL, or under RBTL given `ability`."""
    probability = expit(ability * (score[first] - score[second]))
    first_wins = rng.random(len(first), score.dtype) < probability
    return np.where(first_wins, first, second), np.where(first_wins, second, first)


def sample_noise_sd(grader_count: int, rng: Generator) -> np.ndarray:
    """Return each grader's noise sd under BayesRank's default prior."""
    return rng.gamma(5, 1 / 5, grader_count).astype(np.float32) ** -0.5


def sample_orders(
    bundles: np.ndarray, score: np.ndarray, noise_sd: np.ndarray, rng: Generator
) -> np.ndarray:
    """Return each bundle sorted best first under BayesRank. `noise_sd` has one value per bundle."""
    utility = score[bundles] + noise_sd[:, None] * rng.standard_normal(bundles.shape, np.float32)
    return np.take_along_axis(bundles, np.argsort(-utility, 1), 1)


def sample_comparisons(item_count: int, seed: int = 0) -> ComparisonArrays:
    """Return `PAIRS_PER_ITEM` random BTL comparisons per item, with no graders."""
    rng = np.random.default_rng(seed)
    score = rng.standard_normal(item_count, np.float32)
    winner, loser = np.empty((2, PAIRS_PER_ITEM * item_count), np.int32)

    def fill_chunk(winner: np.ndarray, loser: np.ndarray, rng: Generator) -> None:
        winner[:], loser[:] = sample_outcomes(
            *sample_pairs(item_count, len(winner), rng), score, rng
        )

    chunks = (np.array_split(column, _CHUNK_COUNT) for column in (winner, loser))
    with ThreadPoolExecutor() as executor:
        list(executor.map(fill_chunk, *chunks, rng.spawn(_CHUNK_COUNT)))
    return ComparisonArrays(winner, loser, None, score)


def sample_peer_comparisons(student_count: int, a: float = 0.0, seed: int = 0) -> ComparisonArrays:
    """Return `PAIRS_PER_ITEM` comparisons of other students by each, with ability a·score + 1."""
    rng = np.random.default_rng(seed)
    score = rng.standard_normal(student_count, np.float32)
    grader = np.arange(student_count, dtype=np.int32).repeat(PAIRS_PER_ITEM)
    offsets = sample_pairs(student_count - 1, len(grader), rng)
    first, second = ((grader + 1 + offset) % student_count for offset in offsets)
    winner, loser = sample_outcomes(first, second, score, rng, a * score[grader] + 1)
    return ComparisonArrays(winner, loser, grader, score)


def sample_rankings(
    student_count: int,
    bundle_size: int = 5,
    prior_sd: float = 1.0,
    bundles_per_grader: int = 1,
    seed: int = 0,
) -> RankingArrays:
    """Return BayesRank rankings of random bundles, with balanced review counts."""
    rng = np.random.default_rng(seed)
    score = prior_sd * rng.standard_normal(student_count, np.float32)
    noise_sd = sample_noise_sd(student_count, rng)
    grader = np.arange(student_count * bundles_per_grader, dtype=np.int32) % student_count
    rounds = []
    for round_graders in np.array_split(grader, bundle_size * bundles_per_grader):
        permutation = rng.permutation(student_count).astype(np.int32)
        bundles = np.resize(permutation, (len(round_graders), bundle_size))
        rounds.append(sample_orders(bundles, score, noise_sd[round_graders], rng))
    return RankingArrays(np.concatenate(rounds), grader, score)


def compute_coverage(low: np.ndarray, high: np.ndarray, true_score: np.ndarray) -> float:
    """Return the fraction of ranked items whose true rank is between `low` and `high`."""
    is_ranked = ~np.isnan(low)
    true_rank = np.empty(is_ranked.sum())
    true_rank[np.argsort(-true_score[is_ranked])] = np.arange(1, len(true_rank) + 1)
    return float(np.mean((low[is_ranked] <= true_rank) & (true_rank <= high[is_ranked])))
