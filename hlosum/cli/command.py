"""Recording a whole command: what `hlosum record` hands down to each Python in it."""

from __future__ import annotations

__lazy_modules__ = [
    "hlosum.recording.recorder",
    "hlosum.recording.spool",
    "hlosum.watching.watcher",
]

import atexit
import fcntl
import json
import os
import sys
import tempfile
import warnings
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from hlosum.formats.options import Options
from hlosum.recording.recorder import Recorder
from hlosum.recording.spool import Destination
from hlosum.traces import folders
from hlosum.traces.selection import Selection
from hlosum.watching.watcher import Watcher

VARIABLE = "HLOSUM_RECORD"
_UNUSED_DESCRIPTOR, _DESCRIPTORS = 100, 1024
_SILENT = (
    "the command ended before any jitted call, or its Python never loaded hlosum "
    "(a launcher must add to PYTHONPATH and not replace it; -I, -E and -S ignore it)"
)


class Command(NamedTuple):
    """It travels in an environment variable, as JSON."""

    folder: str
    run: str
    pid: int
    """Of `hlosum record`, which becomes the command."""
    selection: str
    options: str
    """Empty for `hlosum watch`."""
    every: int | None

    @property
    def notes(self) -> Path:
        """A process that recorded nothing adds a line that says why."""
        return Path(self.folder) / (folders.RUNNING + self.run)

    def conclude(self) -> None:
        """If nothing was recorded, say why. Whoever deletes the notes does so, and nobody else."""
        with suppress(OSError):
            reasons = self.notes.read_text(errors="replace").splitlines()
            self.notes.unlink()
            if not folders.files(Path(self.folder)):
                why = "; ".join([*dict.fromkeys(reasons)][:5]) or _SILENT
                os.write(2, f"hlosum: nothing was recorded: {why}\n".encode())

    def conclude_at_exit(self) -> None:
        """From a process that outlives this one. It is not a child, which the job might wait for.

        A parent would have to pass signals on, and the job would get some of them twice.
        """
        self.notes.touch()
        with tempfile.TemporaryFile() as file:  # its lock outlasts `exec`, and no child has it
            lifeline = fcntl.fcntl(file, fcntl.F_DUPFD, _UNUSED_DESCRIPTOR)
        fcntl.lockf(lifeline, fcntl.LOCK_EX)
        with warnings.catch_warnings(action="ignore"):  # of NumPy's idle threads
            if child := os.fork():
                os.waitpid(child, 0)
                return
            try:
                if not os.fork():
                    os.setsid()
                    for first, stop in (0, 2), (3, lifeline), (lifeline + 1, _DESCRIPTORS):
                        os.closerange(first, stop)  # or a pipe that the job closes would stay open
                    fcntl.lockf(lifeline, fcntl.LOCK_EX)
                    self.conclude()
            finally:
                os._exit(0)


def start_from_environment(settings: str, *, worker: bool) -> None:
    """Record until this process exits."""
    command = Command(**json.loads(settings))
    selection = Selection.from_json(command.selection)
    to = Destination(Path(command.folder), command.run, selection, sys.__stderr__)
    if command.options:
        recorder = Recorder(to, Options.from_json(command.options), worker=worker, gives_way=True)
    else:
        recorder = Watcher(to, command.every, worker=worker, gives_way=True)
    recorder.start()

    @atexit.register
    def stop() -> None:
        if why := recorder.stop(getattr(sys, "last_exc", None)):
            with suppress(OSError), open(command.notes, "r+") as notes:
                notes.seek(0, os.SEEK_END)
                notes.write(why + "\n")
        if os.getpid() == command.pid:
            command.conclude()
