"""The class of every command."""

from collections import Counter
from typing import Any

from typer import BadParameter
from typer.core import TyperOption

from jaxrank.cli.options import RegistryHelpCommand


class StrictCommand(RegistryHelpCommand):
    """Rejects a repeat of an option that takes one value. By default, the last value would win."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, occurrences = self.make_parser(ctx).parse_args(list(args))
        for parameter, count in Counter(occurrences).items():
            if not isinstance(parameter, TyperOption) or parameter.is_flag:
                continue
            if count > 1 and not (parameter.multiple or ctx.resilient_parsing):
                raise BadParameter(f"takes one value, but was given {count} times", ctx, parameter)
        return super().parse_args(ctx, args)
