"""BTL and RBTL in float64, with dense matrices."""

import numpy as np
from scipy.special import expit, log_expit


def compute_btl_maximum(winner, loser, n_items, prior_sd, weight=1.0):
    """Return the maximum, by damped Newton steps, and the covariance of the centered scores."""
    design = np.eye(n_items)[winner] - np.eye(n_items)[loser]
    score = np.zeros(n_items)

    def compute_loss(score):
        return -np.sum(weight * log_expit(design @ score)) + score @ score / (2 * prior_sd**2)

    for _ in range(200):
        loss_probability = expit(-design @ score)
        hessian = (design.T * weight * loss_probability * (1 - loss_probability)) @ design + np.eye(
            n_items
        ) / prior_sd**2
        step = np.linalg.solve(
            hessian, design.T @ (weight * loss_probability) - score / prior_sd**2
        )
        if np.abs(step).max() < 1e-7:
            return score, np.linalg.inv(hessian) - prior_sd**2 / n_items
        while compute_loss(score + step) > compute_loss(score) + 1e-10:
            step /= 2
        score += step
    raise AssertionError("the reference did not converge")


def compute_rbtl_loss(skill, a, grader, winner, loser, prior_mean, prior_sd, a_penalty):
    margin = (a * skill[grader] + 1) * (skill[winner] - skill[loser])
    return (
        -log_expit(margin).sum()
        + np.sum((skill - prior_mean) ** 2) / (2 * prior_sd**2)
        + a_penalty * a**2 / 2
    )


def sample_rbtl_class(seed, n_students, per_grader, a=0.0, prior_sd=1.0):
    """Return (winner, loser, grader) and the skills; no grader judges their own item."""
    rng = np.random.default_rng(seed)
    skill = prior_sd * rng.normal(size=n_students)
    grader = np.repeat(np.arange(n_students), per_grader)
    first = rng.integers(n_students - 1, size=len(grader))
    second = (first + rng.integers(1, n_students - 1, size=len(grader))) % (n_students - 1)
    first, second = (grader + 1 + first) % n_students, (grader + 1 + second) % n_students
    first_wins = rng.random(len(grader)) < expit(
        (a * skill[grader] + 1) * (skill[first] - skill[second])
    )
    return (np.where(first_wins, first, second), np.where(first_wins, second, first), grader), skill
