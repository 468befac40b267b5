"""The command that runs a module against saved activations, a trace or another module."""

from typing import Annotated

import typer

import hlosum
from hlosum.cli import arguments as given
from hlosum.cli.verdicts import Atol, Html, Rtol, answer, run_keywords

app = typer.Typer()

Other = Annotated[
    str,
    typer.Argument(
        metavar="B", help="Activations in an .npz or .safetensors file, a trace, or a module."
    ),
]


@app.command()
def compare(
    module: given.Module,
    other: Other,
    rtol: Rtol = None,
    atol: Atol = None,
    inputs: given.Inputs = None,
    seed: given.Seed = None,
    platform: given.Platform = None,
    xla: given.XlaOptions = None,
    html: Html = None,
    json: given.Json = False,
) -> None:
    """Run a module, and name the line at which it parts from its original."""
    given.distinct(reads=[module, other, inputs], writes=[html])
    run = run_keywords(inputs, seed, platform, xla)
    report = hlosum.compare(given.read_module(module), b=other, rtol=rtol, atol=atol, **run)
    answer(report, json, html)
