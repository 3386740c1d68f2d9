"""The single-site BayesRank Gibbs sampler in float64, vectorised over chains."""

import numpy as np
from scipy.special import ndtr, ndtri


def sample_posterior(rankings, pairs, n_items, alpha, beta, *, chains, sweeps, seed=0):
    """Return each chain's last state, with the prior's sd and the tie threshold learned.

    `rankings` holds (grader, tie groups best first), and `pairs` (grader, first, second, is_draw).
    """
    rng = np.random.default_rng(seed)
    entries, constraints = [], []
    for grader, groups in rankings:
        group_entries = []
        for level, group in enumerate(groups):
            group_entries.append(range(len(entries), len(entries) + len(group)))
            entries += [(item, grader, -level) for item in group]
            constraints += (
                [(above, below, 0) for above in group_entries[-2] for below in group_entries[-1]]
                if level
                else []
            )
    for grader, first, second, is_draw in pairs:
        first_entry, second_entry = len(entries), len(entries) + 1
        entries += [(first, grader, 0 if is_draw else 1), (second, grader, 0)]
        constraints += (
            [(first_entry, second_entry, -1), (second_entry, first_entry, -1)]
            if is_draw
            else [(first_entry, second_entry, 1)]
        )
    # Each constraint is utility[above] - utility[below] > margin * tie.
    item, grader, start = map(np.array, zip(*entries, strict=True))
    utility = np.tile(start[:, None].astype(float), chains)
    item_indicator, grader_indicator = np.eye(n_items)[:, item], np.eye(len(alpha))[:, grader]
    precision, prior_sd, tie = np.ones((len(alpha), chains)), np.ones(chains), np.full(chains, 0.5)

    def sample_truncated_normal(mean, sd, lower, upper):
        low, high = (lower - mean) / sd, (upper - mean) / sd
        sign = np.where(low > 0, -1, 1)
        return mean + sd * sign * ndtri(
            ndtr(sign * low) + rng.random(chains) * (ndtr(sign * high) - ndtr(sign * low))
        )

    for _ in range(sweeps):
        total = prior_sd**-2 + item_indicator @ precision[grader]
        score = item_indicator @ (precision[grader] * utility) / total + rng.standard_normal(
            total.shape
        ) / np.sqrt(total)
        for entry in range(len(utility)):
            lower = [
                utility[below] + margin * tie
                for above, below, margin in constraints
                if above == entry
            ]
            upper = [
                utility[above] - margin * tie
                for above, below, margin in constraints
                if below == entry
            ]
            bounds = np.max(lower, 0, initial=-np.inf), np.min(upper, 0, initial=np.inf)
            utility[entry] = sample_truncated_normal(
                score[item[entry]], precision[grader[entry]] ** -0.5, *bounds
            )
        rate = beta[:, None] + grader_indicator @ (utility - score[item]) ** 2 / 2
        precision = rng.gamma((alpha + grader_indicator.sum(1) / 2)[:, None], 1 / rate)

        differences = [
            (utility[above] - utility[below], margin) for above, below, margin in constraints
        ]
        max_draw_difference = np.max(
            [difference for difference, margin in differences if margin < 0], 0
        )
        min_win_difference = np.min(
            [difference for difference, margin in differences if margin > 0], 0
        )
        tie = np.exp(
            sample_truncated_normal(
                np.log(0.5), 1, np.log(max_draw_difference), np.log(min_win_difference)
            )
        )

        candidates = np.stack([prior_sd, prior_sd * np.exp(0.6 * rng.standard_normal(chains))])
        log_density = (
            -(np.log(candidates) ** 2) / 2
            - n_items * np.log(candidates)
            - (score**2).sum(0) / (2 * candidates**2)
        )
        prior_sd = np.where(
            np.log(rng.random(chains)) < log_density[1] - log_density[0],
            candidates[1],
            candidates[0],
        )
    return {
        "score": (score - score.mean(0)).T,
        "reliability": precision.T,
        "prior_sd": prior_sd,
        "tie": tie,
    }
