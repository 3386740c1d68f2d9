"""`jaxrank fit`."""

__lazy_modules__ = [
    "jaxrank.cli.course",
    "jaxrank.cli.course_fits",
    "jaxrank.cli.destination",
    "jaxrank.cli.output",
    "jaxrank.cli.results",
]

import threading
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Exit, Option

from jaxrank.cli import options
from jaxrank.cli.course import Course
from jaxrank.cli.course_fits import fit_course
from jaxrank.cli.destination import Destination
from jaxrank.cli.marking import MarkingOptions
from jaxrank.cli.options import DirectoryOption, FileOption, NameOption, create_model, parse_pairs
from jaxrank.cli.output import show_progress
from jaxrank.cli.results import CourseResults

_NOT_CONVERGED_STATUS = 3
_LARGE_FILE_BYTES = 2**24
_COMMENTS_OPTION = Option(
    metavar="COLUMN[=ITEM_COLUMN]", help="Put this column in the feedback. It may name people."
)
_COVARIATE_OPTION = Option(
    metavar="COLUMN|NAME=FIRST,SECOND", help="A covariate of each judgement. Repeat it."
)
_CRITERION_OPTION = Option(
    metavar="COLUMN[=[LOWEST,]HIGHEST]", help="A criterion, and its range. Repeat it."
)
_WEIGHT_OPTION = Option(metavar="NAME=NUMBER", help="The weight of a criterion or an assignment.")


def run_command(
    files: Annotated[
        list[Path],
        Argument(metavar="FILE...", help="CSV, TSV, xlsx, Parquet, JSON Lines or PrefLib."),
    ],
    model: Annotated[str, NameOption(help="One of {models}.")] = "bayesrank",
    method: Annotated[str, NameOption(help="auto or, if the model has it, {methods}.")] = "auto",
    prior_sd: Annotated[float | None, Option(help="The scores' sd. By default, learned.")] = None,
    seed: Annotated[int, Option(help="The random seed, for sampling methods.")] = 0,
    max_steps: Annotated[int | None, Option(help="The limit on steps, unless sampling.")] = None,
    draws: Annotated[int | None, Option(help="The draws per chain, for sampling methods.")] = None,
    target_accept: Annotated[float | None, Option(help="The acceptance rate of nuts.")] = None,
    interval: Annotated[
        str | None, NameOption(help="Add score intervals: posterior, sandwich or bootstrap.")
    ] = None,
    cluster: Annotated[str | None, Option(metavar="grader", help="The unit of --interval.")] = None,
    anchors: Annotated[Path | None, FileOption(help="item,score: fixes those scores.")] = None,
    covariate: Annotated[list[str] | None, _COVARIATE_OPTION] = None,
    item_covariate: Annotated[
        list[str] | None, Option(metavar="COLUMN", help="A numeric covariate in --roster.")
    ] = None,
    item_factor: Annotated[
        list[str] | None, Option(metavar="COLUMN", help="A categorical covariate in --roster.")
    ] = None,
    out: Annotated[
        Path | None, DirectoryOption(help="Write the tables, gradebook.csv and report.html.")
    ] = None,
    overwrite: options.Overwrite = False,
    by: Annotated[str | None, Option(metavar="COLUMN", help="Fit each value separately.")] = None,
    where: options.Where = None,
    pool: options.Pooled = False,
    roster: Annotated[
        Path | None, FileOption(help="All the items or students, with names.")
    ] = None,
    authors: Annotated[str | None, options.AUTHORS_OPTION] = None,
    staff: Annotated[Path | None, FileOption(help="The graders to trust.")] = None,
    staff_marks: Annotated[Path | None, FileOption(help="item,score: sets the mark scale.")] = None,
    mark_range: Annotated[str | None, Option(metavar="0,100", help="The scale's bounds.")] = None,
    bands: Annotated[
        str | None, Option(metavar="A=70,B=60,...", help="The lowest mark of each grade band.")
    ] = None,
    rubric: Annotated[bool, Option("--rubric", help="Fit all the criteria jointly.")] = False,
    criterion: Annotated[list[str] | None, _CRITERION_OPTION] = None,
    weight: Annotated[list[str] | None, _WEIGHT_OPTION] = None,
    round_to: Annotated[
        float | None, Option(help="The step of final marks. By default, 0.01.")
    ] = None,
    missing_is_zero: Annotated[
        bool, Option("--missing-is-zero", help="An assignment with no mark counts as 0.")
    ] = False,
    overrides: Annotated[Path | None, FileOption(help="student,mark: sets final marks.")] = None,
    assigned: Annotated[list[Path] | None, FileOption(help="grader,item: the reviews due.")] = None,
    explain: Annotated[
        list[str] | None, Option(metavar="ITEM", help="Print its judgements and their influence.")
    ] = None,
    diagnostics: Annotated[
        bool, Option("--diagnostics", help="Add infit, outfit and split halves.")
    ] = False,
    feedback: Annotated[Path | None, DirectoryOption(help="Write one page per student.")] = None,
    comments: Annotated[list[str] | None, _COMMENTS_OPTION] = None,
    hide_rank: Annotated[bool, Option("--hide-rank", help="Omit ranks from the feedback.")] = False,
    column: options.Column = None,
    layout: options.Layout = None,
    sheet: options.Sheet = None,
    ties: options.Ties = False,
    decimal: options.Decimal = None,
    encoding: options.Encoding = None,
    ignore: options.Ignore = None,
    missing: options.Missing = None,
    zero_rank: options.ZeroRank = None,
) -> None:
    """Rank the items that are judged in the files, which may be of different kinds.

    Prints a table on a terminal, and CSV when piped. Notes go to standard error. If a fit does
    not converge, its results are still written, and the exit status is 3.
    """
    shared: dict[str, Any] = {
        "layout": layout,
        "sheet": sheet,
        "pool": pool,
        "ties": ties,
        "decimal": decimal,
    }
    shared |= {"encoding": encoding, "zero_rank": zero_rank}
    shared |= {"covariates": options.parse_covariates(covariate)}
    read_options = {
        path: options.parse_read_options(entries, ignore=ignore, missing=missing, **shared)
        for path, entries in _distribute_columns(files, column or []).items()
    }
    _require_option("--feedback", feedback, comments=comments, hide_rank=hide_rank)
    _require_option("--out", out, assigned=assigned, missing_is_zero=missing_is_zero)
    _require_option("--roster", roster, item_covariate=item_covariate, item_factor=item_factor)
    _require_option("--interval", interval, cluster=cluster)
    comment_parts = (entry.partition("=") for entry in comments or [])
    comment_columns = [(name, item_column or None) for name, _, item_column in comment_parts]
    given = {"max_steps": max_steps, "draws": draws, "target_accept": target_accept}
    fit_options: dict[str, Any] = {name: x for name, x in given.items() if x is not None}
    marking = MarkingOptions.parse(mark_range, bands, criterion, weight, round_to, missing_is_zero)
    inputs = *files, roster, authors, staff, staff_marks, overrides, anchors, *(assigned or [])
    destination = Destination(out, feedback, overwrite, [Path(path) for path in inputs if path])
    destination.validate_paths()
    with show_progress() as progress:
        progress("reading", 0, 0)
        # Parsing releases the GIL, so JAX can load meanwhile. A small file fails faster without.
        if sum(path.stat().st_size for path in files if path.is_file()) > _LARGE_FILE_BYTES:
            threading.Thread(target=import_module, args=["jaxrank.fitting.api"]).start()
        row_filter = parse_pairs(where, "--where")
        has_criterion_column = any("criterion" in x for x in read_options.values())
        criteria = rubric or list(marking.criteria) or has_criterion_column
        course = Course(read_options, by, row_filter, criteria, keep_exports=bool(feedback))
        if authors is not None:
            course.add_authors(authors)
        if roster is not None:
            course.add_roster(roster, item_covariate or [], item_factor or [])
        course.report_missing_authors()
        for name, item_column in dict.fromkeys(comment_columns):
            course.add_comments(name, item_column)
        if staff is not None:
            course.add_staff(staff)
        if staff_marks is not None:
            course.add_staff_marks(staff_marks)
        if overrides is not None:
            course.add_overrides(overrides)
        if anchors is not None:
            course.add_anchors(anchors)
        for path in assigned or []:
            course.add_assigned(path)
        progress("fitting", 0, 0)
        fit_options |= {"method": method, "seed": seed}
        fits = fit_course(
            course, marking, create_model(model, prior_sd), progress=progress, **fit_options
        )
        progress("computing intervals", 0, 0)
        results = CourseResults(course, fits, marking)
        if interval is not None:
            results.add_score_intervals(method=interval, cluster=cluster, seed=seed)
        if diagnostics:
            progress("fitting split halves", 0, 0)
            results.add_diagnostics(**fit_options)
        results.add_explanations(explain or [])
        progress("writing", 0, 0)
        title = ", ".join(path.name for path in files)
        results.write_files(destination, title, show_rank=not hide_rank)
    results.print_results()
    if not all(fit.converged for fit in fits.values()):
        raise Exit(_NOT_CONVERGED_STATUS)


def _distribute_columns(files: list[Path], entries: list[str]) -> dict[Path, list[str]]:
    """Return each file's `--column` entries. One that starts with "FILE:" is for that file only."""
    resolved = [path.resolve() for path in files]
    if repeated := [path for path in files if resolved.count(path.resolve()) > 1]:
        raise BadParameter(f"{repeated[0]} is given twice", param_hint="FILE")
    file_entries: dict[Path, list[str]] = {path: [] for path in files}
    for entry in entries:
        scoped_role, separator, name = entry.partition("=")
        scope, _, role = scoped_role.rpartition(":")
        if scope and Path(scope) not in file_entries:
            raise BadParameter(f"{scope} is not one of the files", param_hint="--column")
        for path in [Path(scope)] if scope else files:
            file_entries[path].append(role + separator + name)
    return file_entries


def _require_option(required: str, value: object, **dependents: object) -> None:
    for name, dependent in dependents.items():
        if dependent and value is None:
            raise BadParameter(f"requires {required}", param_hint=f"--{name.replace('_', '-')}")
