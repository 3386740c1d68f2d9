"""The report's approximate influences against one refit per judgement, on real marks."""

import numpy as np

import jaxrank
from benchmarks.console import create_parser, print_table
from benchmarks.real_data import find_data_directory
from jaxrank.evaluation.influence import estimate_results_without
from jaxrank.io import read_groups
from jaxrank.results.explanation import JudgementEntries


def main(quick: bool = False) -> None:
    if (directory := find_data_directory()) is None:
        return
    path = directory / "scpa-classroom" / "scores.csv"
    exact, approximate = [], []
    for marks in list(read_groups(path, "assignment").values())[: 2 if quick else None]:
        fit = jaxrank.fit(marks)
        entries = JudgementEntries(fit, fit.data, np.arange(len(fit.items)))
        exact.append(fit.mark[entries.item] - entries.measure_without(entries.row))
        approximate.append(fit.mark[entries.item] - estimate_results_without(entries))
    influences = np.stack([np.concatenate(exact), np.concatenate(approximate)])
    influences = influences[:, np.isfinite(influences).all(0)]
    error = np.abs(influences[1] - influences[0])
    row = {
        "marks": influences.shape[1],
        "rms influence": np.sqrt(np.mean(influences[0] ** 2)),
        "rms error": np.sqrt(np.mean(error**2)),
        "largest error": error.max(),
        "correlation": np.corrcoef(influences)[0, 1],
    }
    print_table([row])


if __name__ == "__main__":
    main(**vars(create_parser(__doc__).parse_args()))
