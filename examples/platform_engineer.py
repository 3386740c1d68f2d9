"""Three adaptive rounds for courses of 5,000, with one thread and one saved fit per course."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import jaxrank
from jaxrank.evaluation import kendall_tau

STUDENTS = np.array([f"s{index:04}" for index in range(5000)])


def run_course(course_index, output_directory):
    """Return the rankings of each round, and Kendall's τ against the true scores after each."""
    rng = np.random.default_rng(course_index)
    fit_path = Path(output_directory) / f"course-{course_index}.npz"
    true_score = dict(zip(STUDENTS, rng.normal(0, 2, len(STUDENTS)), strict=True))
    graders, history, taus = STUDENTS, [], []
    for _ in range(3):
        previous_fit = jaxrank.Fit.load(fit_path) if history else None
        # In a real course, omit the seed: `assign` then generates an unpredictable one.
        seed = int(rng.integers(2**62))
        bundles = jaxrank.assign(
            STUDENTS, graders, authors="same", history=history, fit=previous_fit, seed=seed
        )

        # 10% of the graders drop out. The items in their bundles get priority in the next round.
        is_active = rng.random(len(graders)) > 0.1
        graders = graders[is_active]
        orders = [
            sorted(bundle, key=lambda item: rng.normal() - true_score[item])
            for bundle in bundles[is_active]
        ]
        history.append(jaxrank.Rankings(orders, grader=graders))

        fit = jaxrank.fit(history, items=STUDENTS, init=previous_fit)
        fit.save(fit_path)
        taus.append(kendall_tau(fit.score, [true_score[item] for item in fit.items]))
    return history, taus


def run_courses(output_directory, course_count=3):
    run = partial(run_course, output_directory=output_directory)
    with ThreadPoolExecutor(course_count) as executor:
        return list(executor.map(run, range(course_count)))


if __name__ == "__main__":
    with TemporaryDirectory() as directory:
        for course_index, (_, taus) in enumerate(run_courses(directory)):
            print(f"course {course_index}: τ after each round is {np.round(taus, 3)}")
