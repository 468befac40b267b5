"""The commands that take a module: rewrite, run, compile and decode."""

__lazy_modules__ = [
    "hlosum.dialects",
    "hlosum.dialects.loading.write",
    "hlosum.exports",
    "hlosum.formats",
    "hlosum.formats.options",
    "hlosum.running",
]

import sys
from typing import Annotated

import typer

import hlosum
from hlosum.cli import arguments as given
from hlosum.cli.arguments import option
from hlosum.dialects import compat
from hlosum.dialects.loading.write import write
from hlosum.errors import InputError
from hlosum.exports import terminal
from hlosum.formats import array_files
from hlosum.formats.options import Options
from hlosum.running import costs

app = typer.Typer()


@app.command()
def rewrite(
    module: given.Module,
    output: given.Output = "-",
    lower: Annotated[
        str | None, option(metavar="cpu|cuda|portable", help="Lower the hlosum.* calls too.")
    ] = None,
    emit: Annotated[
        str | None, option(metavar="text|bytecode|vhlo", help="By default, from OUT's suffix.")
    ] = None,
    inputs: given.Inputs = None,
    strict: given.Strict = False,
    include: given.Include = None,
    exclude: given.Exclude = None,
    sites: given.Sites = None,
    capacity: given.Capacity = None,
    fault: given.FaultSpec = None,
) -> None:
    """Insert checksum calls into a module, which then returns its log last."""

    given.distinct(reads=[module, inputs], writes=[output])
    rewritten = hlosum.instrument(
        given.read_module(module), lower=lower, inputs=inputs, strict=strict, include=include,
        exclude=exclude, sites=sites, capacity=capacity,
        fault=given.fault_of(fault),
    )  # fmt: skip
    write(rewritten, output, emit)


@app.command()
def run(
    module: given.Module,
    output: Annotated[
        str | None, option("-o", "--output", metavar="OUT", help="Save the trace, not print it.")
    ] = None,
    inputs: given.Inputs = None,
    seed: given.Seed = None,
    outputs: Annotated[str | None, option(metavar="FILE", help="Save the results as .npz.")] = None,
    platform: given.Platform = None,
    level: given.Level = "op",
    lower: Annotated[
        str | None, option(metavar="cpu|cuda|portable", help="By default, the platform's kernel.")
    ] = None,
    strict: given.Strict = False,
    include: given.Include = None,
    exclude: given.Exclude = None,
    sites: given.Sites = None,
    capacity: given.Capacity = None,
    reread: given.Reread = False,
    fault: given.FaultSpec = None,
    xla: given.XlaOptions = None,
    plain: Annotated[
        bool, typer.Option(help="Also run it unobserved, and keep records of those results.")
    ] = True,
) -> None:
    """Run a module instrumented, and save or print its trace."""

    given.distinct(reads=[module, inputs], writes=[output, outputs])
    results, trace = hlosum.run(
        given.read_module(module), inputs, seed=given.seed_of(inputs, seed), platform=platform,
        lower=lower, compiler_options=given.compiler_options(xla), level=level, strict=strict,
        include=include, exclude=exclude, sites=sites, capacity=capacity, reread=reread,
        fault=given.fault_of(fault), plain=plain,
    )  # fmt: skip
    if outputs:
        array_files.save(outputs, results)
    _deliver(trace, output)


@app.command("compile")
def compile_for_gpu(
    module: given.Module,
    gpu: Annotated[str, typer.Option(metavar="NAME", help="It need not be present.")] = "h100",
    level: given.Level = "op",
    inputs: given.Inputs = None,
    include: given.Include = None,
    exclude: given.Exclude = None,
    xla: given.XlaOptions = None,
    json: given.Json = False,
) -> None:
    """Compile for a GPU, and print kernels, CUDA graphs and memory, before and after."""

    compat.request_no_accelerator()
    options = Options(level, include=include, exclude=exclude)
    found = costs.for_gpu(
        given.read_module(module), gpu, options, inputs, given.compiler_options(xla)
    )
    print(found.to_json() if json else found)


@app.command()
def decode(
    module: Annotated[str, typer.Argument(metavar="REWRITTEN", help="What `rewrite` wrote.")],
    log: Annotated[str, typer.Argument(metavar="LOG", help="Its last result, as .npy.")],
    output: Annotated[
        str | None, option("-o", "--output", metavar="OUT", help="Save the trace, not print it.")
    ] = None,
    plain: Annotated[
        str | None, option(metavar="FILE", help="The original module's results on that runtime.")
    ] = None,
) -> None:
    """Make a trace from the log that a rewritten module returned on any runtime."""
    given.distinct(reads=[module, log, plain], writes=[output])
    _deliver(hlosum.decode(given.read_module(module), log, plain=plain), output)


def _deliver(trace: "hlosum.Trace", output: str | None) -> None:
    if output is None:
        terminal.show(trace)
        return
    if output == "-" and sys.stdout.isatty():
        raise InputError("a trace is binary: name a file with -o, or use a pipe")
    trace.save(output)
    if not trace.complete:
        print(f"hlosum: {trace.lost} rows did not fit: give a larger --capacity", file=sys.stderr)
