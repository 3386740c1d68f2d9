"""The pages in headless Chromium, which `.ci/run` installs."""

import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest

import jaxrank
from jaxrank.report import write_feedback, write_report
from tests.reference.peer_marks import sample_marks

BROWSER = next(filter(None, map(shutil.which, ("chromium", "google-chrome"))), None)
FLAGS = (
    "headless disable-gpu disable-quic no-first-run disable-background-networking "
    "disable-component-update disable-sync enable-logging=stderr dump-dom"
)
SORT_AND_SEARCH = """
const table = document.querySelector(".sortable"), input = document.querySelector("input");
const getVisibleRows = () => [...table.tBodies[0].rows].filter((row) => !row.hidden);
const column = (index) => getVisibleRows().map((row) => row.cells[index].innerText);
table.tHead.rows[0].cells[2].click();
const scores = column(2).map(Number);
input.value = "<B>";
input.dispatchEvent(new Event("input"));
result.sorted = scores.every((score, row) => !row || score >= scores[row - 1]);
result.search = column(0);
"""
SELECT_APPEAL = """
const select = document.querySelector("select");
select.value = "21";
select.dispatchEvent(new Event("change"));
result.appeals = [...document.querySelectorAll(".appeal")]
  .filter((appeal) => appeal.checkVisibility()).map((appeal) => appeal.innerText.split(":")[0]);
"""

pytestmark = pytest.mark.skipif(BROWSER is None, reason="no chromium on PATH")


def run_script(path, width, script=""):
    """Return the object `result` after `script` ran. Any other console message fails the test."""
    probe = f"""<script>addEventListener("load", () => {{
    const root = document.documentElement;
    const result = {{ width: innerWidth, overflows: root.scrollWidth > root.clientWidth }};
    result.plots = [...document.images].filter((image) => image.naturalWidth).length;
    {script}
    console.log(JSON.stringify(result));
    }});</script>"""
    copy = path.with_name("probe.html")
    copy.write_text(path.read_text("utf-8").replace("</body>", f"{probe}</body>"), "utf-8")
    flags = [*FLAGS.split(), f"window-size={width},900", f"user-data-dir={path.parent / 'profile'}"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags.append("no-sandbox")
    command = [BROWSER, *(f"--{flag}" for flag in flags), copy.as_uri()]
    log = subprocess.run(command, capture_output=True, text=True, check=True, timeout=300).stderr
    (message,) = re.findall(r'CONSOLE.*?"(.*)", source', log)
    result = json.loads(message)
    assert (result.pop("width"), result.pop("overflows")) == (width, False)
    return result


@pytest.mark.parametrize(
    ("size", "width"), [(12, 500), (168, 1200), pytest.param(100_000, 500, marks=pytest.mark.slow)]
)
def test_report_sorts_and_searches(size, width, rankings_factory, tmp_path):
    data, path = rankings_factory(size, 1), tmp_path / "report.html"
    write_report(jaxrank.fit(data, method="ep"), data, path)
    assert path.stat().st_size < 600_000
    expected_matches = ["<b>x</b>"] * ("<tr><td>&lt;b&gt;x" in path.read_text("utf-8"))
    expected = {"sorted": True, "search": expected_matches, "plots": 2}
    assert run_script(path, width, SORT_AND_SEARCH) == expected


@pytest.fixture(scope="module")
def marked_pages(tmp_path_factory):
    directory, bands = tmp_path_factory.mktemp("pages"), {"A": 70, "B": 60, "C": 0}
    item, mark, grader = sample_marks(0, size=3)
    staff_marks = jaxrank.Scores(item[:3], mark[:3] - 5, np.full(3, 99))
    data = [jaxrank.Scores(item, mark, grader), staff_marks]
    fit = jaxrank.fit(data, staff=[99])
    write_report(fit, data, directory / "report.html", bands=bands)
    page = write_feedback(fit, data, directory / "pages", bands=bands, comments={21: ["x" * 300]})[
        21
    ]
    return directory / "report.html", page


@pytest.mark.parametrize("width", [500, 1200])
def test_pages_with_marks_fit_the_window(width, marked_pages):
    report, page = marked_pages
    assert run_script(report, width, SELECT_APPEAL) == {"plots": 3, "appeals": ["21"]}
    assert run_script(page, width) == {"plots": 0}
