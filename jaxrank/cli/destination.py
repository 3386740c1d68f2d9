"""Where `jaxrank fit` writes, validated before any work is done."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from jaxrank.cli.output import validate_output_paths
from jaxrank.errors import DataError

REPORT_FILE_NAMES = ("items.csv", "graders.csv", "report.html")
GRADEBOOK_FILE_NAME = "gradebook.csv"


@dataclass(frozen=True)
class Destination:
    """The directories of `--out` and `--feedback`."""

    output_directory: Path | None
    feedback_directory: Path | None
    overwrite: bool
    inputs: Sequence[Path]

    def validate_paths(self) -> None:
        output, feedback = self.output_directory, self.feedback_directory
        for directory in filter(None, (output, feedback)):
            existing = next(filter(Path.exists, (directory, *directory.absolute().parents)))
            if not existing.is_dir():
                raise DataError(f"cannot create directory {directory}: {existing} is a file")
        if feedback and (
            (output and output.resolve().is_relative_to(feedback.resolve()))
            or all((feedback / name).exists() for name in REPORT_FILE_NAMES)
        ):
            raise DataError("the report names every student, so it must be outside --feedback")
        self.validate_output_files(*REPORT_FILE_NAMES)

    def validate_output_files(self, *names: str) -> None:
        if self.output_directory:
            paths = [self.output_directory / name for name in names]
            validate_output_paths(paths, self.overwrite, self.inputs, creates_parent=True)
