"""`estimators`, `keep`, paired comparisons and regenerated trials."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import rankdata, ttest_rel

import jaxrank
from jaxrank import BTL, DataError, sweep
from jaxrank.arrays import Orders, Summary
from jaxrank.simulation import Estimator, Truth, create_judgements
from jaxrank.simulation.gibbs import find_slowest_variables

MODEL = BTL(prior_sd=3.0)


def count_first_choices(judgements, n_items):
    return jnp.zeros(n_items).at[judgements.item[:, 0]].add(judgements.weight)


def count_first_choices_on_host(judgements, n_items):
    return np.bincount(judgements.item[:, 0], minlength=n_items)


def fit_on_host(judgements, n_items, n_graders):
    return jaxrank.fit(create_judgements(judgements, n_items, n_graders), MODEL)


def summarize_counts(judgements, n_items, sd):
    return Summary(count_first_choices(judgements, n_items), True, jnp.full(n_items, sd))


@pytest.fixture(scope="module")
def result():
    estimators = {
        "btl": MODEL,
        "one step": Estimator(MODEL, "map", level=0.5, max_steps=2),
        "fit": fit_on_host,
        "counts": count_first_choices,
        "host counts": count_first_choices_on_host,
        "with sds": Estimator(summarize_counts, sd=100.0),
    }
    keep = ["score", "true_score", "rank_low", "rank_high", "params"]
    return sweep(
        23, size=3, reviews=[2, 3], truth=MODEL, estimators=estimators, keep=keep, trials=6
    )


def test_estimators_use_their_options(result):
    table = result.table.query("reviews == 3").set_index("estimator")
    assert table["method"]["one step"] == "map(max_steps=2, level=0.5)"
    assert table["converged"][["btl", "one step"]].tolist() == [1, 0]
    assert table["coverage"]["one step"] < table["coverage"]["btl"]
    assert np.isnan(table["coverage"]["counts"])
    assert table["coverage"]["with sds"] > 0.8


def test_functions_give_the_same_results_compiled_and_on_the_host(result):
    for reviews in 2, 3:
        for first, second in ("btl", "fit"), ("counts", "host counts"):
            scores = [
                result.get_kept("score", estimator=x, reviews=reviews) for x in (first, second)
            ]
            np.testing.assert_allclose(*scores, atol=1e-3)


def test_coverage_follows_from_the_kept_arrays(result):
    names = "true_score", "rank_low", "rank_high", "coverage"
    true_score, low, high, coverage = (result.get_kept(name, 0) for name in names)
    true_rank = rankdata(-true_score, axis=1)
    np.testing.assert_allclose(coverage, ((low <= true_rank) & (true_rank <= high)).mean(1), 1e-6)
    np.testing.assert_array_equal(np.stack(result.trials["true_score"][:6]), true_score)
    assert result.trials["params.prior_sd"][0] == 3


@pytest.mark.parametrize(
    ("arguments", "keywords", "column", "value"),
    [(["counts"], {}, "estimator", "counts"), ([], {"reviews": 2}, "reviews", 2)],
)
def test_comparison_equals_a_paired_t_test(result, arguments, keywords, column, value):
    comparison = result.compare(*arguments, **keywords)
    assert comparison.index.tolist() == result.table.query(f"{column} != @value").index.tolist()
    for row in comparison.query("estimator != 'host counts'").itertuples():
        selection = {"estimator": row.estimator, "reviews": row.reviews, column: value}
        own, baseline = result.get_kept("rmse", row.Index), result.get_kept("rmse", **selection)
        assert row.rmse == pytest.approx(own.mean() - baseline.mean())
        if row.rmse_se:
            assert row.rmse / row.rmse_se == pytest.approx(ttest_rel(own, baseline).statistic)


def test_regenerated_trial_is_the_one_that_was_fitted(result):
    simulated = result.regenerate(4, reviews=2)
    selection = {"estimator": "btl", "reviews": 2}
    np.testing.assert_array_equal(simulated.score, result.get_kept("true_score", **selection)[4])
    expected = result.get_kept("score", **selection)[4]
    np.testing.assert_allclose(jaxrank.fit(simulated.data, MODEL).score, expected, atol=1e-3)


def test_plot_has_a_panel_per_metric_and_categories_on_the_x_axis(result):
    tau_axes, coverage_axes = result.plot("estimator", ["tau", "coverage"]).axes
    assert [text.get_text() for text in tau_axes.get_legend().texts] == ["reviews 2", "reviews 3"]
    assert coverage_axes.get_xticklabels()[1].get_text() == "one step"
    line, _, (bars,) = tau_axes.containers[0]
    table = result.table.query("reviews == 2").sort_values("estimator")
    np.testing.assert_allclose(line.get_ydata().astype(float), table["tau"])
    np.testing.assert_allclose(np.ptp(bars.get_segments(), 1)[:, 1], 2 * table["tau_se"])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda result: result.compare("ep"), "0 of the columns"),
        (lambda result: result.compare(students=23), "nothing to compare"),
        (lambda result: result.regenerate(0), "all match"),
        (lambda result: result.regenerate(6, 0), "trial must be at most 5"),
        (lambda result: result.get_kept("sd", 0), "was not kept"),
        (lambda result: result.get_kept("score", reviews=9), "choose from"),
        (lambda result: Estimator(MODEL, "map", draws=5), "no option 'draws'"),
        (lambda result: Estimator(BTL), "instance of Model or a function"),
        (lambda result: sweep(23, size=3, truth=MODEL, estimators=[lambda x, n: 1.0]), "shape"),
    ],
)
def test_invalid_requests_raise_data_error(result, call, message):
    with pytest.raises(DataError, match=message):
        call(result)


def test_gibbs_screen_finds_a_stuck_mean_and_a_stuck_variance():
    series = np.random.default_rng(0).standard_normal((4, 210, 30), np.float32)
    series[0, :, 7] += 1
    series[0, :, 19] *= 3
    assert jax.jit(find_slowest_variables)(series).tolist() == [7, 19]


class TwoCriteria:
    """The second criterion reverses the first, so its weight decides the sign of τ."""

    def sample_truth(self, key, n_items, n_graders):
        return Truth(jax.random.normal(key, (n_items,)))

    def sample_judgements(self, key, truth, bundles, grader):
        utility = jnp.stack([truth.score[bundles], -truth.score[bundles]], 1)
        order = jnp.argsort(-utility - 0.5 * jax.random.normal(key, utility.shape))
        item = jnp.take_along_axis(bundles[:, None], order, axis=2)
        return Orders(item, criterion=jnp.tile(jnp.arange(2), len(item)))


def test_criterion_weights_reach_the_fit():
    estimator = Estimator(MODEL, criterion_weights=[1, 3])
    options = {"truth": TwoCriteria(), "metrics": {"coverage": None}, "keep": "score", "trials": 2}
    result = sweep(23, size=3, estimators=[estimator], **options)
    fit = jaxrank.fit(result.regenerate(1).data, MODEL, criterion_weights={0: 1, 1: 3})
    np.testing.assert_allclose(result.get_kept("score")[1], fit.score, atol=0.01)
    assert result.table["tau"][0] < 0


@pytest.mark.slow
def test_item_covariates_and_anchors_may_depend_on_the_truth():
    inputs = {
        "item_covariates": lambda truth: truth.score[:, None] > 0,
        "anchors": lambda truth: jnp.where(jnp.arange(23) < 2, truth.score, jnp.nan),
    }
    # A flat prior runs `fit` on the host.
    estimators = [Estimator(BTL(1.0), **inputs), Estimator(BTL(np.inf), anchors=inputs["anchors"])]
    options = {
        "metrics": {"coverage": None},
        "keep": ["score", "true_score", "coefficients"],
        "trials": 2,
    }
    result = sweep(23, size=3, reviews=24, truth=BTL(0.7), estimators=estimators, **options)
    for trial in result.trials.itertuples():
        np.testing.assert_allclose(trial.score[:2], trial.true_score[:2], atol=1e-4)
    assert (result.get_kept("coefficients", 0) > 0).all()
