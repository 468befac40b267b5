"""Running edited copies of a subject's module, whose arguments and results need not be its own."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np
from jax.extend.mlir import ir

from hlosum.dialects import compat, effects
from hlosum.dialects.loading import entry
from hlosum.dialects.mlir import module as mlir
from hlosum.errors import DeviceError, one_line
from hlosum.formats.options import Options
from hlosum.running.growth import Growing
from hlosum.running.program import Program, compile_plain
from hlosum.running.subjects import Arrays, Subject
from hlosum.traces.trace import Trace


class Copy:
    """A module that takes the subject's arguments, and maybe some more after them.

    It is compiled with the subject's options, unless it is given its own.
    """

    def __init__(
        self, subject: Subject, module: ir.Module, options: Mapping[str, Any] | None = None
    ) -> None:
        signature, own = mlir.signature(mlir.entry(module)), subject.lowering
        self._avals, self._results = entry.avals(signature.inputs), entry.avals(signature.results)
        lowering = compat.lowering_of_module(
            module, compat.name_of(own), self._avals, self._results, compat.devices_of(own)
        )
        self._lowering = effects.with_callbacks(lowering, effects.callbacks_of(own))
        self._subject, self._donates = subject, mlir.donates(module)
        self._options = subject.compiler_options if options is None else options
        compat.load_lapack()

    def compiled(self) -> tuple[Callable[..., Arrays], int]:
        """What runs it on the further arguments, and the bytes that this takes on a device."""
        executable = compile_plain(self._lowering, self._options)
        call, inputs = compat.caller(self._lowering, executable), self._subject.module()[1]
        placed = [at for aval, at in compat.placements(executable)[0] if aval is not compat.TOKEN]
        with self._running():
            inputs = jax.device_put(inputs, placed[: len(inputs)], may_alias=not self._donates)

        def run(*more: Any) -> Arrays:
            with self._running():
                pairs = zip(call(*self._arguments([*inputs, *more])), self._results, strict=True)
                return [np.asarray(x) for x, aval in pairs if aval is not compat.TOKEN]

        sizes = executable.memory_analysis()
        return run, sizes.temp_size_in_bytes + sizes.output_size_in_bytes if sizes else 0

    def results(self) -> Arrays:
        return self.compiled()[0]()

    def trace(self, options: Options, *more: Any) -> Trace:
        growing = Growing(Program(self._lowering, options, self._options), on_copies=True)
        # On the host, so none is donated.
        arguments = self._arguments([*self._subject.module()[1], *more])
        with self._running():
            return growing.run(lambda program: program.execute(arguments))[1]

    def _arguments(self, arrays: Sequence[Any]) -> list[Any]:
        rest = iter(arrays)
        return [compat.new_token() if a is compat.TOKEN else next(rest) for a in self._avals]

    @contextmanager
    def _running(self) -> Iterator[None]:
        raised = self._subject.raised
        try:
            with jax.enable_x64(True):  # or 64-bit arguments would be narrowed in silence
                yield
        except jax.errors.JaxRuntimeError as error:
            raise DeviceError(f"a copy of the program failed: {one_line(error)}") from error
        finally:
            self._subject.raised = raised
