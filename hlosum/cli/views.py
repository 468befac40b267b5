"""The commands that present a trace: show and export."""

__lazy_modules__ = [
    "hlosum.exports",
    "hlosum.exports.query",
    "hlosum.formats.options",
    "hlosum.traces.trace",
]

import sys
from typing import Annotated

import typer

import hlosum
from hlosum.cli import arguments as given
from hlosum.cli.arguments import option
from hlosum.errors import InputError
from hlosum.exports import annotate as listing
from hlosum.exports import ranges as by_step
from hlosum.exports import terminal
from hlosum.exports.query import Query
from hlosum.formats.options import Options
from hlosum.traces.trace import load, skim

app = typer.Typer()

_SCREENFUL = 40
_TracePath = Annotated[
    str, typer.Argument(metavar="TRACE", help="A .hsum file, a recording or an xla_dump_to folder.")
]
_SORTS = "site, op, name, source, size, nan, inf, zeros, min, max or magnitude"


@app.command()
def show(
    path: _TracePath,
    include: given.Include = None,
    exclude: given.Exclude = None,
    sites: given.Sites = None,
    step: Annotated[list[int] | None, option(metavar="N", help="Only this step.")] = None,
    device: Annotated[list[int] | None, option(metavar="N", help="Only this device.")] = None,
    non_finite: Annotated[bool, option("--non-finite", help="Only with a NaN or an inf.")] = False,
    sort: Annotated[str | None, option(metavar="KEY", help=f"By {_SORTS}.")] = None,
    reverse: Annotated[bool, option("--reverse", help="Turn the sort around.")] = False,
    limit: Annotated[
        int | None,
        option(metavar="N", help=f"At most N rows; 0 is all [{_SCREENFUL} on a terminal]."),
    ] = None,
    annotate: Annotated[
        bool, option("--annotate", help="Print the program, with a record beside each op.")
    ] = False,
    json: given.Json = False,
) -> None:
    """Print a summary of a trace, then its records."""

    if limit is not None and limit < 0:
        raise InputError(f"--limit must be 0 or more, not {limit}")
    if annotate and (json or sort or limit):
        raise InputError("--annotate prints a whole program: leave out --json, --sort and --limit")
    if limit is None and not json and sys.stdout.isatty():
        limit = _SCREENFUL
    filters = Options(include=include, exclude=exclude, sites=sites)
    query = Query(filters, step or (), device or (), non_finite, sort, reverse, limit or None)
    trace = skim(path)
    if annotate:
        listing.annotate(trace, query)
    else:
        (terminal.show_json if json else terminal.show)(trace, query)


@app.command()
def ranges(
    path: _TracePath,
    measure: Annotated[
        str, typer.Option(metavar="rms|largest|zeros|of_limit", help="What the strips show.")
    ] = "rms",
    layer: Annotated[
        list[str] | None, option(metavar="REGEX", help="Only layers whose name matches.")
    ] = None,
    json: given.Json = False,
) -> None:
    """Print each layer's range over the steps of a run."""
    (by_step.show_json if json else by_step.show)(load(path), measure, layer)


@app.command()
def export(
    path: _TracePath,
    output: given.Output,
    format: Annotated[
        str | None,
        option(
            metavar="NAME",
            help="html, perfetto, model-explorer, csv, xla or xla-binary. By default, from OUT's "
            "suffix.",
        ),
    ] = None,
    against: Annotated[
        str | None, option(metavar="TRACE", help="Compare with this trace, and mark the culprit.")
    ] = None,
) -> None:
    """Write a trace, or a diff, for a browser or another tool."""
    given.distinct(reads=[path, against], writes=[output])
    hlosum.export(path, output, format, against=against)
