import warnings

import chex
import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, stats

import jaxrank
from jaxrank import BayesRank, Comparisons, ConvergenceWarning, DataError, Rankings, Scores
from jaxrank.fitting.sampling import gibbs as host_loop
from jaxrank.fitting.sampling import run_state
from jaxrank.inference.gibbs import Draw
from jaxrank.numerics.chains import diagnose
from tests.reference import gibbs as reference


def fit_gibbs(data, model=None, **options):
    return jaxrank.fit(data, model, method="gibbs", **options)


def fit_short_run(data, model=None, **options):
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return fit_gibbs(data, model, **{"warmup": 20, "draws": 50, **options})


def simulate_rankings(n, variance=1.0, size=2, seed=0):
    """Return rankings and true scores. Each item is in 10 pairs, or in 5 larger bundles."""
    rng = np.random.default_rng(seed)
    truth = np.sqrt(variance) * rng.standard_normal(n)
    bundles = np.concatenate(
        [rng.permutation(n).reshape(-1, size) for _ in range(10 if size == 2 else 5)]
    )
    grader = np.arange(len(bundles)) % n
    utility = (
        truth[bundles]
        + rng.standard_normal(bundles.shape) / np.sqrt(rng.gamma(5, 1 / 5, n))[grader, None]
    )
    return Rankings.from_indices(
        np.take_along_axis(bundles, np.argsort(-utility), 1), grader, n
    ), truth


DATA, _ = simulate_rankings(20)


def test_agrees_with_the_float64_reference_sampler():
    rankings = [(0, [[0], [1, 2], [3]]), (1, [[1], [0], [4]]), (2, [[0, 3], [2]])]
    pairs = [
        (0, 0, 4, False),
        (1, 2, 3, True),
        (2, 3, 1, False),
        (1, 0, 2, False),
        (2, 1, 4, True),
        (0, 5, 6, False),
    ]
    alpha, beta = BayesRank().compute_noise_prior(np.array([False, False, True]))
    alpha, beta = np.float64(alpha), np.float64(beta)
    expected = reference.sample_posterior(rankings, pairs, 7, alpha, beta, chains=1500, sweeps=500)
    grader, first, second, tie = zip(*pairs, strict=True)
    orders = [[set(group) for group in groups] for _, groups in rankings]
    data = [Rankings(orders, [0, 1, 2]), Comparisons(first, second, grader, tie=tie)]
    result = fit_gibbs(data, staff=[2], draws=5000, keep_draws=True)

    assert result.items.tolist() == list(range(7))
    for name, values in expected.items():
        actual = result.draws[name][:, ::10].reshape(-1, *values.shape[1:])
        assert np.min(stats.ks_2samp(actual, values).pvalue) > 3e-4, name
    draws = {name: values.astype(float) for name, values in result.draws.items()}
    np.testing.assert_allclose(result.score, draws["score"].mean((0, 1)), atol=1e-5)
    np.testing.assert_allclose(result.sd, draws["score"].std((0, 1)), rtol=1e-4)
    np.testing.assert_allclose(result.reliability, draws["reliability"].mean((0, 1)), rtol=1e-4)
    assert result.params == pytest.approx(
        {"prior_sd": draws["prior_sd"].mean(), "tie": draws["tie"].mean(), "alpha": 5, "beta": 5},
        rel=1e-4,
    )


@pytest.mark.parametrize("prior_sd", [1e-4, 0.5, 1e6])
def test_two_items_match_the_integral(prior_sd):
    model = BayesRank(prior_sd=prior_sd, alpha=2, beta=8)
    result = fit_gibbs(Comparisons(["a", "b"], ["b", "a"], weight=[7, 3]), model, draws=5000)
    difference = np.linspace(-12, 12, 4001) * min(prior_sd, 1)
    density = (
        stats.norm.pdf(difference, 0, prior_sd * 2**0.5) * stats.norm.cdf(difference / 8**0.5) ** 7
    )
    density *= stats.norm.sf(difference / 8**0.5) ** 3
    mean, square = (
        integrate.trapezoid(density * difference**power) / integrate.trapezoid(density)
        for power in (1, 2)
    )
    sd = np.sqrt(square - mean**2)
    assert result.score[0] - result.score[1] == pytest.approx(mean, abs=0.03 * sd)
    assert 2 * result.sd[0] == pytest.approx(sd, rel=0.04)


def test_extremely_improbable_comparison_gives_finite_draws():
    model, winner, loser = BayesRank(prior_sd=300), [*range(40), 40], [*range(1, 41), 0]
    separated = fit_short_run(Comparisons(winner[:-1], loser[:-1]), model, warmup=1000)
    assert np.ptp(separated.score) > 100
    data = Comparisons(winner, loser, weight=[3] * 40 + [1])
    contradicted = fit_short_run(data, model, init=separated, warmup=0, draws=500, keep_draws=True)
    assert np.isfinite(contradicted.draws["score"]).all()
    assert np.ptp(contradicted.score) < np.ptp(separated.score) / 2


def test_default_run_continues_until_convergence_and_reports_progress():
    reports = []
    result = fit_gibbs(
        simulate_rankings(20, variance=10)[0],
        keep_draws=True,
        progress=lambda *report: reports.append(report),
    )
    assert result.converged
    assert result.diagnostics["draws"] == result.draws["score"].shape[1] > 1000
    mixing = diagnose(result.draws["score"])
    assert mixing.r_hat.max() <= 1.02
    assert min(mixing.ess_bulk.min(), mixing.ess_tail.min()) >= 400
    done = [report[1] for report in reports]
    assert done == sorted(set(done))
    assert reports[-1][1] == reports[-1][2]


def test_fixed_short_run_has_the_requested_length_and_warns():
    with pytest.warns(ConvergenceWarning, match="more draws"):
        result = fit_gibbs(DATA, chains=3, warmup=7, draws=33, keep_draws=True)
    assert not result.converged
    assert result.draws["score"].shape == (3, 33, 20)
    np.testing.assert_allclose(result.draws["score"].mean(2), 0, atol=1e-5)
    longer = fit_short_run(DATA, chains=3, warmup=0, draws=40, keep_draws=True)
    np.testing.assert_array_equal(longer.draws["score"][:, 7:], result.draws["score"])


def test_nonconverging_run_stops_once_the_draw_limit_is_out_of_reach():
    with pytest.warns(ConvergenceWarning):
        result = fit_gibbs(
            DATA, BayesRank(alpha=1e-4, beta=1e-4), chains=1, keep_draws=True, memory=1500 * 4 * 42
        )
    assert result.diagnostics["draws"] < 1500
    assert np.isfinite(result.draws["score"]).all()


def test_seed_determines_the_result():
    np.testing.assert_array_equal(fit_short_run(DATA).score, fit_short_run(DATA).score)
    assert not np.array_equal(fit_short_run(DATA).score, fit_short_run(DATA, seed=1).score)


def test_other_sizes_priors_and_options_do_not_retrace(monkeypatch):
    chex.clear_trace_counter()
    for name, static in (
        ("_create_posterior", ()),
        ("_init_batch", ()),
        ("_sample_batch", "row_count"),
    ):
        counted = chex.assert_max_traces(getattr(host_loop, name).__wrapped__, n=1)
        monkeypatch.setattr(host_loop, name, jax.jit(counted, static_argnames=static))
    fit_short_run(DATA, chains=1)
    data, model = simulate_rankings(22)[0], BayesRank(alpha=3, beta=2)
    fit_short_run(data, model, chains=3, draws=77, seed=5, keep_draws=True)


def test_vmapped_batch_matches_threaded_chains(monkeypatch):
    threaded = fit_short_run(DATA, warmup=0, draws=3, keep_draws=True)
    monkeypatch.setattr(host_loop, "_is_on_cpu", lambda posterior: False)
    batched = fit_short_run(DATA, warmup=0, draws=3, keep_draws=True)
    np.testing.assert_allclose(batched.draws["score"], threaded.draws["score"], atol=1e-3)


def test_a_weight_repeats_a_ranking():
    weighted = fit_short_run(Rankings([[0, 1], [1, 2]], ["g", "h"], weight=[3, 1]))
    repeated = fit_short_run(Rankings([[0, 1]] * 3 + [[1, 2]], ["g"] * 3 + ["h"]))
    np.testing.assert_array_equal(weighted.score, repeated.score)


def test_items_and_graders_without_judgements_keep_the_prior_and_change_nothing():
    extended = Rankings.from_flat(DATA.item, DATA.length, DATA.grader, 100, n_graders=90)
    result, baseline = fit_gibbs(extended, draws=3000, keep_draws=True), fit_gibbs(DATA, draws=3000)
    np.testing.assert_array_equal(result.score[:20], baseline.score)
    assert result.params == baseline.params
    assert not result.score[20:].any()
    np.testing.assert_allclose(result.sd[20:], result.params["prior_sd"], rtol=1e-6)
    np.testing.assert_allclose(result.reliability[20:], 1, rtol=1e-6)
    assert np.std(
        result.draws["score"][..., 20:] / result.draws["prior_sd"][..., None]
    ) == pytest.approx(1, abs=0.01)
    assert np.var(result.draws["reliability"][..., 20:]) == pytest.approx(1 / 5, abs=0.01)


def test_warm_start_is_aligned_by_label():
    data, _ = simulate_rankings(20, variance=25)
    earlier = fit_gibbs(data)
    reordered = Rankings.from_flat(19 - data.item, data.length, data.grader).with_labels(
        np.arange(20)[::-1]
    )
    cold, warm = (
        fit_short_run(reordered, warmup=0, draws=2, init=init).score[::-1]
        for init in (None, earlier)
    )
    assert np.std(warm - earlier.score) < np.std(cold - earlier.score) / 2
    other_model = jaxrank.fit(data, jaxrank.BTL(prior_sd=1.0), "map")
    np.testing.assert_allclose(
        fit_gibbs(data, init=other_model).score, earlier.score, atol=0.3 * earlier.sd.max()
    )


def test_memory_limits_only_the_stored_draws():
    large, small, minimal = (
        fit_gibbs(DATA, draws=3000, memory=memory) for memory in (2**29, 50_000, 10_000)
    )
    assert 300 <= len(small.spread.draws) <= 50_000 / 80 < len(large.spread.draws) <= 4000
    assert minimal.spread.draws is None
    for result in small, minimal:
        np.testing.assert_allclose(result.score, large.score, atol=1e-5)
        assert result.diagnostics == pytest.approx(large.diagnostics, rel=1e-3)


@given(st.integers(1, 20), st.lists(st.integers(1, 70), min_size=1, max_size=8))
def test_thinning_keeps_evenly_spaced_draws_and_fills_half_the_capacity(capacity, chunk_sizes):
    buffer, total = run_state.ThinningBuffer(capacity), 0
    for size in chunk_sizes:
        buffer.append(Draw(np.arange(total, total + size)[:, None]), total)
        total += size
    retained = buffer.get_draws(total).score[0]
    assert min(total, capacity / 2) <= len(retained) <= capacity
    np.testing.assert_array_equal(
        retained, np.arange(0, total, retained[1] if len(retained) > 1 else total)
    )


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (
            Comparisons([0], [1], weight=[0.3]),
            {},
            r'whole-number weights, not 0\.3: use method="ep"',
        ),
        (Rankings([[0, 1, 2]], weight=[1e8]), {}, r'its limit.*method="ep"'),
        (Scores([0, 1], [3, 4], ["g", "g"]), {}, r'not marks: use method="ep"'),
        (DATA, {"keep_draws": True, "draws": 10**9}, "raise memory"),
        (DATA, {"chains": 0}, "chains must be a whole number"),
        (DATA, {"chains": None}, "chains must be a whole number"),
        (DATA, {"draws": 1.5}, "draws must be a whole number"),
        (DATA, {"warmup": -1}, "warmup must be a whole number"),
    ],
)
def test_error_message_suggests_fix(data, options, message):
    with pytest.raises(DataError, match=message):
        fit_gibbs(data, **options)


@pytest.mark.parametrize(
    ("stop_after", "options"), [(1, {}), (3, {"keep_draws": True}), (6, {}), (6, {"memory": 0})]
)
def test_an_interrupted_run_resumes_with_the_same_draws(tmp_path, monkeypatch, stop_after, options):
    monkeypatch.setattr(run_state, "CHECKPOINT_INTERVAL_SECONDS", 0)
    data, file, before, after = simulate_rankings(20, variance=10)[0], tmp_path / "run", [], []

    def raise_interrupt(stage, done, planned):
        before.append(done)
        if len(before) == stop_after:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fit_gibbs(data, checkpoint=file, progress=raise_interrupt, **options)
    resumed = fit_gibbs(
        data, checkpoint=file, progress=lambda stage, done, planned: after.append(done), **options
    )
    assert after[0] > before[-1]
    uninterrupted = fit_gibbs(data, **options)
    for result in (
        resumed,
        fit_gibbs(
            data, checkpoint=file, progress=lambda *_: pytest.fail("sampled again"), **options
        ),
    ):
        np.testing.assert_equal(
            (
                result.score,
                result.reliability,
                result.spread._asdict(),
                getattr(result, "draws", None),
                result.diagnostics,
            ),
            (
                uninterrupted.score,
                uninterrupted.reliability,
                uninterrupted.spread._asdict(),
                getattr(uninterrupted, "draws", None),
                uninterrupted.diagnostics,
            ),
        )
    assert list(tmp_path.iterdir()) == [file]


def test_a_checkpoint_never_resumes_or_overwrites_anything_else(tmp_path):
    file, notes = tmp_path / "run.npz", tmp_path / "notes.txt"
    notes.write_text("keep me")
    fit_short_run(DATA, checkpoint=file)
    saved = file.read_bytes()
    for data, changes in [
        (simulate_rankings(20, seed=1)[0], {}),
        (DATA, {"seed": 1}),
        (DATA, {"model": BayesRank(beta=2)}),
    ]:
        with pytest.raises(DataError, match="other data, options or seed"):
            fit_short_run(data, checkpoint=file, **changes)
    with pytest.raises(DataError, match="not a checkpoint"):
        fit_short_run(DATA, checkpoint=notes)
    with pytest.raises(DataError, match="does not exist"):
        fit_short_run(DATA, checkpoint=tmp_path / "missing" / "run.npz")
    assert (file.read_bytes(), notes.read_text()) == (saved, "keep me")


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ({}, r"\(0\.1\.0, checkpoint layout 1;"),
        ({"version": "99.0", "layout": run_state.CHECKPOINT_LAYOUT}, r"\(99\.0,"),
        ({"version": jaxrank.__version__, "layout": 99}, "layout 99;"),
    ],
)
def test_checkpoint_of_another_version_is_rejected_and_left_intact(tmp_path, header, message):
    file = tmp_path / "run.npz"
    fit_short_run(DATA, checkpoint=file)
    with np.load(file) as saved:
        arrays = dict(saved)
    assert arrays.pop("version") == jaxrank.__version__
    assert arrays.pop("layout") == run_state.CHECKPOINT_LAYOUT
    np.savez(file, **arrays, **header)
    content = file.read_bytes()
    with pytest.raises(DataError, match=f"another version of jaxrank.*{message}"):
        fit_short_run(DATA, checkpoint=file)
    assert file.read_bytes() == content


def test_ranks_real_calculus_scripts_like_the_experts(real_data):
    directory = real_data / "jones-alcock-calculus"
    result = fit_gibbs(jaxrank.read(directory / "comparisons.csv"))
    truth = pd.read_csv(directory / "truth.csv", dtype={"item": str}).set_index("item").truth
    assert stats.kendalltau(result.score, truth[result.items.astype(str)])[0] >= 0.52


@pytest.mark.slow
@pytest.mark.parametrize(
    "file",
    [
        "baseball-1987/comparisons.csv",
        "davidson-pudding/comparisons.csv",
        "nascar-2002/rankings.csv",
        "judgement-studies/Bisson2019/comparisons.csv",
    ],
)
def test_mixes_on_real_data(real_data, file):
    result = fit_gibbs(jaxrank.read(real_data / file))
    assert result.converged
    assert result.diagnostics["draws"] < 10_000


@pytest.mark.slow
@pytest.mark.parametrize("variance", [10, 0.7])
def test_default_rank_intervals_cover(variance):
    covered = []
    for seed in range(30):
        data, truth = simulate_rankings(100, variance, size=5, seed=seed)
        low, high = fit_gibbs(data).rank_interval(0.9)
        rank = stats.rankdata(-truth)
        covered.append(np.mean((low <= rank) & (rank <= high)))
    assert 0.87 <= np.mean(covered) <= 0.94
