"""The registry of layouts: the plain ones, the built-in exports, and those that users add."""

from jaxrank.errors import DataError
from jaxrank.io.headers import ROLES
from jaxrank.io.layouts.layout import Layout
from jaxrank.io.layouts.shapes import SHAPES
from jaxrank.io.layouts.surveys import MicrosoftFormsLayout, QualtricsLayout

LAYOUTS: dict[str, Layout] = {name: Layout(name) for name in SHAPES} | {
    "canvas": Layout(
        signature=("user_id", "assessor_id", "Assessor", "Assessee"),
        ids={"item": "user_id", "grader": "assessor_id"},
    ),
    "open_edx": Layout(
        "marks",
        signature=("Anonymized Student ID", "Anonymous Scorer Id", "Assessment Type"),
        columns={
            "grader": "Anonymous Scorer Id",
            "item": "Anonymized Student ID",
            "score": "Assessment Score Earned",
            "time": "Assessment Scored At",
        },
        where={"Assessment Type": ["PE"]},  # SE is a self-assessment, and ST is by staff.
        groups=("Item ID",),
    ),
    "qualtrics": QualtricsLayout(
        signature=("StartDate", "ResponseId"), ignore=("Status",), missing=("",)
    ),
    "microsoft_forms": MicrosoftFormsLayout(signature=("Start time", "Completion time")),
}
"""The layouts by name. Of those whose signature a header matches, the last is used."""


def register_layout(name: str, layout: Layout) -> None:
    """Add a layout, which `read` then finds by its signature or by `layout=name`.

    Args:
        name: a new name, or that of an export whose entry is replaced.
        layout: how its tables are recognized and read.

    Raises:
        DataError: if `name` is that of a plain layout, or a shape or a role is unknown.
    """
    if name in SHAPES:
        raise DataError(f"the plain layout {name!r} cannot be replaced: use another name")
    if layout.shape not in (None, *SHAPES):
        raise DataError(f"shape must be one of {', '.join(SHAPES)}, not {layout.shape!r}")
    if unknown := {*layout.columns, *layout.ids} - ROLES.keys():
        raise DataError(f"{min(unknown)!r} is not a role; the roles are {', '.join(ROLES)}")
    LAYOUTS.pop(name, None)
    LAYOUTS[name] = layout
