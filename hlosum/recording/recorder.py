"""Tracing every jitted computation of a program, with no edits to it."""

from __future__ import annotations

import copy
import itertools
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import jax

from hlosum.dialects import compat
from hlosum.errors import CompileError, InputError
from hlosum.formats.files import StrPath
from hlosum.formats.options import Options
from hlosum.recording.selection import Selection
from hlosum.recording.spool import Spool, warn
from hlosum.running.program import Program
from hlosum.traces import storage

_one_at_a_time = threading.Lock()
_DISPATCHERS = 256


@contextmanager
def record(
    directory: StrPath,
    *,
    functions: Any = None,
    steps: str | range | None = None,
    every: int = 1,
    level: str = "kernel",
    **options: Any,
) -> Iterator[None]:
    """Stream a trace of each jitted call in the block to `directory`, which `load` reads.

    A function's step is how many times it has been called before. `functions` are regular
    expressions for names, and `steps` is a `range` or inclusive text such as `"100:200"`. Other
    calls run as they always do. The remaining options are `hlosum.trace`'s.
    """
    selection, chosen = Selection.of(functions, steps, every), Options(level, **options)
    # The other processes of this run may have begun their files.
    own = jax.process_index() if jax.distributed.is_initialized() else None
    with recording(storage.fresh_folder(directory, own), selection, chosen):
        yield


@contextmanager
def recording(folder: Path, selection: Selection, options: Options) -> Iterator[None]:
    if not _one_at_a_time.acquire(blocking=False):
        raise InputError("this process is being recorded already: record it once")
    recorder = _Recorder(Spool(folder), selection, options)
    try:
        with compat.watching_compiles(recorder.watch), compat.intercepting_calls(recorder.run):
            yield
    finally:
        recorder.close()
        _one_at_a_time.release()


class _Recorder:
    def __init__(self, spool: Spool, selection: Selection, options: Options) -> None:
        self.spool, self.selection, self.options = spool, selection, options
        self._steps, self._lock, self._thread = Counter[str](), threading.Lock(), threading.local()
        self._dispatchers: dict[int, tuple[str, Callable[..., compat.JitOutcome]]] = {}
        self.order, self.planted = itertools.count(), False
        self._seen: dict[str, None] = {}
        self._calls: weakref.WeakSet[_Call] = weakref.WeakSet()

    def watch(self, lowering: compat.Lowering, executable: Any, compiler_options: Any) -> None:
        """Stand in for the call of an executable that JAX is about to use."""
        if _stand_in(executable) or not compat.is_users(lowering):
            return
        self._seen[name := compat.name_of(lowering)] = None
        if self.selection.wants_function(name):
            self._calls.add(call := _Call(self, lowering, executable, compiler_options))
            compat.set_call(executable, call)

    def next_step(self, name: str) -> int | None:
        """Count a call. None if it is to run plain."""
        if vars(self._thread).pop("counted", False):
            return None
        with self._lock:
            step, self._steps[name] = self._steps[name], self._steps[name] + 1
        return step if self.selection.wants_step(step) and self.spool.is_open else None

    def run(self, call: compat.JitCall) -> compat.JitOutcome:
        """Steps that are passed over go back to C++. In Python, each argument takes 18 µs."""
        name, dispatch = self._dispatchers.get(id(call.traced), ("", None))
        if dispatch and call.is_ordinary and self._passes_over(name):
            return dispatch(call.leaves)
        outcome = compat.run_in_python(call)
        if not dispatch and (stand_in := _stand_in(outcome.executable)):
            if len(self._dispatchers) >= _DISPATCHERS:  # each keeps its function alive
                self._dispatchers.clear()
            dispatch = compat.dispatcher(call, self._run_counted)
            self._dispatchers[id(call.traced)] = stand_in.name, dispatch
        return outcome

    def _passes_over(self, name: str) -> bool:
        with self._lock:
            passes = not self.selection.wants_step(self._steps[name])
            self._steps[name] += passes
        return passes

    def _run_counted(self, call: compat.JitCall) -> compat.JitOutcome:
        self._thread.counted = True
        try:
            outcome = compat.run_in_python(call)
        finally:
            self._thread.counted = False
        if stand_in := _stand_in(outcome.executable):
            compat.set_call(plain := copy.copy(outcome.executable), stand_in.plain)
            return outcome._replace(executable=plain)
        return outcome

    def close(self) -> None:
        for call in list(self._calls):
            compat.set_call(call.executable, call.plain)
        self.spool.close()
        if self._seen and not next(self.order):
            warn(
                f"no call was selected, so nothing was recorded; these ran: {', '.join(self._seen)}"
            )
        elif self.options.fault and not self.planted:
            warn("the fault was not planted: its step was not recorded")


def _stand_in(executable: compat.Executable | None) -> _Call | None:
    call = executable and compat.call_of(executable)
    return call if isinstance(call, _Call) else None


class _Call:
    """Counts a function's steps, and runs the chosen ones instrumented."""

    def __init__(
        self,
        recorder: _Recorder,
        lowering: compat.Lowering,
        executable: compat.Executable,
        compiler_options: Mapping[str, Any] | None,
    ) -> None:
        self.executable, self._recorder = executable, recorder
        self.plain: Callable[..., Any] = compat.call_of(executable)
        self.name, self._constants = compat.name_of(lowering), len(lowering.const_args)
        self._compile = partial(Program, lowering, compiler_options=compiler_options)
        self._programs: dict[Options, Program | None] = {}
        self._overflowed: dict[Program, int] = {}
        self._lock = threading.Lock()

    def __call__(self, *arguments: Any) -> Any:
        recorder = self._recorder
        step = recorder.next_step(self.name)
        if step is None or not (program := self._program(recorder.options.at_step(step))):
            return self.plain(*arguments)
        recorder.planted |= program.options.fault is not None
        recorder.spool.make_room(program.log_bytes)
        results, trace = program.execute(arguments[self._constants :], step, next(recorder.order))
        recorder.spool.add(trace, partial(self._overflowed.__setitem__, program))
        return results

    def _program(self, options: Options) -> Program | None:
        """A step cannot be run again, so an overflow makes room for the steps after it."""
        with self._lock:
            try:
                if options not in self._programs:
                    self._programs[options] = self._compile(options)
                elif (program := self._programs[options]) and program in self._overflowed:
                    needed = self._overflowed.pop(program)
                    self._programs[options] = program.with_room(needed) or program
            except CompileError as error:
                self._programs[options] = None
                self._recorder.spool.missed(f"{self.name} runs unrecorded: {error}")
            return self._programs[options]
