"""A method that fails says so, and suggests options that the caller has."""

import re
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
import pytest

import jaxrank
from jaxrank import BayesRank, Comparisons, ConvergenceWarning, Scores
from jaxrank.arrays import Pairs, fit_arrays
from jaxrank.cli import run
from jaxrank.core.ties import average_close_scores
from jaxrank.inference.ep import Prior, expectation_propagation
from jaxrank.models.pairwise import PairwiseModel

WINNER, LOSER = np.array([0, 0, 1, 2, 3]), np.array([1, 2, 2, 3, 1])


@dataclass(frozen=True)
class UndefinedModel(PairwiseModel):
    def log_win(self, gap, skill):
        return jnp.sqrt(gap - 100)


def test_a_nan_prior_sd_merges_no_scores():
    score = jnp.array([1.0, 0.0, -1.0])
    np.testing.assert_array_equal(average_close_scores(score, jnp.ones(3, bool), jnp.nan), score)


def test_nan_sites_give_nan_means():
    prior = Prior(learn_sd=False, anonymous_noise=np.nan)
    posterior = expectation_propagation([Pairs(WINNER, LOSER)], 4, 0, prior)
    assert not posterior.converged
    assert np.isnan(posterior.mean).all()


def test_an_undefined_likelihood_is_an_error_and_not_the_initial_scores():
    estimate = fit_arrays(UndefinedModel(1.0), Pairs(WINNER, LOSER), 4)
    assert not estimate.converged
    assert np.isnan(estimate.score).all()
    with pytest.raises(FloatingPointError, match=r"non-finite.* Try model=BayesRank\(\)$"):
        jaxrank.fit(Comparisons(WINNER, LOSER), UndefinedModel(1.0))


@pytest.mark.parametrize(
    ("data", "prior_sd", "expected"),
    [
        (Comparisons(WINNER, LOSER), None, 'prior_sd=1 or method="gibbs"'),
        (Comparisons(WINNER, LOSER), 0.5, 'method="gibbs"'),
        (Comparisons(WINNER, LOSER, weight=[0.3] * 5), 5.0, "prior_sd=1"),
        (Scores(WINNER, LOSER), None, "prior_sd=1"),
    ],
)
def test_suggestions_suit_the_data_and_the_model(data, prior_sd, expected):
    with pytest.warns(ConvergenceWarning, match=f"Try max_steps=2000 or {expected}$"):
        jaxrank.fit(data, BayesRank(prior_sd), max_steps=1)


@pytest.mark.parametrize(
    "options", [["--max-steps", "1"], ["--method", "gibbs", "--draws", "20"]], ids=" ".join
)
def test_the_command_line_accepts_each_of_its_suggestions(options, tmp_path, capsys):
    path = tmp_path / "pairs.csv"
    path.write_text("winner,loser\n" + "".join(map("{},{}\n".format, WINNER, LOSER)))

    def run_fit(arguments):
        with pytest.raises(SystemExit) as exit_info:
            run(["fit", str(path), *arguments])
        return exit_info.value.code, capsys.readouterr().err

    status, notes = run_fit(options)
    assert status == 3
    assert "=" not in notes
    for suggestion in re.search(r"Try (.*)\.", notes)[1].split(" or "):
        name, value = suggestion.split()
        # A suggestion replaces the earlier value, since a repeated option is a usage error.
        kept = {} if name == "--method" else dict(zip(options[::2], options[1::2], strict=True))
        status, errors = run_fit(list(map("=".join, (kept | {name: value}).items())))
        assert status in (0, 3), errors
