"""HTML templates, with every value escaped."""

__lazy_modules__ = ["jinja2"]

from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined

from jaxrank.data.labels import format_count
from jaxrank.io.escaping import escape_control_characters


def render_template(name: str, **context: object) -> str:
    return _get_environment().get_template(name).render(context)


@cache
def _get_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("jaxrank.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.filters["escape_controls"] = escape_control_characters
    environment.filters |= {"format_integer": "{:,.0f}".format, "format_count": format_count}
    environment.filters["transpose"] = lambda columns: zip(*columns, strict=True)
    return environment
