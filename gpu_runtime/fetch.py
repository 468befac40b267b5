"""Making a log on the devices, and getting it from them."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from jax.extend.mlir import ir
from jax.interpreters import mlir as jax_mlir

from hlosum.dialects import compat
from hlosum.formats import log
from hlosum.traces.part import Span


@lru_cache(maxsize=64)
def log_maker(shape: tuple[int, int], devices: tuple[Any, ...]) -> Callable[[], list[Any]]:
    """A program that returns an empty log on each device, for a kernel-level program to take."""
    kind = f"tensor<{shape[0]}x{shape[1]}xui32>"
    text = f"""module @hlosum_log attributes {{mhlo.num_partitions = {len(devices)} : i32}} {{
      func.func @main() -> {kind} {{
        %zero = stablehlo.constant dense<0> : tensor<ui32>
        %log = stablehlo.broadcast_in_dim %zero, dims = [] : (tensor<ui32>) -> {kind}
        return %log : {kind}
      }}
    }}"""
    module = ir.Module.parse(text, jax_mlir.make_ir_context())
    lowering = compat.lowering_of_module(module, "hlosum_log", [], [], devices)
    lowering = compat.with_log(lowering, module, split=False, taken=False)
    return compat.caller(lowering, lowering.compile())


def logs_by_device(the_log: Any, devices: Sequence[Any]) -> Iterator[tuple[int, Any]]:
    """This process's pieces of a log, each with its device's position in the program.

    At kernel level JAX takes the log for replicated, though every device wrote its own.
    """
    if len(devices) == 1:
        yield 0, the_log
    else:
        pieces = {shard.device: shard.data for shard in the_log.addressable_shards}
        yield from ((i, pieces[device]) for i, device in enumerate(devices) if device in pieces)


def to_host(piece: Any, spans: list[Span]) -> log.Words:
    """Wait for one device's log. On the CPU this copies nothing."""
    start = time.time_ns()
    words = np.asarray(piece)
    if not any(span.name == "fetch" for span in spans):
        spans.append(Span("fetch", start, time.time_ns() - start))
    return words
