"""Every entry point sees the same judgements, without self-assessments and resubmissions."""

import numpy as np
import pandas as pd
import pytest

import jaxrank
from jaxrank import Rankings, Scores, evaluation
from jaxrank.fitting.api import create_job
from jaxrank.models import MODELS
from jaxrank.report import write_feedback

SELF_MARKS = Scores(
    np.repeat(["s1", "s2", "s3", "s4"], 3),
    [10, 5, 5, 6, 6, 6, 8, 8, 8, 3, 3, 3],
    ["s1", "s2", "s3", "s2", "s1", "s3", "s1", "s2", "s4", "s1", "s2", "s3"],
)


def create_class():
    """Return clean rankings, and the same after earlier submissions and with own items first."""
    grader = np.arange(12)
    orders = np.sort((grader[:, None] + [1, 3, 7]) % 12)
    with_own = np.column_stack([grader, orders])
    given = Rankings(np.concatenate([with_own[:3, ::-1], with_own]), np.append(grader[:3], grader))
    return Rankings(orders, grader), given


@pytest.mark.parametrize("authors", ["same", None])
def test_own_mark_does_not_count(authors):
    fit = jaxrank.fit(SELF_MARKS, authors=authors)
    assert fit.items[fit.order].tolist() == ["s3", "s2", "s1", "s4"]
    assert fit.judgements.tolist() == [2, 2, 3, 3]
    assert any("Left out 2 self-assessments" in note for note in fit.notes)


@pytest.mark.parametrize("model", MODELS.values())
def test_every_model_gets_the_screened_rows(model):
    clean, given = create_class()
    job = create_job(given, model(), "auto", authors="same")
    np.testing.assert_equal(job.data.canonical.rankings.item, clean.canonical.item)
    assert sum(note.startswith("Left out") for note in job.notes) == 2


def test_evaluation_and_feedback_use_the_authors_of_the_fit(tmp_path):
    clean, given = create_class()
    model = jaxrank.RankAverage()
    fit = jaxrank.fit(given, model, authors="same")
    errors = [evaluation.prediction_errors(fit, data) for data in (clean, given)]
    np.testing.assert_equal(*errors)
    pd.testing.assert_frame_equal(
        evaluation.cross_validate(given, model, folds=2, authors="same"),
        evaluation.cross_validate(clean, model, folds=2),
    )
    expected = evaluation.split_halves(clean, model, repeats=1)
    assert evaluation.split_halves(given, model, repeats=1, authors="same") == expected
    pages = [
        write_feedback(fit, data, tmp_path, overwrite=True)[0].read_text("utf-8")
        for data in (clean, given)
    ]
    assert pages[0] == pages[1]


def test_simulated_graders_who_mark_an_item_twice_keep_both_marks():
    data = jaxrank.simulate(6, size=3, reviews=9, marking=jaxrank.simulation.Marking()).data
    assert len(create_job(data, None, "auto").data.scores) == len(data) == 54
