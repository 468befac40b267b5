"""`hlosum record`: become the user's command, with a recording waiting in each of its Pythons."""

__lazy_modules__ = [
    "hlosum.formats.options",
    "hlosum.recording.recorder",
    "hlosum.recording.selection",
    "hlosum.traces",
]

import atexit
import json
import os
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from hlosum.cli import arguments as given
from hlosum.cli.arguments import option
from hlosum.errors import InputError
from hlosum.formats.options import Options
from hlosum.recording.recorder import recording
from hlosum.recording.selection import Selection
from hlosum.traces import storage

_SETTINGS = "HLOSUM_RECORD"

app = typer.Typer()


@app.command(context_settings={"allow_interspersed_args": False})
def record(
    command: Annotated[list[str], typer.Argument(metavar="-- python train.py ARGS")],
    output: Annotated[str, option("-o", "--output", metavar="DIR", help="The folder to fill.")],
    function: Annotated[
        list[str] | None, option(metavar="REGEX", help="Only functions whose name matches.")
    ] = None,
    steps: Annotated[
        str | None, option(metavar="A:B", help="Only these calls of each, from 0 and inclusive.")
    ] = None,
    every: Annotated[int, typer.Option(metavar="N", help="Only every Nth call of each.")] = 1,
    level: given.Level = "kernel",
    include: given.Include = None,
    exclude: given.Exclude = None,
    sites: given.Sites = None,
    capacity: given.Capacity = None,
    reread: given.Reread = False,
    fault: given.FaultSpec = None,
) -> None:
    """Trace every jitted computation of a script, and exit with its status."""

    options = Options(
        level, include=include, exclude=exclude, sites=sites, capacity=capacity, reread=reread,
        fault=given.fault_of(fault),
    )  # fmt: skip
    Selection.of(function, steps, every)
    if command[0].endswith(".py") and not os.access(command[0], os.X_OK):
        raise InputError(f"{command[0]} is not a program: write `-- python {command[0]}`")
    settings = [str(storage.fresh_folder(output)), [function, steps, every], options.to_json()]
    path = filter(None, [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")])
    added = {_SETTINGS: json.dumps(settings), "PYTHONPATH": os.pathsep.join(path)}
    try:
        os.execvpe(command[0], command, os.environ | added)
    except OSError as error:
        raise InputError(f"cannot run {command[0]}: {error.strerror}") from None


def start_from_environment() -> None:
    """Record until this process exits."""

    folder, selection, options = json.loads(os.environ[_SETTINGS])
    until_exit = ExitStack()
    until_exit.enter_context(
        recording(Path(folder), Selection.of(*selection), Options.from_json(options))
    )
    atexit.register(until_exit.close)
