from unittest import mock

import jax
import numpy as np
import pytest

import jaxrank
from jaxrank import Comparisons, DataError
from jaxrank.core import pipeline
from jaxrank.fitting import api, execution
from tests.reference.btl import sample_rbtl_class


def test_classes_in_one_bucket_run_as_a_batch_and_match_separate_fits(monkeypatch):
    classes = {size: Comparisons(*sample_rbtl_class(size, size, 3)[0]) for size in (30, 35, 40, 60)}
    run_batch, run_job = mock.Mock(wraps=execution._run_batch), mock.Mock(wraps=api.run_job)
    monkeypatch.setattr(execution, "_run_batch", run_batch)
    monkeypatch.setattr(api, "run_job", run_job)
    fits = jaxrank.fit_each(classes, each={35: {"staff": [0]}})
    assert run_batch.call_count == 1
    assert [len(call.args[0].data.graders) for call in run_job.call_args_list] == [60]
    for size, data in classes.items():
        expected = jaxrank.fit(data, staff=[0] if size == 35 else None)
        np.testing.assert_allclose(
            [fits[size].score, fits[size].sd], [expected.score, expected.sd], atol=1e-3
        )


def test_error_names_the_class():
    classes = {"essay 1": Comparisons([1, 2], [2, 1]), "essay 2": Comparisons([1], [2])}
    with pytest.raises(DataError, match="essay 2: with no prior"):
        jaxrank.fit_each(classes, jaxrank.BTL(np.inf))


def test_out_of_memory_error_suggests_fix(monkeypatch):
    def raise_out_of_memory(*arrays, **sizes):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 8 bytes.")

    monkeypatch.setattr(pipeline, "run_method", raise_out_of_memory)
    with pytest.raises(MemoryError, match="JAX_PLATFORMS=cpu"):
        jaxrank.fit(Comparisons([1], [2]))
