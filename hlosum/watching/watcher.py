"""Watching every jitted computation of a program, with no edits to it."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any

import jax

from hlosum.formats.files import StrPath
from hlosum.formats.options import Options, Patterns, whole
from hlosum.recording import identity, interception, job_settings, recorder
from hlosum.recording.observer import explained, interrupted, lowering_of
from hlosum.recording.spool import Destination, Step
from hlosum.traces import folders
from hlosum.traces.missed import Why
from hlosum.traces.selection import Selection
from hlosum.watching.journal import OUTSIDE, Call
from hlosum.watching.programs import Results, Watched
from hlosum.watching.rounds import Rounds


def watch(
    directory: StrPath, *, functions: Patterns = None, every: int | None = None
) -> AbstractContextManager[None]:
    """Keep a cheap record of each jitted call in a `with` block, and explain a step that goes bad.

    On a NaN, an inf, a spike, or replicas that disagree, the latest steps are run again with every
    kernel observed, and `directory` gets the verdict and a bundle. `find_nan` and `find_spike`
    read it. It holds weights and data, so only its owner can.

    `functions` are regular expressions for names. A large state is measured as often as 1% of the
    job's time allows, or in each step that is a multiple of `every`.

    >>> import tempfile, hlosum
    >>> step, x = jax.jit(lambda x: jax.numpy.sqrt(x) - 1), jax.numpy.float32(9)
    >>> with watch(folder := tempfile.mkdtemp()):
    ...     for _ in range(6):
    ...         x = step(x)
    >>> hlosum.find_nan(folder).first.step
    3
    """
    selection = Selection.of(functions, None, 1)
    stride = every if every is None else whole("every", every, least=1)

    def made() -> Watcher:
        folder = folders.fresh(directory, recorder.own_rank(), private=True)
        return Watcher(Destination(folder, os.urandom(6).hex(), selection, sys.stderr), stride)

    return recorder.block(made)


class Watcher(recorder.Recorder):
    """A recorder that leaves the job's executables as they are, and measures beside them."""

    def __init__(
        self, to: Destination, every: int | None, *, worker: bool = False, gives_way: bool = False
    ) -> None:
        super().__init__(to._replace(watched=True), Options(), worker=worker, gives_way=gives_way)
        self._every = every
        self.rounds: Rounds | None = Rounds(self.spool, self.to, every)
        self.thread = _Thread()

    @property
    def _passes_over(self) -> bool:
        return True

    def _meet(self, found: interception.Found) -> interception.StandIn | None:
        return None if self.thread.is_ours else super()._meet(found)

    def _stand_in(self, found: interception.Found) -> interception.StandIn:
        return _Call(self, found)

    def stop(self, failure: BaseException | None = None) -> str:
        try:
            if rounds := self.rounds:
                self.guarded(rounds.finish, failure is None)
        except BaseException as error:  # a second Ctrl-C, in a replay
            with suppress(type(error)):
                self.spool.break_off(error)
            raise
        finally:
            self.rounds = None
            why = super().stop(failure)
        return why

    def after_fork(self) -> None:
        """A child cannot use its parent's arrays."""
        super().after_fork()
        self.rounds = Rounds(self.spool, self.to, self._every)

    def guarded[T](self, action: Callable[..., T], *arguments: Any) -> T | None:
        """hlosum's own work. If that fails, the job goes on unwatched."""
        thread = self.thread
        was_ours, thread.is_ours = thread.is_ours, True
        try:
            return action(*arguments)
        except Exception as error:
            if interrupted(error):
                raise
            self.rounds = None
            self.spool.break_off(error)
            return None
        finally:
            thread.is_ours = was_ours


_UNWATCHED = (None, False)
"""The ticket of a call after watching has stopped."""


class _Thread(threading.local):
    is_ours = False
    """Whether what runs now is hlosum's."""
    in_a_call = False


class _Call(interception.StandIn):
    minds_executable = True

    def __init__(self, watcher: Watcher, found: interception.Found) -> None:
        super().__init__(found)
        self._watcher, self._counted = watcher, watcher.identify(found)
        self._devices = identity.devices_of(found)
        self._program: Watched | None = None
        self._why = recorder.FORKED_LATE
        try:
            if not watcher.forked_late:
                self._constants = len(lowering_of(found).const_args)
                with job_settings.set_aside():
                    self._program = Watched(found, self._counted.function, self.plain)
        except Exception as error:
            if interrupted(error):
                raise
            self._why = explained(error)
        if watcher.rounds:  # a new phase of the job may need the room of the last one's state
            watcher.guarded(watcher.rounds.settle)

    def passes_over(self, leaves: Sequence[Any]) -> Any:
        if not self._watcher.rounds:
            return _UNWATCHED
        if not self._program or self._program.has_refs or self._watcher.thread.is_ours:
            return None
        return self._watcher.guarded(self._begin, leaves, True)

    def run(self, arguments: Sequence[Any]) -> Sequence[Any]:
        watcher, ticket = self._watcher, None
        if watcher.rounds and not (watcher.thread.is_ours or job_settings.forbids_execution()):
            if self._program:
                ticket = watcher.guarded(self._begin, arguments[self._constants :], False)
            else:
                step = Step(self._counted.function, self._count(), self._devices, 0)
                watcher.guarded(
                    watcher.rounds.miss, step._replace(why=Why.UNOBSERVABLE, detail=self._why)
                )
        if not ticket:
            return self.plain(*arguments)
        try:
            results = self.plain(*arguments)
        except BaseException as error:
            self.failed(ticket, error)
            raise
        self.passed(ticket, results)
        return results

    def _count(self) -> int:
        with self._watcher.lock:
            self._counted.steps += 1
            return self._counted.steps - 1

    def _begin(self, leaves: Sequence[Any], in_haste: bool) -> tuple[Any, ...] | None:
        """`in_haste`, the call may yet turn out to be another executable's, so none is measured."""
        program, rounds, thread = self._program, self._watcher.rounds, self._watcher.thread
        assert program and rounds
        inputs, track = program.inputs_of(leaves), rounds.track(program)
        with rounds.lock:
            links = track.journal.links(inputs)
            gives_away = OUTSIDE in [links[i] for i in program.donated]
            if gives_away and in_haste:
                return None
            rounds.supersede(program)
            call = track.journal.begin(program, inputs, links)
        call.step = self._count()
        if gives_away:
            call.readings.append(program.measure(inputs, call.given, (), Results.NONE))
        nested, thread.in_a_call = thread.in_a_call, True
        return call, leaves, inputs, nested

    def passed(self, ticket: Any, results: Sequence[Any]) -> None:
        self._watcher.thread.in_a_call = ticket[-1]
        if self._watcher.rounds:
            self._watcher.guarded(self._end, *ticket, results)

    def failed(self, ticket: Any, error: BaseException) -> None:
        self._watcher.thread.in_a_call = ticket[-1]
        if rounds := self._watcher.rounds:
            ticket[0].raised = explained(error)
            ticket[0].checks = self.plain.has_host_callbacks or _is_of_nans(error)
            self._watcher.guarded(rounds.add, ticket[0], False)

    def _end(
        self, call: Call, leaves: Any, inputs: Any, nested: bool, results: Sequence[Any]
    ) -> None:
        program, rounds = self._program, self._watcher.rounds
        assert program and rounds
        call.program, track = program, rounds.track(program)
        results = program.results_of(leaves, results)
        with rounds.lock:
            track.journal.end(call, results)
        full = not call.step % track.stride(program)
        given = () if call.readings else call.given
        which = Results.ALL if full else Results.SMALL
        if (
            not full
            and track.pace.is_brisk
            and len(call.held) >= len(given)
            and program.may_wait(given)
        ):
            which, inputs = Results.LATER, {i: call.held[i].value for i in given}
        try:
            call.readings.append(program.measure(inputs, given, results, which))
        except (jax.errors.JaxRuntimeError, ValueError) as error:  # the step itself has failed
            call.raised, call.checks = explained(error), self.plain.has_host_callbacks
        if not full:
            call.unmeasured = results
        # A callback's thread must not wait for the step that is waiting for it.
        rounds.add(call, not nested)


def _is_of_nans(error: BaseException) -> bool:
    return isinstance(error, FloatingPointError | job_settings.FoundNan)
