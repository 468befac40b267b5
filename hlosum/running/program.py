"""The one path from a lowered module to a trace: instrument, compile, run, decode."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import jax

from hlosum.dialects import compat
from hlosum.dialects.mlir import contract
from hlosum.dialects.mlir import module as mlir
from hlosum.errors import CompileError, InputError, one_line
from hlosum.formats import limits, plan
from hlosum.formats.options import Options
from hlosum.formats.sites import SiteTable
from hlosum.gpu_runtime import fetch, known_answer, platforms
from hlosum.rewrite.kernel import stamping
from hlosum.rewrite.lowering import lower, migration
from hlosum.rewrite.op import calls as op_calls
from hlosum.running import kernel_hook, provenance, replicas, xla_options
from hlosum.traces.part import Part, Span
from hlosum.traces.trace import Trace


def compile_plain(lowering: compat.Lowering, options: Mapping[str, Any] | None = None) -> Any:
    with _xla_errors():
        return _compile(lowering, options or {})


def _compile(lowering: compat.Lowering, options: Mapping[str, Any]) -> Any:
    platform = platforms.platform_of(compat.devices_of(lowering)[0])
    return lowering.compile(xla_options.runnable(options, platform) or None)


@contextmanager
def _xla_errors() -> Iterator[None]:
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        raise CompileError(f"XLA cannot compile the program: {one_line(error)}") from error


class Program:
    """A lowered module, instrumented and compiled. Its executable returns the log last.

    The module may have been rewritten already, in which case it keeps its own options.
    """

    table: SiteTable

    def __init__(
        self,
        lowering: compat.Lowering,
        options: Options,
        compiler_options: Mapping[str, Any] | None = None,
        *,
        portable: bool = False,
    ) -> None:
        self.lowering, self.options = lowering, options
        self.devices = tuple(compat.devices_of(lowering))
        self._given, self._portable = dict(compiler_options or {}), portable
        self._spans: list[Span] = []
        self.platform, source = platforms.platform_of(self.devices[0]), lowering.stablehlo()
        rows = contract.table_of(source).rows if contract.is_instrumented(source) else options.rows
        self._kernels = None if portable else platforms.kernels(self.platform, rows)
        if self._kernels:
            self._kernels.load([])
        build = self._op_level if options.level == "op" else self._kernel_level
        self._log_taken: tuple[int, int] | None = None
        logging, self.executable, self._variants = build()
        self.call = compat.caller(logging, self.executable)
        self._shared_log = options.level == "op" and not self.table.column("per_device").any()

    def _op_level(self) -> tuple[compat.Lowering, Any, list[plan.Variant]]:
        with self._timed("rewrite"):
            module = mlir.clone(self.lowering.stablehlo())
            if contract.is_instrumented(module):
                self.table = contract.table_of(module)
            else:
                self.table = op_calls.instrument(
                    module, self.options, compat.name_of(self.lowering)
                )
            lowered = mlir.attribute(module.operation, contract.LOWERED)
            if lowered is None:
                lower.lower(module, self.table, self._kernels)
            elif lowered not in ("portable", self.platform):
                raise InputError(f"the module was lowered for {lowered}: run it on that platform")
            elif kernels := platforms.kernels(self.platform, self.table.rows):
                migration.update_calls(module, kernels)
        split = contract.MESH in module.operation.attributes
        logging = compat.with_log(self.lowering, module, split=split, taken=False)
        with self._timed("compile"):
            staged = contract.STAGED in module.operation.attributes
            options = self._compiler_options(Options.from_json(self.table.options), fused=staged)
            executable = compile_plain(logging, options)
        return logging, executable, plan.unspell(mlir.attribute(module.operation, contract.KERNELS))

    def _compiler_options(self, options: Options, *, fused: bool) -> dict[str, Any]:
        given = compat.compiler_options_of(self.lowering) | self._given
        given = xla_options.strict(given) if options.strict else given
        return xla_options.observed(given, self.platform, fused=fused)

    def _kernel_level(self) -> tuple[compat.Lowering, Any, list[plan.Variant]]:
        if self._kernels is None:
            raise InputError("level 'kernel' needs a CPU or a CUDA device: use level 'op'")
        name, trailing, rows = (
            compat.name_of(self.lowering),
            compat.closed_over(self.lowering),
            None,
        )
        while True:
            with self._timed("rewrite"):
                module = mlir.clone(self.lowering.stablehlo())
                stamp = stamping.stamp(module, self.options, name, trailing, rows)
            logging = compat.with_log(self.lowering, module, split=False, taken=True)
            compile = partial(_compile, logging, self._compiler_options(self.options, fused=True))
            try:
                with self._timed("compile"), _xla_errors():
                    executable = kernel_hook.compile_stamped(compile, stamp, self._kernels)
                break
            except stamping.LogTooSmall as small:
                rows = small.rows
        self.table, variants = stamping.read_back(compat.compiled_hlo(executable))
        if len(self.devices) > 1:
            self.table = replicas.labelled(self.table, executable, self.devices, trailing)
        self._log_taken = stamp.rows, self.table.rows.words
        return logging, executable, variants

    @property
    def log_bytes(self) -> int:
        """On each device."""
        aval, sharding = compat.placements(self.executable)[1][-1]
        return math.prod(sharding.shard_shape(aval.shape)) * aval.dtype.itemsize

    @contextmanager
    def _timed(self, name: str) -> Iterator[None]:
        start = time.time_ns()
        try:
            yield
        finally:
            self._spans.append(Span(name, start, time.time_ns() - start))

    @cached_property
    def provenance(self) -> dict[str, str]:
        """Asking for it readies the kernels, so no trace exists before they have been checked."""
        if self._kernels:
            probes = self.options.level == "kernel" and bool(
                self.options.fault or self.options.capture
            )
            known_answer.ready(self._kernels, self._variants, self.devices, probes=probes)
        compiler_options = compat.compiler_options_of(self.lowering) | self._given
        native = self._kernels.platform if self._kernels and self._variants else "portable"
        return provenance.describe(self.devices, compiler_options=compiler_options, lowering=native)

    def execute(
        self, arguments: Sequence[Any], step: int = 0, order: int = 0
    ) -> tuple[list[Any], Trace]:
        """Run on a function's flat arguments, without waiting for the device."""
        described, start = self.provenance, time.time_ns()
        taken = fetch.log_maker(self._log_taken, self.devices)() if self._log_taken else ()
        *result, the_log = self.call(*arguments, *taken)
        spans = [*self._spans, Span("dispatch", start, time.time_ns() - start)]
        self._spans = []
        parts = []
        for index, piece in fetch.logs_by_device(the_log, self.devices):
            device, source = self.devices[index], partial(fetch.to_host, piece, spans)
            parts.append(
                Part(
                    self.table, source, index, step, order, device.process_index, str(device), spans
                )
            )
            spans = []
            if self._shared_log:
                break
        return result, Trace(parts, described)

    @cached_property
    def can_rerun(self) -> bool:
        """Whether running again goes unnoticed, and finds its arguments still there."""
        module = self.lowering.stablehlo()
        return not (
            compat.touches_host(self.lowering) or mlir.has_effects(module) or mlir.donates(module)
        )

    def grown(self, trace: Trace, *, must_be_safe: bool = True) -> Program | None:
        """The program with room for all of `trace`'s run, if it lacked room and may be given it."""
        if not self._may_grow or (must_be_safe and not self.can_rerun) or trace.complete:
            return None
        return self.with_room(max(part.appended for part in trace.parts))

    def with_room(self, rows: int) -> Program | None:
        if not self._may_grow:
            return None
        options = replace(self.options, capacity=min(1 << rows.bit_length(), limits.LOG_ROWS))
        larger = Program(self.lowering, options, self._given, portable=self._portable)
        larger._sized_here = True
        return larger

    @cached_property
    def _may_grow(self) -> bool:
        """Processes compile in step with one another, so one cannot decide it alone."""
        fixed = self.options.capacity is not None and not self._sized_here
        full = self.table.exact or self.table.capacity == limits.LOG_ROWS
        rewritten = contract.is_instrumented(self.lowering.stablehlo())
        return not (fixed or full or rewritten or jax.process_count() > 1)

    _sized_here = False
    """Whether `options.capacity` came from an overflow, and not from the user."""
