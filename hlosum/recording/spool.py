"""Fetching logs and appending them to a file, without holding up the thread that dispatches."""

from __future__ import annotations

import _thread
import os
import sys
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TextIO

import jax

from hlosum.formats import log
from hlosum.recording.identity import spans_processes
from hlosum.recording.observer import Observed, explained, interrupted
from hlosum.running import provenance
from hlosum.traces import folders, storage
from hlosum.traces.function import Function
from hlosum.traces.missed import Missed, Why
from hlosum.traces.part import Part
from hlosum.traces.selection import Selection

_IN_FLIGHT, _LARGE_LOG = 16, 2**24
WATCHED_BYTES = 2**26
"""When a watched job's file has this much, it replaces the one before it, and starts anew."""


class Destination(NamedTuple):
    folder: Path
    run: str
    """The same in all the processes of one recording."""
    selection: Selection
    errors: TextIO | None
    """Standard error, as it was before the job could redirect it."""
    watched: bool = False
    """Whether it is for `watch`, whose files are private, and do not grow for ever."""

    def warn(self, message: str) -> None:
        """Unbuffered, since Python exits with 120 if it cannot flush standard error."""
        with suppress(OSError, ValueError):
            if self.errors is sys.__stderr__:
                os.write(2, f"hlosum: {message}\n".encode(errors="replace"))
            elif self.errors:
                print(f"hlosum: {message}", file=self.errors)


class Step(NamedTuple):
    function: Function
    number: int
    devices: Sequence[Any]
    time_ns: int
    observed: Observed | None = None
    why: Why = Why.RAISED
    detail: str = ""
    calls_host: bool = False


class Logs(NamedTuple):
    """A call whose logs have been fetched."""

    kinds: Sequence[Part]
    """For each device, a part that lacks only its log and its place in the run."""
    step: int
    logs: log.Words
    local: bool


class Spool:
    """This process's file of a recording.

    A step that has finished is written before its call returns, so that a kill cannot lose it. A
    thread waits for the others. A `worker` waits itself, since pools end theirs without warning.
    """

    def __init__(self, to: Destination, *, worker: bool) -> None:
        self.is_open, self._to, self._worker = True, to, worker
        self.calls = 0
        self.missed = Counter[tuple[str, Why]]()
        self.first_missed: dict[tuple[str, Why], Missed] = {}
        self._file: BinaryIO | None = None
        self._writer: storage.Writer | None = None
        self._joint = self._joint_bytes = 0
        self._pending: deque[Step] = deque()
        self._changed = threading.Condition()
        self._has_thread = self._writing = self._closed = self._awaits_callback = False

    def make_room(self, log_bytes: int) -> None:
        if log_bytes > _LARGE_LOG:
            with self._changed:
                self._wait_for_at_most(0)

    def add(self, step: Step) -> None:
        at_once = self._worker or not step.observed or _are_ready(step.observed.results)
        if step.observed:  # whose results are the job's to let go of
            step = step._replace(observed=step.observed._replace(results=()))
        if at_once:
            step = _fetched(step)
        with self._changed:
            if at_once and step.observed:
                self._wait_for_at_most(0)
            if self._closed:
                return
            if at_once and not (self._writing or self._pending):
                self._write_here(step)
                return
            self._pending.append(step)
            self._changed.notify_all()
            if not self._has_thread:
                # Not a `threading.Thread`: a job may count its threads, or join them all.
                with suppress(RuntimeError):  # at exit; then `close` writes what is pending
                    _thread.start_new_thread(self._drain, ())
                    self._has_thread = True
            self._wait_for_at_most(_IN_FLIGHT)

    def add_many(self, calls: Iterable[Logs | Step]) -> None:
        """In a few microseconds each."""
        with self._changed:
            self._guarded(self._write_many, calls)

    def break_off(self, error: BaseException) -> None:
        def fail() -> None:
            raise error

        with self._changed:
            self._guarded(fail)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
            self._changed.wait_for(lambda: not (self._has_thread and self._pending))
            while self._pending:
                self._write_here(_fetched(self._pending.popleft()))
            if self._writer:
                self._guarded(self._writer.end)
            self.is_open = False
            self.abandon()

    def abandon(self) -> None:
        """In a forked child, the file is the parent's."""
        if self._file:
            with suppress(OSError):
                self._file.close()

    def _wait_for_at_most(self, steps: int) -> None:
        """Not for a step with a callback, which may be what is waiting here."""
        pending = self._pending
        if self._has_thread and not self._writing:
            self._changed.wait_for(lambda: len(pending) <= steps or self._awaits_callback)

    def _write_here(self, step: Step) -> None:
        self._writing = True  # a signal handler may make calls of its own
        try:
            self._guarded(self._write, step)
        finally:
            self._writing = False

    def _drain(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._pending or self._closed)
                if not self._pending:
                    return
                self._awaits_callback = self._pending[0].calls_host
                self._changed.notify_all()
            step = _fetched(self._pending[0])
            self._awaits_callback = False
            self._guarded(self._write, step)
            del step  # or its log would stay on the device until the next step
            with self._changed:
                self._pending.popleft()
                self._changed.notify_all()

    def _guarded(self, action: Callable[..., None], *arguments: object) -> None:
        if not self.is_open:
            return
        whole = self._writer.size if self._writer else 0
        try:
            action(*arguments)
        except BaseException as error:
            self.is_open = False
            if self._file:
                with suppress(OSError):  # a stray byte takes no room, and shows where it broke off
                    self._file.truncate(whole + 1 if whole else 0)
            kept = f"the steps so far are in {self._to.folder}" if whole else "nothing was recorded"
            self._to.warn(f"recording stopped, and {kept}: {explained(error)}")
            if interrupted(error):
                raise

    def _write(self, step: Step) -> None:
        call, local = self.calls, not spans_processes(step.devices)
        self.calls, self._joint = call + 1, self._joint + (not local)
        moment = storage.Moment(step.time_ns, self._joint, local)
        writer = self._opened(step.devices, step.observed)
        if step.observed is None:
            missed = Missed(step.function.label, step.number, call, step.why, step.detail)
            self.missed[missed.function, missed.why] += 1
            self.first_missed.setdefault((missed.function, missed.why), missed)
            writer.add(missed, moment)
            return
        parts = step.observed.trace.parts
        for part in parts:
            part.call, part.function = call, step.function
            writer.add(part, moment)
        if needed := max((part.appended for part in parts if part.lost), default=0):
            step.observed.on_overflow(needed)

    def _write_many(self, calls: Iterable[Logs | Step]) -> None:
        batch: list[storage.Logged] = []

        def flush() -> None:
            if batch:
                self._opened(jax.local_devices()).add_many(batch, time.time_ns())
                batch.clear()

        for each in calls:
            if isinstance(each, Step):
                flush()
                self._write(each._replace(time_ns=time.time_ns()))
                continue
            self._joint += not each.local
            place = each.step, self.calls, self._joint, each.local
            batch += [(kind, place, words) for kind, words in zip(each.kinds, each.logs)]  # noqa: B905
            self.calls += 1
            self._joint_bytes += 0 if each.local else each.logs.nbytes
            if self._joint_bytes >= WATCHED_BYTES:  # which it is on all ranks at once
                flush()
                self._start_anew()
        flush()
        if self._writer and self._writer.size >= WATCHED_BYTES * (2 if self._joint else 1):
            self._start_anew()

    def _start_anew(self) -> None:
        assert self._writer and self._file
        self._writer.end()
        self._file.close()
        folders.set_aside(Path(self._file.name))
        self._writer, self._file, self._joint_bytes = None, None, 0

    def _opened(self, devices: Sequence[Any], observed: Observed | None = None) -> storage.Writer:
        if self._writer is None:
            to = self._to
            facts = observed.trace.provenance if observed else provenance.describe(devices)
            facts = {**facts, "selection": to.selection.to_json()}
            self._file = folders.new_file(to.folder, jax.process_index(), worker=self._worker)
            if to.watched:
                os.fchmod(self._file.fileno(), 0o600)
            self._writer = storage.Writer(self._file, facts, to.run, worker=self._worker)
        return self._writer


def _are_ready(results: Sequence[Any]) -> bool:
    with suppress(jax.errors.JaxRuntimeError):  # of a step that has failed
        return next((each.is_ready() for each in results if hasattr(each, "is_ready")), False)
    return False


def _fetched(step: Step) -> Step:
    """Wait for its logs. A step that fails on the device takes them with it."""
    try:
        with jax.transfer_guard_device_to_host("allow"):
            for part in step.observed.trace.parts if step.observed else ():
                len(part.words)
    except Exception as error:
        if threading.get_ident() == threading.main_thread().ident and interrupted(error):
            raise
        return step._replace(observed=None, why=Why.RAISED, detail=explained(error))
    return step
