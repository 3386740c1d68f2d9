"""What a long-running service needs: updates, empty classes, logs, progress and buffers."""

import io
import logging
import pickle
import uuid

import numpy as np
import pandas as pd
import pytest

import jaxrank
from jaxrank import BTL, Comparisons, DataError, Fit, Rankings, Scores
from jaxrank.models import MODELS

MODEL = BTL(1.0)
DATA = Comparisons(["1", "1", "2"], ["2", "3", "3"])


@pytest.mark.parametrize("model", [MODEL, jaxrank.BayesRank()], ids=repr)
def test_update_equals_a_full_refit(model):
    orders = np.random.default_rng(0).random((60, 30)).argsort(1)[:, :5]
    first = Rankings(orders, np.arange(60) + 100)
    resubmitted = Rankings(orders[:1, ::-1], [100])
    late = Rankings([[30, 1, 2, 3, 4]], [160])
    earlier = jaxrank.fit(first, model, items=[31])
    updated = earlier.update(resubmitted).update(late)
    expected = jaxrank.fit([first, resubmitted, late], model, items=[31])
    assert (len(earlier.items), updated.notes) == (31, expected.notes)
    np.testing.assert_array_equal(updated.judgements, expected.judgements)
    assert np.abs((updated.score - expected.score) / expected.sd).max() < 0.02
    np.testing.assert_allclose(updated.sd, expected.sd, rtol=0.01)


def test_update_of_an_unpickled_fit_raises():
    with pytest.raises(DataError, match="update needs the judgements"):
        pickle.loads(pickle.dumps(jaxrank.fit(DATA, MODEL))).update(DATA)


@pytest.mark.parametrize("model_class", MODELS.values())
def test_roster_without_reviews_gives_an_unranked_table(model_class):
    table = jaxrank.fit([], model_class(), items=["b", "a"]).to_pandas()
    assert (table["item"].tolist(), table.judgements.tolist()) == (["a", "b"], [0, 0])
    assert table[["rank", "score", "sd", "rank_low"]].isna().all(axis=None)


@pytest.mark.parametrize(
    "build",
    [
        lambda items: Comparisons([], [], [], items=items, covariates={"length": []}),
        lambda items: Rankings([], [], items=items),
        lambda items: Scores([], [], items=items),
    ],
)
def test_empty_judgements_can_be_saved_and_updated(build):
    fit = jaxrank.fit(build([1, 2, 3, 4]), MODEL)
    assert fit.notes[-1].startswith("No rank for 4 items")
    fit.save(io.BytesIO())
    np.testing.assert_array_equal(fit.update(DATA).rank, [1, 2, 3, np.nan])


def test_integer_ids_match_their_text():
    frame = pd.DataFrame({"winner": [1, 1, 2], "loser": [2, 3, 3]})
    fit = jaxrank.fit(jaxrank.read(frame), MODEL, items=[1, 2, 3])
    assert fit.rank.tolist() == [1, 2, 3]
    assert fit.difference(1, 3) == fit.difference("1", "3")
    data = Comparisons(frame.winner, frame.loser, items=["1", "4", "02"])
    assert data.items.tolist() == ["02", 1, 2, 3, 4]


def test_uuid_labels_round_trip_through_a_buffer():
    first, second, grader = (uuid.UUID(int=index) for index in range(3))
    fit, buffer = jaxrank.fit(Comparisons([first], [(second, 1)], [grader]), MODEL), io.BytesIO()
    fit.save(buffer)
    buffer.seek(0)
    loaded = Fit.load(buffer)
    assert (loaded.items.tolist(), loaded.graders.tolist()) == (fit.items.tolist(), [grader])
    with pytest.raises(DataError, match="the buffer is not a saved fit"):
        Fit.load(io.BytesIO(b"item,rank"))


@pytest.mark.parametrize("model", [MODEL, jaxrank.RankAverage()], ids=repr)
def test_fit_reports_progress_and_logs(model, caplog):
    calls = []
    with caplog.at_level(logging.INFO, "jaxrank"):
        fit = jaxrank.fit(DATA, model, progress=lambda *arguments: calls.append(arguments))
    assert calls == [("fitting", 0, 1), ("fitting", 1, 1)]
    assert repr(fit) in caplog.text
    assert not logging.getLogger("jaxrank").handlers
