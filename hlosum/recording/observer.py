"""Running one executable's calls instrumented, so that the job cannot tell.

Whatever goes wrong on hlosum's side, the plain executable runs, and the call is missed.
"""

from __future__ import annotations

__lazy_modules__ = ["hlosum.frontends", "hlosum.running.program"]

import signal
import threading
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax

from hlosum.dialects import compat
from hlosum.dialects.mlir import module as mlir
from hlosum.errors import CompileError, HlosumError, InputError, one_line
from hlosum.formats.options import Options
from hlosum.frontends import names
from hlosum.recording import job_settings
from hlosum.recording.interception import Found
from hlosum.running.program import Program
from hlosum.traces.trace import Trace

_NO_MODULE = "JAX has its executable and not its module: compile it while the recording is on"


class Observed(NamedTuple):
    results: Sequence[Any]
    trace: Trace
    on_overflow: Callable[[int], None]
    """To be told how many rows a log that was too small would have needed."""


class Unobservable(Exception):
    """Nothing has run, or nothing that running the plain executable would repeat."""


class Observer:
    def __init__(self, found: Found, make_room: Callable[[int], None]) -> None:
        self._executable = found.executable
        self._compiler_options, self._make_room = found.compiler_options, make_room
        self._found, self._names = found._replace(call=None), argument_names(found)
        self._programs: dict[Options, Program | str] = {}
        """Or why there is none."""
        self._overflowed: dict[Program, int] = {}
        self._has_run: set[Program] = set()
        self._lock = threading.RLock()
        self.calls_host = bool(found.executable.unsafe_call.has_host_callbacks)
        self.misfit = ""
        """Why the fault cannot be planted in this program."""
        self.planted = False

    def run(self, options: Options, step: int, arguments: Sequence[Any]) -> Observed:
        """Raises `Unobservable`, or what the job's own call raises."""
        program = self._program(options)
        if isinstance(program, str):
            raise Unobservable(program)
        self._make_room(program.log_bytes)
        try:
            with ExitStack() as stack:
                if program not in self._has_run:
                    stack.enter_context(job_settings.hushed())
                if job_settings.checks_results():
                    stack.enter_context(job_settings.unchecked())
                results, trace = program.execute(
                    arguments[len(program.lowering.const_args) :], step
                )
        except Exception as error:
            if interrupted(error) or self._may_have_run(program, error, arguments):
                raise
            raise Unobservable(explained(error)) from None
        self._has_run.add(program)
        self.planted |= program.options.fault is not None
        return Observed(results, trace, partial(self._overflowed.__setitem__, program))

    def _may_have_run(self, program: Program, error: Exception, arguments: Sequence[Any]) -> bool:
        if any(map(job_settings.is_deleted, arguments)):
            return True
        alone = all(device.process_index == jax.process_index() for device in program.devices)
        seen = compat.touches_host(program.lowering) or mlir.has_effects(
            program.lowering.stablehlo()
        )
        return isinstance(error, jax.errors.JaxRuntimeError) and (seen or not alone)

    def _program(self, options: Options) -> Program | str:
        """A step cannot be run again, so an overflow makes room for the steps after it."""
        with self._lock:
            program = self._programs.get(options)
            if program is None:
                program = self._programs[options] = self._attempt(partial(self._compile, options))
            elif isinstance(program, Program) and program in self._overflowed:
                larger = self._attempt(partial(program.with_room, self._overflowed.pop(program)))
                if isinstance(larger, Program):
                    self._has_run.discard(program)
                    program = self._programs[options] = larger
            return program

    def _compile(self, options: Options) -> Program:
        try:
            return Program(
                names.renamed(lowering_of(self._found), self._names),
                options,
                self._compiler_options,
            )
        except InputError as error:
            if options.fault is None:
                raise
            self.misfit = one_line(error)  # it may be meant for another function
            return self._compile(replace(options, fault=None))

    def _attempt(self, compile: Callable[[], Program | None]) -> Program | str:
        try:
            with job_settings.set_aside():
                if not (program := compile()):
                    return ""
                program.provenance  # noqa: B018 (it checks the kernels)
            if not _same_results(self._executable, program.executable):
                raise CompileError("with a log, XLA would shard or lay out its results differently")
        except Exception as error:
            if interrupted(error):
                raise
            return explained(error)
        return program


def lowering_of(found: Found) -> compat.Lowering:
    if found.lowering is None:
        raise CompileError(_NO_MODULE)
    return found.lowering


def argument_names(found: Found) -> Mapping[str, str]:
    if call := found.call:
        with suppress(ImportError):  # which compiling will meet again, and report
            return names.argument_names(call.function, call.args, call.kwargs)
    return {}


def _same_results(plain: compat.Executable, logging: compat.Executable) -> bool:
    ours, theirs = compat.placements(logging)[1], compat.placements(plain)[1]
    return [*logging._xla_out_layouts][:-1] == [*plain._xla_out_layouts] and all(
        aval is compat.TOKEN or a.is_equivalent_to(b, aval.ndim)
        for (aval, a), (_, b) in zip(ours[:-1], theirs, strict=True)
    )


def explained(error: BaseException) -> str:
    kind = "" if isinstance(error, HlosumError) else f"{type(error).__name__}: "
    return one_line(f"{kind}{error}".removesuffix(": "))


def interrupted(error: BaseException) -> bool:
    """Whether one of the job's signal handlers raised it, as a timeout does. It is the job's."""
    handlers = {getattr(signal.getsignal(n), "__code__", None) for n in signal.valid_signals()}
    stack = traceback.walk_tb(error.__traceback__)
    return not isinstance(error, Exception) or any(frame.f_code in handlers for frame, _ in stack)
