"""The commands that give a verdict: diff, nan, spike, check and replay; and capture."""

__lazy_modules__ = [
    "hlosum.analysis.executions",
    "hlosum.analysis.report",
    "hlosum.analysis.training",
]

from typing import Annotated, Any

import typer

import hlosum
from hlosum.analysis.executions import is_trace
from hlosum.analysis.report import Report
from hlosum.analysis.training import watched
from hlosum.cli import arguments as given
from hlosum.cli.arguments import option
from hlosum.errors import InputError

app = typer.Typer()

TraceOrModule = Annotated[
    str, typer.Argument(metavar="TRACE|IN", help="A trace, a recorded folder, or a module to run.")
]
Rtol = Annotated[float | None, option(metavar="X", help="Allow this relative error per value.")]
Atol = Annotated[float | None, option(metavar="X", help="Allow this absolute error as well.")]
Html = Annotated[str | None, option(metavar="OUT", help="Write the report as a page too.")]
Reproducer = Annotated[str | None, option(metavar="DIR", help="Write a minimal reproducer.")]


@app.command()
def diff(
    a: Annotated[str, typer.Argument(metavar="A", help="A trace, or a recorded folder.")],
    b: Annotated[str, typer.Argument(metavar="B", help="Another.")],
    rtol: Rtol = None,
    atol: Atol = None,
    html: Html = None,
    json: given.Json = False,
) -> None:
    """Name the op at which two traces first part ways."""
    given.distinct(reads=[a, b], writes=[html])
    answer(hlosum.diff(a, b, rtol=rtol, atol=atol), json, html)


@app.command()
def nan(
    source: TraceOrModule,
    inputs: given.Inputs = None,
    seed: given.Seed = None,
    platform: given.Platform = None,
    level: given.Level = "op",
    xla: given.XlaOptions = None,
    reproducer: Reproducer = None,
    html: Html = None,
    json: given.Json = False,
) -> None:
    """Name the op that made the NaN or inf that reaches a result."""

    given.distinct(reads=[source, inputs], writes=[html])
    if _is_saved(source, inputs, seed, platform, xla, reproducer):
        report = watched.find_saved_nan(source)
    else:
        run = run_keywords(inputs, seed, platform, xla)
        report = hlosum.find_nan(given.read_subject(source), level=level, **run)
    answer(report, json, html, reproducer)


@app.command()
def spike(
    directory: Annotated[str, typer.Argument(metavar="DIR", help="A recorded or watched run.")],
    html: Html = None,
    json: given.Json = False,
) -> None:
    """Name the value that left its usual range first, and the step."""
    given.distinct(reads=[directory], writes=[html])
    answer(hlosum.find_spike(directory), json, html)


@app.command()
def check(
    source: TraceOrModule,
    runs: Annotated[int, typer.Option(metavar="N", help="How often to run a module.")] = 20,
    inputs: given.Inputs = None,
    seed: given.Seed = None,
    platform: given.Platform = None,
    level: given.Level = "kernel",
    reread: given.Reread = False,
    xla: given.XlaOptions = None,
    reproducer: Reproducer = None,
    html: Html = None,
    json: given.Json = False,
) -> None:
    """Name each kernel that varies between runs, or the device that disagrees with its replicas."""

    given.distinct(reads=[source, inputs], writes=[html])
    if _is_saved(source, inputs, seed, platform, xla, reproducer):
        report = watched.check_saved(source)
    else:
        report = hlosum.check_determinism(
            given.read_subject(source), runs=runs, level=level, reread=reread,
            **run_keywords(inputs, seed, platform, xla),
        )  # fmt: skip
    answer(report, json, html, reproducer)


@app.command()
def capture(
    module: given.Module,
    output: Annotated[str, option("-o", "--output", metavar="BUNDLE", help="Where to write.")],
    inputs: given.Inputs = None,
    seed: given.Seed = None,
    platform: given.Platform = None,
    level: given.Level = "op",
    strict: given.Strict = False,
    include: given.Include = None,
    exclude: given.Exclude = None,
    xla: given.XlaOptions = None,
) -> None:
    """Run a module, and bundle it with its inputs and its trace, to replay elsewhere."""
    given.distinct(reads=[module, inputs], writes=[output])
    hlosum.capture(
        given.read_module(module), to=output, level=level, strict=strict, include=include,
        exclude=exclude, **run_keywords(inputs, seed, platform, xla),
    )  # fmt: skip


@app.command()
def replay(
    bundle: Annotated[str, typer.Argument(metavar="BUNDLE", help="Or a reproducer's folder.")],
    platform: given.Platform = None,
    xla: given.XlaOptions = None,
    rtol: Rtol = None,
    atol: Atol = None,
    html: Html = None,
    json: given.Json = False,
) -> None:
    """Run a bundle here, and compare with the trace in it."""
    given.distinct(reads=[bundle], writes=[html])
    options = given.compiler_options(xla)
    report = hlosum.replay(
        bundle, platform=platform, compiler_options=options, rtol=rtol, atol=atol
    )
    answer(report, json, html)


def _is_saved(source: str, *for_running: Any) -> bool:

    if is_trace(source) and any(each is not None for each in for_running):
        raise InputError(f"{source} is a trace, and those options run a module: leave them out")
    return is_trace(source)


def run_keywords(
    inputs: str | None, seed: int | None, platform: str | None, xla: list[str] | None
) -> dict[str, Any]:
    return {
        "inputs": inputs,
        "seed": given.seed_of(inputs, seed),
        "platform": platform,
        "compiler_options": given.compiler_options(xla),
    }


def answer(report: "Report", json: bool, html: str | None, reproducer: str | None = None) -> None:
    if html != "-":
        print(report.to_json() if json else report)
    if html:
        hlosum.export(report, html, "html")
    if reproducer and report.causes:
        report.reproducer(reproducer)
    raise typer.Exit(report.status)
