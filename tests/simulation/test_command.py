"""The options of `jaxrank sweep` that select truths, methods, metrics and comparisons."""

import io

import pandas as pd
import pytest
from typer.testing import CliRunner

import jaxrank
from jaxrank.cli import app
from jaxrank.cli import sweep as command
from jaxrank.simulation import Bias, Classroom, Misclassification

SMALL_SWEEP = "sweep --students 23 --size 3 --trials 6"


def run_command(line):
    return CliRunner().invoke(app, f"{SMALL_SWEEP} {line}".split(), catch_exceptions=False)


def capture_arguments(monkeypatch, line):
    def raise_arguments(**arguments):
        raise InterruptedError(arguments)

    monkeypatch.setattr(command, "sweep", raise_arguments)
    with pytest.raises(InterruptedError) as error:
        run_command(line)
    return error.value.args[0]


def test_several_models_share_the_truth_that_prior_sd_describes(monkeypatch):
    arguments = capture_arguments(monkeypatch, "--model btl,plackett-luce --prior-sd 2")
    assert arguments["truth"] == [jaxrank.BayesRank(2.0)]
    assert arguments["model"] == [jaxrank.BTL(), jaxrank.PlackettLuce()]


def test_options_select_the_generator_the_method_and_the_metrics(monkeypatch):
    line = "--truth classroom --set sections=1,2 --method gibbs --option draws=50 --metric "
    arguments = capture_arguments(monkeypatch, line + "width,bias=alpha,misclassification=0.1/0.4")
    assert [vars(x) for x in arguments["truth"]] == [vars(Classroom(sections=x)) for x in (1, 2)]
    assert arguments["method"] == jaxrank.arrays.Gibbs(draws=50)
    bands = {"misclassification=0.1/0.4": Misclassification([0.1, 0.4])}
    assert arguments["metrics"] == ["width", {"alpha_bias": Bias("alpha")}, bands]


def test_baseline_prints_paired_differences(tmp_path):
    line = f"--model btl --prior-sd 3 --reviews 2,3 --baseline reviews=2 --out {tmp_path}"
    output = run_command(line).stdout
    assert (tmp_path / "comparison.csv").read_text() == output
    (difference,) = pd.read_csv(io.StringIO(output))["tau"]
    tau = pd.read_csv(tmp_path / "sweep.csv")["tau"]
    assert difference == pytest.approx(tau[1] - tau[0], abs=1e-5)


@pytest.mark.parametrize(
    "line",
    ["--option draws=5", "--metric width=3", "--tau 0.5 --metric width", "--truth marks --set a=1"],
)
def test_invalid_options_exit_with_status_2(line):
    assert run_command(line).exit_code == 2
