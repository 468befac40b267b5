"""Programs that measure arrays beside the job's own, which is never changed."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from jax.extend.mlir import ir
from jax.interpreters import mlir as jax_mlir

from hlosum.dialects import compat
from hlosum.dialects.loading import entry
from hlosum.dialects.mlir import module as mlir
from hlosum.formats import dtypes, log
from hlosum.formats.options import Options
from hlosum.formats.sites import Site
from hlosum.recording import job_settings
from hlosum.running.program import Program

_STACK = 64


class Reading(NamedTuple):
    meter: Meter | LateMeter
    arrays: Sequence[Any]
    """A log for each device; or for a `LateMeter`, the values themselves."""


class Meter:
    """Each device measures its own pieces, so no device or host waits for another."""

    def __init__(
        self, numbers: Sequence[int], sites: Sequence[Site], devices: Sequence[Any]
    ) -> None:
        self.numbers = np.array(numbers, np.int64)
        """The sites that it measures."""
        arguments = ", ".join(f"%x{i}: {_type(site)}" for i, site in enumerate(sites))
        text = f"func.func @main({arguments}) {{ return }}"
        self._calls = [_compiled(text, device).call for device in devices] if sites else []

    def __call__(self, pieces: Sequence[Sequence[Any]]) -> Reading:
        """`pieces` has the values for each device. This does not wait for them."""
        return Reading(self, [call(*own)[0] for call, own in zip(self._calls, pieces)])  # noqa: B905

    def rows(self, readings: Sequence[Reading], device: int) -> Any:
        """For each reading, once it is ready. The rows' tags are still the meter's own."""
        own = slice(log.HEAD, log.HEAD + len(self.numbers))
        return [np.asarray(reading.arrays[device])[own] for reading in readings]


class LateMeter:
    """Keeps small values, and measures many steps' at once. Beside a tiny step on the CPU, a launch
    of its own would cost more than the step."""

    def __init__(
        self, numbers: Sequence[int], sites: Sequence[Site], devices: Sequence[Any]
    ) -> None:
        self.numbers, self._sites = np.array(numbers, np.int64), sites
        stacks = [_type(site, _STACK) for site in sites]
        slices = "\n".join(
            f"%y{i} = stablehlo.dynamic_slice %x{i}, %i{', %zero' * len(site.shape)},"
            f" sizes = {[1, *site.shape]} : ({stack}{', tensor<i32>' * (1 + len(site.shape))})"
            f" -> {_type(site, 1)}"
            for i, (site, stack) in enumerate(zip(sites, stacks, strict=True))
        )
        arguments = ", ".join(f"%x{i}: {each}" for i, each in enumerate(stacks))
        text = f"""func.func @main({arguments}) {{
          %zero = stablehlo.constant dense<0> : tensor<i32>
          %one = stablehlo.constant dense<1> : tensor<i32>
          %all = stablehlo.constant dense<{_STACK}> : tensor<i32>
          %done = stablehlo.while(%i = %zero) : tensor<i32> cond {{
            %more = stablehlo.compare LT, %i, %all : (tensor<i32>, tensor<i32>) -> tensor<i1>
            stablehlo.return %more : tensor<i1>
          }} do {{
            {slices}
            %next = stablehlo.add %i, %one : tensor<i32>
            stablehlo.return %next : tensor<i32>
          }}
          return
        }}"""
        self._program = _compiled(text, devices[0], "op:dynamic_slice")
        self._tags = 1 + np.flatnonzero(self._program.table.column("has_records"))

    def __call__(self, pieces: Sequence[Sequence[Any]]) -> Reading:
        return Reading(self, pieces[0])

    def rows(self, readings: Sequence[Reading], device: int) -> Any:
        count, found = len(readings), []
        stacks = [
            np.zeros((count + -count % _STACK, *site.shape), dtypes.BY_NAME[site.dtype].numpy)
            for site in self._sites
        ]
        for i, stack in enumerate(stacks):
            stack[:count] = [np.asarray(reading.arrays[i]) for reading in readings]
        for first in range(0, count, _STACK):
            words = np.asarray(self._program.call(*(x[first : first + _STACK] for x in stacks))[0])
            rows = words[log.HEAD : log.HEAD + words[0, log.CURSOR]]
            found.append(rows[np.isin(rows[:, log.TAG], self._tags)])
        return np.concatenate(found).reshape(-1, len(stacks), log.CURRENT.words)[:count]


def _type(site: Site, *leading: int) -> str:
    sizes = "".join(f"{size}x" for size in (*leading, *site.shape))
    return f"tensor<{sizes}{dtypes.BY_NAME[site.dtype].mlir}>"


@lru_cache(maxsize=512)
def _compiled(text: str, device: Any, include: str | None = None) -> Program:
    with job_settings.set_aside():
        module = ir.Module.parse(f"module @hlosum_watch {{ {text} }}", jax_mlir.make_ir_context())
        inputs = entry.avals(mlir.signature(mlir.entry(module)).inputs)
        lowering = compat.lowering_of_module(module, "hlosum_watch", inputs, [], [device])
        program = Program(lowering, Options(include=include))
        program.provenance  # noqa: B018 (it checks the kernels)
    return program
