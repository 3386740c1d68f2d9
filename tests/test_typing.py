"""`mypy --strict` accepts correct calls of the public API and reports common mistakes."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

# A comment gives the error code that its line must produce. Other lines must produce none.
SCRIPT = """\
import numpy as np

import jaxrank
from jaxrank.arrays import Estimate, Gibbs, Pairs, fit_arrays

data = jaxrank.Comparisons(["a", "b"], ["b", "c"])
fit: jaxrank.Fit = jaxrank.fit(data, jaxrank.BTL(prior_sd=1.0), method="map")
low, high = fit.rank_interval(0.9)
best_score: float = float(fit.score.max())
jaxrank.fit(jaxrank.read("reviews.csv"), method=Gibbs(draws=500)).save("fit.npz")
jaxrank.evaluation.kendall_tau(fit.score, fit.score)
jaxrank.sweep(30, model=jaxrank.BTL(), trials=10)
pairs = Pairs(np.array([0, 1]), np.array([1, 2]))
estimate: Estimate = fit_arrays(jaxrank.BayesRank(), pairs, 3)
estimate.rank_low.min()

jaxrank.fitt(data)  # attr-defined
jaxrank.fit(data).scroe  # attr-defined
fit_arrays(jaxrank.BTL(), pairs, 3).rank_lo  # attr-defined
jaxrank.fit(data, method="gibs")  # arg-type
jaxrank.sweep("thirty")  # arg-type
"""


@pytest.mark.slow
def test_mypy_reports_exactly_the_mistakes(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    process = subprocess.run(
        [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", "script.py"],
        cwd=tmp_path,
        env=os.environ | {"MYPYPATH": str(Path(__file__).parents[1])},
        capture_output=True,
        text=True,
    )
    errors = re.findall(r"^script\.py:(\d+): error: .*\[([\w-]+)\]$", process.stdout, re.MULTILINE)
    expected = {
        (str(line_number), line.partition("# ")[2])
        for line_number, line in enumerate(SCRIPT.splitlines(), start=1)
        if "# " in line
    }
    assert set(errors) == expected, process.stdout + process.stderr
