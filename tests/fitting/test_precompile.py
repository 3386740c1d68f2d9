"""After `precompile`, classes of any smaller size compile nothing and keep their results."""

import jax
import numpy as np
import pytest

import jaxrank
from jaxrank import BTL, BayesRank, Comparisons, DataError, Rankings
from jaxrank.fitting import capacities
from jaxrank.fitting.precompilation import precompile


@pytest.fixture
def compilations(monkeypatch):
    """Collect the name of each program that is lowered, even if it is then found in a cache."""
    monkeypatch.setattr(capacities, "_CAPACITIES", {})
    names = []

    def record_event(event, duration, **metadata):
        if event == "/jax/core/compile/jaxpr_to_mlir_module_duration":
            names.append(metadata)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    yield names
    jax.monitoring.unregister_event_duration_listener(record_event)


def sample_course(item_count, size, row_count):
    rng = np.random.default_rng(item_count)
    bundles = rng.random((row_count, item_count)).argsort(1)[:, :size]
    utility = rng.normal(size=item_count)[bundles] + rng.normal(size=bundles.shape)
    orders = np.take_along_axis(bundles, (-utility).argsort(1), 1)
    grader = 1000 + np.arange(row_count) % item_count
    if size == 2:
        return Comparisons(*orders.T, grader)
    return Rankings([order[: size - index % 2] for index, order in enumerate(orders)], grader)


@pytest.mark.parametrize(
    "model", [BTL(1.0), pytest.param(BayesRank(), marks=pytest.mark.slow)], ids=["btl", "default"]
)
def test_stream_of_courses_compiles_nothing(model, compilations):
    sizes = (7, 3, 7), (150, 5, 150), (30, 2, 300), (260, 4, 900), (300, 2, 1500), (100, 5, 400)
    courses = [sample_course(*size) for size in sizes]
    expected = jaxrank.fit(courses[1], model).to_pandas()
    precompile(n_items=[300], bundle_sizes=[2, 5], model=model, reviews=15)
    assert compilations
    compilations.clear()
    fits = [jaxrank.fit(course, model) for course in courses]
    fits.append(fits[0].update(Rankings([[1, 2, 50]], [2000])))
    for fit in fits:
        assert fit.converged and fit.notes and len(fit.to_pandas())
        fit.difference(*fit.items[:2])
    assert not compilations
    actual = fits[1].to_pandas().set_index("item").loc[expected["item"]]
    np.testing.assert_allclose(actual[["score", "sd"]], expected[["score", "sd"]], atol=5e-3)


def test_comparisons_with_sides_compile_nothing(compilations):
    pairs, model = sample_course(30, 2, 300), BTL(1.0)
    data = Comparisons(pairs.winner, pairs.loser, pairs.grader, winner_first=np.arange(300) % 3 > 0)
    expected = jaxrank.fit(data, model)
    precompile(n_items=60, bundle_sizes=2, model=model, sides=True)
    compilations.clear()
    actual = jaxrank.fit(data, model)
    assert len(actual.to_pandas()) and len(actual.coefficients)
    assert not compilations
    np.testing.assert_allclose(actual.score, expected.score, atol=5e-3)
    np.testing.assert_allclose(actual.coefficients, expected.coefficients, atol=5e-3)


@pytest.mark.parametrize("options", [{"n_items": []}, {"n_items": 2.5}, {"bundle_sizes": [1]}])
def test_invalid_size_raises(options):
    with pytest.raises(DataError, match=next(iter(options))):
        precompile(**{"n_items": 30} | options)
