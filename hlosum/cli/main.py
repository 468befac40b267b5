"""The `hlosum` command. Commands import what they need when they run, so `--help` is quick."""

from __future__ import annotations

import io
import os
import signal
import sys
from typing import Annotated

import typer

import hlosum
from hlosum.cli import doctor, experiments, modules, ports, record, supervisor, verdicts, views
from hlosum.errors import HlosumError, one_line

BAD_INPUT = 2

app = typer.Typer(rich_markup_mode=None, add_completion=False, pretty_exceptions_enable=False)
for group in (modules, views, verdicts, ports, experiments, record, doctor):
    app.add_typer(group.app)


@app.callback(invoke_without_command=True)
def options(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
    debug: Annotated[bool, typer.Option("--debug", help="Show tracebacks and crashes.")] = False,
) -> None:
    """Find the op, and the line of your code, that first went wrong.

    Exit status: 0 same or clean, 1 different or found, 2 bad usage or input, 3 inconclusive.
    """
    if version:
        print(f"hlosum {hlosum.__version__}")
        raise typer.Exit()
    if context.invoked_subcommand is None:
        print(context.get_help(), file=sys.stderr)
        raise typer.Exit(BAD_INPUT)


def run(arguments: list[str]) -> int:
    """Run a command in this process, and return its exit status."""
    try:
        status = app(arguments, prog_name="hlosum", standalone_mode=False)
        sys.stdout.flush()
        return status or 0
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except Exception as error:
        if arguments[:1] == ["--debug"]:
            sys.excepthook(type(error), error, error.__traceback__)
        print(f"hlosum: {_explained(error)}", file=sys.stderr)
        return BAD_INPUT  # never Python's 1, which would read as a verdict


def _explained(error: Exception) -> str:
    if isinstance(error, HlosumError):
        return one_line(error, 2000)
    if hasattr(error, "format_message"):
        return f"{one_line(error.format_message()).rstrip('.')}: see --help"
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    if isinstance(error, MemoryError):
        return "out of memory: filter the sites, or give the log a smaller --capacity"
    return f"internal error, {type(error).__name__}: {one_line(error)} (`hlosum --debug` shows it)"


def main() -> None:
    arguments = sys.argv[1:]
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may not fit the locale's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    if arguments[:1] not in (["record"], ["--debug"]):
        supervisor.fork(BAD_INPUT)
    sys.exit(run(arguments))
