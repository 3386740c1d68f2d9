"""A simulated class that marks out of 100."""

import numpy as np

STUDENT_COUNT = 40


def sample_marks(seed, size=5):
    """Return the columns of a class that averages 70. The first `size` rows are by grader 0."""
    rng = np.random.default_rng(seed)
    grader = np.arange(STUDENT_COUNT).repeat(size)
    item = (grader + np.tile(np.arange(1, 3 * size, 3), STUDENT_COUNT)) % STUDENT_COUNT
    value = rng.normal(70, 10, STUDENT_COUNT)
    value[item[:size]] = np.linspace(55, 85, size)
    mark = value[item] + rng.normal(0, 3, STUDENT_COUNT)[grader] + rng.normal(0, 4, len(item))
    return item, mark.round().clip(0, 100), grader
