"""`record` and `watch`: become the user's command, with a recorder in each of its Pythons."""

__lazy_modules__ = [
    "hlosum.formats.options",
    "hlosum.cli.command",
    "hlosum.traces",
    "hlosum.traces.selection",
]

import json
import os
import shutil
import signal
from pathlib import Path
from typing import Annotated

import typer

from hlosum.cli import arguments as given
from hlosum.cli.arguments import option
from hlosum.cli.command import VARIABLE, Command
from hlosum.errors import InputError
from hlosum.formats.options import Options, whole
from hlosum.traces import folders
from hlosum.traces.selection import Selection

app = typer.Typer()

Script = Annotated[list[str], typer.Argument(metavar="-- python train.py ARGS")]
Folder = Annotated[str, option("-o", "--output", metavar="DIR", help="The folder to fill.")]


@app.command(context_settings={"allow_interspersed_args": False})
def record(
    command: Script,
    output: Folder,
    function: given.Functions = None,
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
    _become(command, output, Selection.of(function, steps, every), options=options.to_json())


@app.command(context_settings={"allow_interspersed_args": False})
def watch(
    command: Script,
    output: Folder,
    function: given.Functions = None,
    every: Annotated[
        int | None, option(metavar="N", help="Measure a large state in every Nth step [by cost].")
    ] = None,
) -> None:
    """Watch a script cheaply, explain a step that goes bad, and exit with its status."""
    if every is not None:
        whole("every", every, least=1)
    _become(command, output, Selection.of(function, None, 1), every=every)


def _become(
    command: list[str],
    output: str,
    selection: "Selection",
    options: str = "",
    every: int | None = None,
) -> None:
    """With no `options`, the command is watched."""
    if not shutil.which(command[0]):
        if command[0].endswith(".py"):
            raise InputError(f"{command[0]} is not a program: write `-- python {command[0]}`")
        why = "Permission denied" if os.path.exists(command[0]) else "No such file or directory"
        raise InputError(f"cannot run {command[0]}: {why}")
    folder, run = str(folders.fresh(output, private=not options)), os.urandom(6).hex()
    recorded = Command(folder, run, os.getpid(), selection.to_json(), options, every)
    path = filter(None, [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")])
    added = {VARIABLE: json.dumps(recorded._asdict()), "PYTHONPATH": os.pathsep.join(path)}
    recorded.conclude_at_exit()
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and so would the command
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, os.environ | added)
    except OSError as error:
        recorded.notes.unlink(missing_ok=True)
        raise InputError(f"cannot run {command[0]}: {error.strerror}") from None
