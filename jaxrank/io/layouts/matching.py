"""Selection of a table's layout, and of the column for each role."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from jaxrank.errors import DataError
from jaxrank.io import headers
from jaxrank.io.headers import ROLES, find_named_columns, format_names, normalize_header
from jaxrank.io.layouts.covariates import find_covariate_columns
from jaxrank.io.layouts.layout import Layout
from jaxrank.io.layouts.long_table import LongTable, find_ignored_columns
from jaxrank.io.layouts.registry import LAYOUTS
from jaxrank.io.layouts.shapes import INFERENCE_ORDER, SHAPES
from jaxrank.io.layouts.stacking import find_criterion_label_columns, find_ordinal_columns
from jaxrank.io.options import ReadOptions
from jaxrank.io.table import TextTable

_SUMMARY = re.compile("(grand|class)?(totals?|sum|average|avg|mean|median)(rank|score|mark)?")
_ANY_ROLE = "|".join(pattern for patterns in ROLES.values() for pattern in patterns)
_MIN_PLAIN_HEADER_WIDTH = 3


class Header:
    """Column names, and `named_roles`: a mapping from role to column name that overrides them."""

    def __init__(
        self, names: Sequence[str], named_roles: Mapping[str, str], ignored: Sequence[int] = ()
    ) -> None:
        self.names, self.named_roles = names, named_roles
        named = [x for name in named_roles.values() for x in find_named_columns(names, name)]
        self.free_names = headers.hide_columns(names, [*named, *ignored])
        # Every row above the header is tested, and most of their cells match no role.
        self._role_columns = headers.match_columns(self.free_names, _ANY_ROLE)

    def find_role_columns(self, role: str, taken: Sequence[int] = ()) -> list[int]:
        if role in self.named_roles:
            return find_named_columns(self.names, self.named_roles[role])
        candidates = [column for column in self._role_columns if column not in taken]
        matches = headers.match_columns([self.names[x] for x in candidates], *ROLES[role])
        columns = [candidates[index] for index in matches]
        # `judgeId` beside `judge` is not a second candidate.
        id_keys = {normalize_header(self.names[column]) + "id" for column in columns}
        return [x for x in columns if normalize_header(self.names[x]) not in id_keys]

    def match_shape(self, name: str) -> bool:
        shape = SHAPES[name]
        if not set(self.named_roles) <= set(shape.roles):
            return False
        if name == "lists" and "ranking" not in self.named_roles and self.find_role_columns("item"):
            return False
        has_series = shape.find_series is None or len(shape.find_series(self.free_names)) > 1
        return has_series and all(map(self.find_role_columns, shape.required))

    def find_shapes(self) -> list[str]:
        """Return the shapes that the names indicate."""
        matches = (list(filter(self.match_shape, group)) for group in INFERENCE_ORDER)
        shapes = next(filter(None, matches), [])
        if shapes and SHAPES[shapes[0]].parser in ("pairs", "sides", "wins"):
            shapes += filter(self.match_shape, ("rankings", "marks"))
        return shapes

    def resolve_roles(self, shape_name: str) -> dict[str, int]:
        """Return the column of each role of the shape that is present."""
        shape = SHAPES[shape_name]
        if unused := set(self.named_roles) - set(shape.roles):
            valid = ", ".join(shape.roles)
            raise DataError(f"the {shape_name} layout has no {min(unused)} column; it has {valid}")
        roles: dict[str, int] = {}
        for role in shape.roles:
            if role in self.named_roles:
                roles[role] = headers.require_column(self.names, self.named_roles[role])
                continue
            columns = self.find_role_columns(role, list(roles.values()))
            fix = f"name it with {role}=NAME (--column {role}=NAME)"
            if len(columns) > 1 and role != "time":  # A time only orders resubmissions.
                candidates = " or ".join(repr(self.names[column]) for column in columns)
                raise DataError(
                    f"the {role} could be the column {candidates}: rename one, or {fix}"
                )
            if columns:
                roles[role] = columns[0]
            elif role in shape.required:
                names = format_names(self.names)
                raise DataError(f"none of the columns {names} is the {role}: {fix}")
        return roles


def is_header(names: Sequence[str], options: ReadOptions) -> bool:
    """Return whether a row has the names of a layout."""
    header = Header(names, options.columns)
    if header.find_shapes() or any(layout.match_header(names) for layout in LAYOUTS.values()):
        return True
    if options.criteria:
        return bool(header.find_role_columns("item")) and len(names) > 1
    if options.layout is None or sum(map(bool, names)) < _MIN_PLAIN_HEADER_WIDTH:
        return False
    shape = SHAPES.get(options.layout)
    return shape is not None and not shape.required and bool(header.find_role_columns("grader"))


def build_long_table(table: TextTable, options: ReadOptions) -> LongTable:
    """Select the layout and the roles that `options` leave open, and lengthen the table."""
    layout_name, layout = _select_layout(table.names, options)
    table = layout.prepare_table(table)
    shape_name = options.layout if options.layout in SHAPES else layout.shape
    covariates = find_covariate_columns(table.names, options)
    ignored = find_ignored_columns(table.names, options, layout)
    ignored += [column for columns in covariates.values() for column in columns]
    if options.criteria and shape_name is None:
        named_roles = _merge_roles(table, layout, None, options, ignored)
        is_ordinal = _has_ordinal_criteria(Header(table.names, named_roles, ignored), options)
        shape_name = None if is_ordinal else "rubric"
    elif options.criteria and shape_name == "marks":
        shape_name = "rubric"
    named_roles = _merge_roles(table, layout, shape_name, options, ignored)
    header = Header(table.names, named_roles, ignored)
    shape_name = shape_name or _infer_shape(table, header)
    shape, roles = SHAPES[shape_name], header.resolve_roles(shape_name)
    table.preload_columns(roles[role] for role in (*shape.required, "grader") if role in roles)
    table = table.drop_blank_and_header_rows(next(iter(roles.values()), len(table.names) - 1))
    _validate_last_row(table, shape.parser)
    long = LongTable(
        table=table,
        options=options,
        layout=layout,
        layout_name=layout_name or shape_name,
        shape=shape_name,
        roles=roles,
        named_roles=frozenset(named_roles),
        source_width=len(table.names),
        covariates=covariates,
    )
    long = shape.lengthen(long) if shape.lengthen else long
    _validate_covariates(long)
    return long


def _has_ordinal_criteria(header: Header, options: ReadOptions) -> bool:
    """Return whether the rows are comparisons or rankings, rather than a rubric's marks."""
    parsers = {SHAPES[name].parser for name in header.find_shapes()}
    if not parsers or "marks" in parsers:
        return False
    has_labels = bool(find_criterion_label_columns(header.free_names, options))
    return has_labels or not header.find_role_columns("item")


def _validate_covariates(long: LongTable) -> None:
    parser = SHAPES[long.shape].parser
    for name, columns in long.covariates.items():
        if parser == "marks":
            raise DataError(f"marks take no covariates: omit {name!r}")
        if parser in ("rankings", "choices") and (long.is_stacked or len(columns) > 1):
            raise DataError(
                f"the covariate {name!r} of a ranking needs a value for each item: give it as "
                "one column of a table with a row per ranked item"
            )


def _select_layout(names: Sequence[str], options: ReadOptions) -> tuple[str | None, Layout]:
    """An export's entry also applies if the caller names a plain layout, which sets the shape."""
    if options.layout is not None and options.layout not in SHAPES:
        return options.layout, LAYOUTS[options.layout]
    exports = ((name, x) for name, x in reversed(LAYOUTS.items()) if x.match_header(names))
    return next(exports, (None, Layout()))


def _merge_roles(
    table: TextTable,
    layout: Layout,
    shape_name: str | None,
    options: ReadOptions,
    ignored: Sequence[int],
) -> dict[str, str]:
    """Return the caller's roles, and the layout's where they do not conflict."""
    free_names = Header(table.names, options.columns, ignored).free_names
    valid_roles = ROLES if shape_name is None else SHAPES[shape_name].roles
    defaults = layout.find_columns(table, options.columns).items()
    return {
        role: name
        for role, name in defaults
        if role in valid_roles and find_named_columns(free_names, name)
    } | dict(options.columns)


def _infer_shape(table: TextTable, header: Header) -> str:
    shapes = header.find_shapes()
    if len(shapes) > 1:
        readings = " or as ".join(shapes)
        choices = " or ".join(
            f"layout={shape!r} (--layout {shape}){_describe_required(header, shape)}"
            for shape in shapes
        )
        raise DataError(f"the columns can be read as {readings}: choose {choices}")
    if shapes:
        return shapes[0]
    for name in header.named_roles.values():
        headers.require_column(header.names, name)
    is_grid_possible = set(header.named_roles) <= set(SHAPES["grid"].roles)
    if is_grid_possible and len(find_ordinal_columns(table, header.free_names)) > 1:
        return "grid"
    raise DataError(
        f"the columns {format_names(header.names)} fit no known layout. A table needs winner "
        "and loser; or left, right and winner; or item and rank; or item and score; or 1st, 2nd "
        "and so on; or a ranking in each cell. Rename them, or give each its role, as in "
        "winner='Better' (--column winner=Better). For one column per rank or per item, choose "
        "layout= (--layout) wide, grid or ratings"
    )


def _describe_required(header: Header, shape_name: str) -> str:
    columns = [header.find_role_columns(role)[0] for role in SHAPES[shape_name].required]
    return f" to use {format_names([header.names[x] for x in columns])}" if columns else ""


def _validate_last_row(table: TextTable, parser: str) -> None:
    """Raise if the last row's first cell is a word such as `Total` that no other row has."""
    if parser in ("pairs", "sides"):  # There, such a row lacks an id or an outcome.
        return
    problem = "{} looks like a summary: remove the row, or move it up if it is a judgement"
    for text in table.take(np.arange(len(table))[-1:]).map_cells(0):
        is_summary = _SUMMARY.fullmatch(normalize_header(text))
        if is_summary and (mask := table.match_value(0, text)).sum() == 1:
            table.validate_rows(mask, 0, problem)
