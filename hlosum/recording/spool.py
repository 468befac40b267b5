"""Fetching logs and appending them to a file, off the thread that dispatches the steps."""

from __future__ import annotations

import queue
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import jax

from hlosum.errors import one_line
from hlosum.traces import storage
from hlosum.traces.trace import Trace

_IN_FLIGHT, _LARGE_LOG = 16, 2**24


def warn(message: str) -> None:
    """A recording never takes the job down with it."""
    with suppress(OSError):
        print(f"hlosum: {message}", file=sys.stderr)


class Spool:
    """This process's file of a recording. Every step is flushed, so a killed job keeps them."""

    def __init__(self, folder: Path) -> None:
        self.is_open, self._whole, self._folder = True, True, folder
        self._file: BinaryIO | None = None
        self._queue: queue.Queue[tuple[Trace, Callable[[int], None]] | None]
        self._queue = queue.Queue(_IN_FLIGHT)
        self._thread = threading.Thread(target=self._drain, name="hlosum", daemon=True)
        self._thread.start()

    def make_room(self, log_bytes: int) -> None:
        if log_bytes > _LARGE_LOG:
            self._queue.join()

    def add(self, trace: Trace, on_overflow: Callable[[int], None]) -> None:
        """`on_overflow` is told how many rows a log that was too small would have needed."""
        self._queue.put((trace, on_overflow))

    def missed(self, why: str) -> None:
        """Something ran that the file lacks, so it must not read as complete."""
        self._whole = False
        warn(why)

    def close(self) -> None:
        self._queue.put(None)
        self._thread.join()

    def _drain(self) -> None:
        while item := self._queue.get():
            self._guarded(self._write, *item)
            del item  # or its log would stay on the device until the next step
            self._queue.task_done()
        if self._file:
            self._guarded(lambda: self._writer.end(finished=self._whole))
            with suppress(OSError):
                self._file.close()

    def _guarded(self, action: Callable[..., None], *arguments: object) -> None:
        try:
            if self.is_open:
                action(*arguments)
                assert self._file is not None
                self._file.flush()
        except Exception as error:
            self.is_open = False
            warn(
                f"recording stopped, and the steps so far are in {self._folder}: {one_line(error)}"
            )

    def _write(self, trace: Trace, on_overflow: Callable[[int], None]) -> None:
        needed = max((part.appended for part in trace.parts if part.lost), default=0)
        if self._file is None:
            self._file = storage.new_file(self._folder, jax.process_index())
            self._writer = storage.Writer(self._file, trace.provenance, recording=True)
        for part in trace.parts:
            self._writer.add(part)
        if needed:
            on_overflow(needed)
