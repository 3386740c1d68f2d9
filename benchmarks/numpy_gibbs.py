"""A plain Gibbs sampler for BayesRank: its three full conditionals in vectorised NumPy."""

import numpy as np
from scipy.special import ndtr, ndtri

ALPHA = BETA = 5


def sample_numpy_chain(
    orders: np.ndarray, prior_sd: float, warmup_count: int, draw_count: int, seed: int = 0
) -> np.ndarray:
    """Return centred scores, (draw, item). Each student gives one row of `orders`."""
    rng, item = np.random.default_rng(seed), np.ascontiguousarray(orders.T)
    student_count, size = orders.shape
    # The first and last rows are infinite bounds for the latent utilities between them.
    utility = np.repeat([np.inf, *np.linspace(2, -2, size), -np.inf], student_count)
    utility = utility.reshape(size + 2, student_count)
    precision, draws = np.ones(student_count), np.empty((draw_count, student_count), np.float32)
    for index in range(-warmup_count, draw_count):
        data_precision = np.bincount(item.ravel(), np.tile(precision, size), student_count)
        score_precision = prior_sd**-2 + data_precision
        weighted_sum = np.bincount(item.ravel(), (precision * utility[1:-1]).ravel(), student_count)
        score = weighted_sum / score_precision
        score += rng.standard_normal(student_count) / np.sqrt(score_precision)

        mean, inverse_sd = score[item], np.sqrt(precision)
        for parity in (0, 1):  # the even positions are independent given the odd, and vice versa
            centre = mean[parity::2]
            low = ndtr((utility[parity + 2 :: 2] - centre) * inverse_sd)
            high = ndtr((utility[parity:size:2] - centre) * inverse_sd)
            quantile = (low + rng.random(low.shape) * (high - low)).clip(1e-300, 1 - 1e-16)
            utility[parity + 1 : size + 1 : 2] = centre + ndtri(quantile) / inverse_sd

        squared_error = np.square(utility[1:-1] - mean).sum(0)
        precision = rng.standard_gamma(ALPHA + size / 2, student_count) / (BETA + squared_error / 2)
        draws[max(index, 0)] = score - score.mean()
    return draws
