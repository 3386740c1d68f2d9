"""Options that several commands share, and parsers for their values."""

__lazy_modules__ = [
    "jaxrank.assignment",
    "jaxrank.io.headers",
    "jaxrank.io.layouts.registry",
    "jaxrank.models",
]

import dataclasses
import re
from collections.abc import Sequence
from functools import partial
from itertools import product
from pathlib import Path
from typing import Annotated, Any

from typer import BadParameter, Option
from typer.core import TyperCommand, TyperOption

from jaxrank.assignment import POLICIES
from jaxrank.errors import DataError
from jaxrank.io.headers import ROLES
from jaxrank.io.layouts.registry import LAYOUTS
from jaxrank.models import MODELS, Model

FileOption = partial(Option, metavar="FILE")
DirectoryOption = partial(Option, metavar="DIR")
NameOption = partial(Option, metavar="NAME")
AUTHORS_OPTION = Option(metavar="FILE|same|none", help="Who wrote what: item,author.")
_KEYWORD = re.compile(r'\b(method|prior_sd|max_steps|draws|target_accept)="?([\w.+-]*\w)"?')

Where = Annotated[list[str] | None, Option(metavar="COLUMN=VALUE", help="Use only these rows.")]
Pooled = Annotated[bool, Option("--pool", help="Merge several assignments or criteria.")]
Column = Annotated[
    list[str] | None, Option(metavar="ROLE=NAME", help="Name a column: winner=Better.")
]
Layout = Annotated[str | None, NameOption(help="One of {layouts}.")]
Encoding = Annotated[str | None, NameOption(help="Of text that is not UTF-8, such as cp1252.")]
Ignore = Annotated[list[str] | None, Option(metavar="COLUMN", help="Leave out this column.")]
Missing = Annotated[list[str] | None, Option(metavar="TEXT", help="Means a missing id or number.")]
ZeroRank = Annotated[str | None, Option(metavar="best|unranked", help="What a rank of 0 means.")]
Sheet = Annotated[str | None, NameOption(help="The sheet of a workbook of judgements.")]
Ties = Annotated[bool, Option("--ties", help="Equal ranks are ties, never a new ranking.")]
Decimal = Annotated[str | None, Option(metavar=".|,", help="The decimal separator, as in 1,234.")]
OutputFile = Annotated[Path | None, FileOption(help="Write here, not to standard output.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace existing output files.")]


class RegistryHelpCommand(TyperCommand):
    """A command whose option help lists registry entries, such as `{models}`.

    The registries import JAX, so they are read only when this command's help is printed.
    """

    def get_help(self, ctx: Any) -> str:
        methods = {method for model in MODELS.values() for method in model.methods}
        choices = {
            "models": ", ".join(MODELS),
            "truths": ", ".join(name for name in MODELS if MODELS[name].gives_probabilities),
            "methods": ", ".join(sorted(methods)),
            "layouts": ", ".join(LAYOUTS),
            "policies": ", ".join(POLICIES),
        }
        for parameter in self.params:
            if isinstance(parameter, TyperOption) and parameter.help:
                parameter.help = parameter.help.format_map(choices)
        return super().get_help(ctx)


def parse_read_options(column: list[str] | None, **options: object) -> dict[str, Any]:
    """Return the keywords of `jaxrank.read`: `options`, and one per `--column ROLE=NAME`."""
    roles = parse_pairs(column, "--column")
    if not roles.keys() <= set(valid_roles := [*ROLES, "criterion"]):
        raise BadParameter(f"ROLE must be one of {', '.join(valid_roles)}", param_hint="--column")
    return options | roles


def parse_covariates(entries: list[str] | None) -> dict[str, list[str]]:
    """Return the columns of each `--covariate`, which is `COLUMN` or `NAME=FIRST[,SECOND]`."""
    parts = [entry.partition("=") for entry in entries or []]
    covariates = {
        name.strip(): [column.strip() for column in (text.split(",") if separator else [name])]
        for name, separator, text in parts
    }
    if len(covariates) < len(parts):
        raise BadParameter("expected distinct names", param_hint="--covariate")
    return covariates


def parse_pairs(entries: list[str] | None, option: str) -> dict[str, str]:
    """Parse the `NAME=VALUE` entries of `option`."""
    parts = [entry.partition("=") for entry in entries or []]
    pairs = {name.strip(): value.strip() for name, separator, value in parts if separator}
    if len(pairs) < len(parts):
        raise BadParameter("expected NAME=VALUE entries with distinct names", param_hint=option)
    return pairs


def parse_numbers[T: (int, float)](text: str, number_type: type[T], option: str) -> list[T]:
    """Parse the comma-separated value of `option`."""
    try:
        return [number_type(part) for part in text.split(",")]
    except ValueError:
        expected = "integers" if number_type is int else "numbers"
        message = f"expected comma-separated {expected}, got {text!r}"
        raise BadParameter(message, param_hint=option) from None


def rewrite_keywords(message: str) -> str:
    """Replace each keyword argument in a message of `jaxrank.fit` with its command-line option."""
    for name, model_class in MODELS.items():
        message = message.replace(f"model={model_class.__name__}()", f"--model {name}")
    return _KEYWORD.sub(lambda match: f"--{match[1].replace('_', '-')} {match[2]}", message)


def create_model(name: str, prior_sd: float | None = None) -> Model:
    """Instantiate the model that is registered as `name`."""
    model_class: Any = MODELS.get(name.lower())
    if model_class is None:
        raise DataError(f"unknown model {name!r}: choose from {', '.join(MODELS)}")
    if prior_sd is None:
        return model_class()
    if "prior_sd" not in (field.name for field in dataclasses.fields(model_class)):
        raise DataError(f"model {name!r} has no prior: omit --prior-sd")
    return model_class(prior_sd=prior_sd)


def create_model_grid(
    name: str, prior_sds: Sequence[float | None], settings: list[str] | None
) -> list[Model]:
    """Return one model per combination of `prior_sds` and the `NAME=NUMBER,...` `settings`."""
    models: list[Any] = [create_model(name, prior_sd) for prior_sd in prior_sds]
    fields = [field.name for field in dataclasses.fields(models[0])]
    for field, _, text in (entry.partition("=") for entry in settings or []):
        if field not in fields:
            message = f"{name} has {', '.join(fields) or 'no parameters'}, not {field!r}"
            raise BadParameter(message, param_hint="--set")
        convert = bool if isinstance(getattr(models[0], field), bool) else float
        grid = product(models, parse_numbers(text, float, "--set"))
        models = [dataclasses.replace(model, **{field: convert(value)}) for model, value in grid]
    return models
