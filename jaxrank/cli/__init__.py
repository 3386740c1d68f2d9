"""The command line: the only code that prints or sets process-wide JAX options.

Importing it does not import JAX.
"""

__lazy_modules__ = ["jaxrank.cli.output"]

import gc
import io
import sys
from collections.abc import Sequence
from typing import Annotated

from typer import Exit, Option, Typer, echo

from jaxrank import __version__
from jaxrank.cli import assign, fit, simulate, sweep
from jaxrank.cli.cache import enable_compilation_cache, replace_unreadable_entries
from jaxrank.cli.command import StrictCommand
from jaxrank.cli.output import print_message
from jaxrank.errors import DataError

app = Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for name, module in {"fit": fit, "assign": assign, "simulate": simulate, "sweep": sweep}.items():
    app.command(name, cls=StrictCommand)(module.run_command)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        echo(f"jaxrank {__version__}")
        raise Exit


_VERSION_OPTION = Option("--version", callback=_print_version, help="Print the version.")


@app.callback()
def _parse_global_options(version: Annotated[bool, _VERSION_OPTION] = False) -> None:
    """Turn peer judgements into a ranking with calibrated uncertainty."""


def run(arguments: Sequence[str] | None = None) -> None:
    """Run a command and exit: status 1 for a numerical or memory error, 2 for invalid input."""
    try:
        app(arguments, prog_name="jaxrank")
    except (DataError, OSError, FloatingPointError, MemoryError) as error:
        print_message(f"Error: {str(error) or 'out of memory'}")
        sys.exit(1 if isinstance(error, FloatingPointError | MemoryError) else 2)


def main() -> None:
    """Configure the process and run the command in `sys.argv`."""
    enable_compilation_cache()
    replace_unreadable_entries()
    # Importing JAX allocates many objects and little garbage, so frequent collection is wasted.
    gc.set_threshold(200_000)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        run()
    finally:
        gc.freeze()
