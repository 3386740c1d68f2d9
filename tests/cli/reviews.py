"""A class of 30 whose students each rank five items."""

import csv
from pathlib import Path

import numpy as np

UNUSUAL_LABELS = ["=1+1", "<b>x</b>", "[red]", "$x$", "../up", "\x1b[2J", "007", "7"]
STUDENTS = [*UNUSUAL_LABELS, *(f"s{number:02}" for number in range(22))]
TRUTH = dict(zip(STUDENTS, np.linspace(3, -3, 30), strict=True))


def write_csv(name, *rows):
    with Path(name).open("w", newline="", encoding="utf-8") as stream:
        csv.writer(stream).writerows(rows)


def generate_reviews(sign=1):
    rng = np.random.default_rng(0)
    for grader in range(30):
        bundle = [STUDENTS[(grader + step) % 30] for step in (1, 3, 7, 12, 20)]
        for rank, item in enumerate(
            sorted(bundle, key=lambda item: rng.normal(-sign * TRUTH[item], 0.5)), start=1
        ):
            yield f"grader-{grader}", item, rank, f"note {grader} on piece {STUDENTS.index(item)}."


def read_csv(name):
    return list(csv.DictReader(Path(name).read_text("utf-8").splitlines()))
