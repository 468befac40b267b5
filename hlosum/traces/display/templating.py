"""The HTML templates. Every value is escaped."""

from __future__ import annotations

from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined

from hlosum.traces.text import printable


def _visible(value: object) -> object:
    """Control characters, such as one that reverses the text after it, are spelled out."""
    return "\n".join(map(printable, value.split("\n"))) if type(value) is str else value


@cache
def templates(package: str) -> Environment:
    """Those in a package's `templates` folder."""
    return Environment(
        loader=PackageLoader(package),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_visible,
        trim_blocks=True,
        lstrip_blocks=True,
    )
