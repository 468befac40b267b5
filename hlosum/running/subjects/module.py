"""A module as a subject."""

from __future__ import annotations

from typing import Any

import numpy as np
from jax.extend.mlir import ir

from hlosum.dialects.loading.read import read
from hlosum.dialects.mlir import contract
from hlosum.errors import InputError
from hlosum.running.modules import Runner
from hlosum.running.program import Program
from hlosum.running.state import Arrays
from hlosum.running.subjects.side import Side, device_named
from hlosum.running.subjects.subject import Subject
from hlosum.traces.trace import Trace


class ModuleSubject(Subject):
    def __init__(self, side: Side, inputs: Any, seed: int) -> None:
        super().__init__(side)
        one = not isinstance(side.device, str | None) or ":" in (side.device or "")
        devices = [device_named(side.device)] if one else side.device
        self._bound = Runner(read(side.function), inputs, seed, devices)
        self.lowering = self._bound.lowering
        self.seed = self._bound.seed
        if contract.is_instrumented(self._bound.module):
            raise InputError("the module is instrumented already: start from the original")

    def plain(self) -> Arrays | None:
        return None if self.eager else self._bound.plain(self._given)

    def edited(self, module: ir.Module) -> Arrays:
        return self._bound.edited(module, self._given)

    def module(self) -> tuple[ir.Module, Arrays]:
        return self._bound.module, [np.asarray(x) for x in self._bound.inputs]

    def _execute(self, program: Program) -> tuple[Arrays, Trace]:
        return self._bound.execute(program)
