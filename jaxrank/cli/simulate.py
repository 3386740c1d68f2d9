"""`jaxrank simulate`."""

__lazy_modules__ = ["jaxrank.cli.output", "jaxrank.data", "jaxrank.simulation", "numpy"]

from pathlib import Path
from typing import Annotated

import numpy as np
from typer import BadParameter, Option

from jaxrank.cli.options import FileOption, NameOption, OutputFile, Overwrite, create_model_grid
from jaxrank.cli.output import validate_output_paths, write_table
from jaxrank.data import Comparisons, Pool, Rankings, Scores
from jaxrank.simulation import Marking, Misfits, simulate


def run_command(
    students: Annotated[int, Option(help="The class size.")] = 60,
    size: Annotated[int, Option(help="Items per bundle; 2 gives comparisons.")] = 5,
    reviews: Annotated[int | None, Option(help="Reviews per item. By default, --size.")] = None,
    model: Annotated[str, NameOption(help="One of {truths}.")] = "bayesrank",
    prior_sd: Annotated[float | None, Option(help="Score sd: 1 is realistic, 3 low-noise.")] = None,
    setting: Annotated[
        list[str] | None, Option("--set", metavar="NAME=NUMBER", help="Such as a=1 for rbtl.")
    ] = None,
    random: Annotated[float, Option(help="The fraction of graders who rank at random.")] = 0.0,
    reverse: Annotated[float, Option("--reversed", help="The fraction who rank in reverse.")] = 0.0,
    biased: Annotated[float, Option(help="The fraction who favour a quarter of the items.")] = 0.0,
    absent: Annotated[float, Option(help="The fraction who submit no judgements.")] = 0.0,
    marks: Annotated[bool, Option("--marks", help="Give marks out of 100. For bayesrank.")] = False,
    seed: Annotated[int, Option(help="The same seed gives the same class.")] = 0,
    out: OutputFile = None,
    truth: Annotated[Path | None, FileOption(help="Also write each student's true score.")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Simulate a class, as CSV that `jaxrank fit` reads."""
    validate_output_paths([out, truth], overwrite)
    models = create_model_grid(model, [prior_sd], setting)
    if len(models) > 1:
        raise BadParameter("expected one number per name", param_hint="--set")
    misfits, marking = Misfits(random, reverse, biased, absent), Marking() if marks else None
    result = simulate(
        students, models[0], size=size, reviews=reviews, misfits=misfits, marking=marking, seed=seed
    )
    digit_count = len(str(students))
    ids = np.array([f"s{number:0{digit_count}}" for number in range(1, students + 1)], object)
    (data,) = Pool.of(result.data).canonical.parts
    table = {"grader": ids[data.grader]}
    if isinstance(data, Comparisons):
        table |= {"winner": ids[data.winner], "loser": ids[data.loser]}
    elif isinstance(data, Scores):
        table |= {"item": ids[data.item], "score": data.score}
    elif isinstance(data, Rankings):
        row, item = data.get_entries()
        rank = data.get_tie_group_indices() + 1
        table = {"grader": table["grader"][row], "bundle": row + 1, "item": ids[item], "rank": rank}
    if truth is not None:
        columns = {"student": ids, "score": result.score, "reliability": result.reliability}
        columns["kind"] = result.kind
        write_table(
            columns if result.mark is None else columns | {"mark": result.mark},
            truth,
            overwrite=overwrite,
        )
    write_table(table, out, overwrite=overwrite)
