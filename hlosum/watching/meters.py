"""Programs that measure arrays beside the job's own, which is never changed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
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


class Meter:
    """Each device measures its own pieces, so no device or host waits for another."""

    def __init__(
        self, numbers: Sequence[int], sites: Sequence[Site], devices: Sequence[Any]
    ) -> None:
        self.numbers = np.array(numbers, np.int64)
        """The sites that it measures."""
        kinds = tuple(
            "x".join([*map(str, site.shape), dtypes.BY_NAME[site.dtype].mlir]) for site in sites
        )
        self._calls = [_compiled(kinds, device) for device in devices] if kinds else []

    def __call__(self, pieces: Sequence[Sequence[Any]]) -> Reading:
        """`pieces` has the values for each device. This does not wait for them."""
        return Reading(self, [call(*own)[0] for call, own in zip(self._calls, pieces)])  # noqa: B905


class Reading(NamedTuple):
    meter: Meter
    logs: list[Any]
    """One for each device."""

    def rows(self, device: int) -> log.Words:
        """Waits for the device. The rows' tags are still the meter's own."""
        return np.asarray(self.logs[device])[log.HEAD : log.HEAD + len(self.meter.numbers)]


@lru_cache(maxsize=512)
def _compiled(kinds: tuple[str, ...], device: Any) -> Callable[..., list[Any]]:
    arguments = ", ".join(f"%x{i}: tensor<{kind}>" for i, kind in enumerate(kinds))
    text = f"module @hlosum_watch {{ func.func @main({arguments}) {{ return }} }}"
    with job_settings.set_aside():
        module = ir.Module.parse(text, jax_mlir.make_ir_context())
        inputs = entry.avals(mlir.signature(mlir.entry(module)).inputs)
        lowering = compat.lowering_of_module(module, "hlosum_watch", inputs, [], [device])
        program = Program(lowering, Options())
        program.provenance  # noqa: B018 (it checks the kernels)
    return program.call
