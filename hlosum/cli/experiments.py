"""The commands that experiment on a module: audit and bisect."""

from typing import Annotated

import typer

import hlosum
from hlosum.cli import arguments as given
from hlosum.cli.arguments import option
from hlosum.cli.verdicts import Html, Reproducer, answer, run_keywords

app = typer.Typer()

Rtol = Annotated[
    float | None,
    option(metavar="X", help="Allow this relative error; by default, half a dtype's digits."),
]


@app.command()
def audit(
    module: given.Module,
    rtol: Rtol = None,
    inputs: given.Inputs = None,
    seed: given.Seed = None,
    platform: given.Platform = None,
    xla: given.XlaOptions = None,
    reproducer: Reproducer = None,
    html: Html = None,
    json: given.Json = False,
) -> None:
    """Check a module's results against float64, and name the line that is to blame."""
    given.distinct(reads=[module, inputs], writes=[html])
    run = run_keywords(inputs, seed, platform, xla)
    answer(hlosum.audit(given.read_subject(module), rtol=rtol, **run), json, html, reproducer)


@app.command()
def bisect(
    module: given.Module,
    rtol: Rtol = None,
    inputs: given.Inputs = None,
    seed: given.Seed = None,
    platform: given.Platform = None,
    xla: given.XlaOptions = None,
    reproducer: Reproducer = None,
    html: Html = None,
    json: given.Json = False,
) -> None:
    """Name the XLA pass or option that makes a module's results wrong."""
    given.distinct(reads=[module, inputs], writes=[html])
    run = run_keywords(inputs, seed, platform, xla)
    answer(hlosum.bisect(given.read_subject(module), rtol=rtol, **run), json, html, reproducer)
