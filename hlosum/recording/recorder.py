"""Tracing every jitted computation of a program, with no edits to it."""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import jax

from hlosum.analysis.wording import count, listed
from hlosum.errors import InputError
from hlosum.formats.files import StrPath
from hlosum.formats.options import Fault, Options, Patterns
from hlosum.recording import identity, interception, job_settings
from hlosum.recording.observer import Observer, Unobservable, explained, interrupted
from hlosum.recording.spool import Destination, Spool, Step
from hlosum.traces import folders
from hlosum.traces.function import Function
from hlosum.traces.missed import Why
from hlosum.traces.selection import Selection

FORKED_LATE = "the process was forked after JAX had started, so XLA cannot compile in it"
_WARNINGS = 10

_active: list[Recorder] = []
"""The last one records. The one before it, if any, is that of `hlosum record`."""
_switching = threading.RLock()


def record(
    directory: StrPath,
    *,
    functions: Patterns = None,
    steps: str | range | None = None,
    every: int = 1,
    level: str = "kernel",
    strict: bool = False,
    include: Patterns = None,
    exclude: Patterns = None,
    sites: str | None = None,
    capacity: int | None = None,
    reread: bool = False,
    fault: Fault | None = None,
) -> AbstractContextManager[None]:
    """Stream a trace of each jitted call in a `with` block to `directory`, which `load` reads.

    A function's step is how many times it has been called before. `functions` are regular
    expressions for names, `steps` is a `range` or inclusive text such as `"100:200"`, and `every`
    keeps the steps that are its multiples. Other calls run as they always do. The remaining
    options are those of `trace`.

    The block's results and exceptions stay as they are, but `level="op"` may round differently.
    A call that cannot be observed runs plain, and is listed in `Trace.missed`. Forked workers are
    recorded too, and other subprocesses only by the command `hlosum record`.

    >>> import tempfile, hlosum
    >>> step = jax.jit(lambda x: x * 2)
    >>> with record(folder := tempfile.mkdtemp(), every=2):
    ...     results = [step(float(i)) for i in range(5)]
    >>> sorted({record.step for record in hlosum.load(folder).records})
    [0, 2, 4]
    """
    options = Options(
        level, strict, include=include, exclude=exclude, sites=sites, capacity=capacity,
        reread=reread, fault=fault,
    )  # fmt: skip
    selection = Selection.of(functions, steps, every)

    def made() -> Recorder:
        folder = folders.fresh(directory, own_rank())
        return Recorder(Destination(folder, os.urandom(6).hex(), selection, sys.stderr), options)

    return block(made)


def own_rank() -> int | None:
    """In a distributed job, whose other processes may have begun their files."""
    return jax.process_index() if jax.distributed.is_initialized() else None


@contextmanager
def block(made: Callable[[], Recorder]) -> Iterator[None]:
    recorder, failure = made(), None
    recorder.start()
    try:
        yield
    except BaseException as error:
        failure = error
        raise
    finally:
        if why := recorder.stop(failure):
            recorder.to.warn(f"nothing was recorded: {why}")
        del failure


class Recorder:
    """Counts the steps of each function, and has the selected ones observed and spooled."""

    def __init__(
        self, to: Destination, options: Options, *, worker: bool = False, gives_way: bool = False
    ) -> None:
        """With `gives_way`, the job may make a recording of its own meanwhile."""
        self.to, self.options, self._gives_way = to, options, gives_way
        self.spool, self.lock = Spool(to, worker=worker), threading.RLock()
        self._is_worker, self.forked_late, self.planted = worker, False, False
        self.misfit = ""
        self._functions, self._patches = identity.Functions(), ExitStack()
        self._seen: dict[str, None] = {}

    def start(self) -> None:
        with _switching:
            if _active and not _active[-1]._gives_way:
                raise InputError("this process is being recorded already: record it once")
            for outer in _active:
                outer._patches.close()
            _active.append(self)
            self._patch()

    def stop(self, failure: BaseException | None = None) -> str:
        """`failure` is what ended the job. Returns why nothing was recorded, if that is so."""
        with _switching:
            self._patches.close()
            _active.remove(self)
            for outer in _active:
                outer._patch()
                if self._seen:
                    outer._missed_as_a_whole(Why.UNOBSERVABLE, f"it is in {self.to.folder}")
        if isinstance(failure, FloatingPointError):  # which an eager op may have raised
            self._missed_as_a_whole(Why.RAISED, explained(failure))
        broken = not self.spool.is_open
        self.spool.close()
        self._report()
        if broken or self._is_worker or self.spool.calls > self.spool.missed.total():
            return ""
        if self.spool.calls:
            if len(folders.files(self.to.folder)) == 1:
                whys = " or ".join(dict.fromkeys(why for _, why in self.spool.missed))
                self.to.warn(f"nothing was recorded: every selected call {whys}")
            return ""
        if folders.files(self.to.folder):
            return ""
        if self._seen:
            return f"no call was selected; these ran: {listed(self._seen, 20)}"
        if jax.config.values["jax_disable_jit"]:
            return "jax_disable_jit is set"
        return "no jitted function was called, and single eager ops are not recorded"

    @property
    def _passes_over(self) -> bool:
        return self.to.selection.skips_steps

    def _patch(self) -> None:
        patches = interception.intercepting(self._meet, passing=self._passes_over)
        self._patches.enter_context(patches)

    def _meet(self, found: interception.Found) -> interception.StandIn | None:
        self._seen[found.name] = None
        return self._stand_in(found) if self.to.selection.wants_function(found.name) else None

    def _stand_in(self, found: interception.Found) -> interception.StandIn:
        return _Call(self, found)

    def identify(self, found: interception.Found) -> identity.Counted:
        try:
            return self._functions.identify(found)
        except Exception as error:  # the job's objects can do anything when looked at
            if interrupted(error):
                raise
            return self._functions.identify(found._replace(lowering=None))

    def _missed_as_a_whole(self, why: Why, detail: str) -> None:
        if job_settings.backends_have_started():
            devices, now = jax.local_devices()[:1], time.time_ns()
            self.spool.add(Step(Function("the job"), 0, devices, now, why=why, detail=detail))

    def _report(self) -> None:
        """At the end, since a job may check what it has printed."""
        missed = [x for x in self.spool.first_missed.values() if x.why == Why.UNOBSERVABLE]
        for first in missed[:_WARNINGS]:
            self.to.warn(first.described(self.spool.missed[first.function, first.why]))
        if missed[_WARNINGS:]:
            self.to.warn(f"and so did {count(len(missed) - _WARNINGS, 'other function')}")
        if self.options.fault and self.spool.calls and not (self.planted or self._is_worker):
            self.to.warn(f"the fault was not planted: {self.misfit or 'its step was not recorded'}")

    def after_fork(self) -> None:
        self.spool.abandon()
        self.spool, self.lock = Spool(self.to, worker=True), threading.RLock()
        self._is_worker = True
        self.forked_late = _started_before_fork


_started_before_fork = False


def _before_fork() -> None:
    global _started_before_fork
    _started_before_fork = bool(_active) and job_settings.backends_have_started()


def _after_fork() -> None:
    for recorder in _active:
        recorder.after_fork()


os.register_at_fork(before=_before_fork, after_in_child=_after_fork)


class _Call(interception.StandIn):
    def __init__(self, recorder: Recorder, found: interception.Found) -> None:
        super().__init__(found)
        self._recorder, self._counted = recorder, recorder.identify(found)
        self._devices = identity.devices_of(found)
        self._joint = identity.spans_processes(self._devices)
        self._observer = Observer(found, lambda size: recorder.spool.make_room(size))

    def passes_over(self, leaves: Sequence[Any]) -> bool:
        with self._recorder.lock:
            passes = not self._recorder.to.selection.wants_step(self._counted.steps)
            self._counted.steps += passes
        return passes

    def run(self, arguments: Sequence[Any]) -> Sequence[Any]:
        recorder, observer = self._recorder, self._observer
        if job_settings.forbids_execution():
            return self.plain(*arguments)
        with recorder.lock:
            number, self._counted.steps = self._counted.steps, self._counted.steps + 1
        # Ranks must run the same program, even if one of them has nowhere to write.
        if not (
            recorder.to.selection.wants_step(number) and (recorder.spool.is_open or self._joint)
        ):
            return self.plain(*arguments)
        step = Step(self._counted.function, number, self._devices, time.time_ns())
        detail = FORKED_LATE
        if not recorder.forked_late:
            observe = partial(observer.run, recorder.options.at_step(number), number, arguments)
            try:
                observed = self._unless_it_raises(step, observe)
            except Unobservable as refusal:
                detail = str(refusal)
            else:
                recorder.planted |= observer.planted
                recorder.misfit = observer.misfit or recorder.misfit
                recorder.spool.add(step._replace(observed=observed, calls_host=observer.calls_host))
                if job_settings.checks_results():
                    job_settings.check_results(self.plain.name, observed.results)
                return observed.results
        results = self._unless_it_raises(step, partial(self.plain, *arguments))
        recorder.spool.add(step._replace(why=Why.UNOBSERVABLE, detail=detail))
        return results

    def _unless_it_raises[T](self, step: Step, call: Callable[[], T]) -> T:
        try:
            return call()
        except Unobservable:
            raise
        except BaseException as error:
            self._recorder.spool.add(step._replace(why=Why.RAISED, detail=explained(error)))
            raise
