"""Step time, compile time and peak memory, as ratios to plain `jit`, beside the peers."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax

import hlosum
from benchmarks import peers, timing
from benchmarks.workloads import WORKLOADS
from hlosum.dialects import compat
from hlosum.formats.options import Options
from hlosum.running.costs import peak_bytes
from hlosum.running.program import Program as Instrumented
from samples.common import Program

LEVELS = ("kernel", "op")


def chosen(only: str) -> Iterator[tuple[str, Program]]:
    for name, build in WORKLOADS.items():
        for size in ("small", "large"):
            if re.search(only, title := f"{name}, {size}"):
                yield title, build(size)
                jax.clear_caches()


def traced(program: Program, level: str) -> peers.Step:
    """The step includes fetching the log."""
    function = hlosum.trace(program[0], level=level)

    def step() -> Any:
        out, trace = function(*program[1])
        return jax.block_until_ready(out), trace.parts[0].words

    return step


def step_times(only: str, budget: float) -> None:
    names = (*LEVELS, "callback per op", "return every value", "checkify")
    timing.table("Step time", "plain, ms", *names, "op's added time / best peer's")
    for title, program in chosen(only):
        others = peers.callbacks(program), peers.returned(program), peers.checkified(program)
        steps = (*(traced(program, level) for level in LEVELS), *others)
        ways = {"plain": peers.plain(program)} | {
            n: s for n, s in zip(names, steps, strict=True) if s
        }
        times = timing.interleaved(ways, budget)
        floor, best = times["plain"], min(times[name] for name in names[2:4] if name in times)
        ratios = (times[name] / floor if name in times else "-" for name in names)
        timing.row(title, floor * 1e3, *ratios, (times["op"] - floor) / (best - floor))


def against_xla(only: str, budget: float) -> None:
    """On a GPU, beside XLA's own checks."""
    if jax.default_backend() != "gpu":
        return
    timing.table(
        "One output", "plain, ms", "kernel", "XLA's checksums", "XLA's NaN check", "added / XLA's"
    )
    for title, several in chosen(only):
        program = peers.one_output(several)
        with tempfile.TemporaryDirectory() as folder:
            tracing = {"xla_gpu_experimental_enable_checksum_tracing_on_thunks": True}
            ways = {
                "plain": peers.plain(program),
                "kernel": traced(program, "kernel"),
                "checksums": peers.plain(program, xla_dump_to=folder, **tracing),
                "nan": peers.plain(program, xla_gpu_detect_nan="DETECTION_MODE_WARNING"),
            }
            try:
                floor, *others = timing.interleaved(ways, budget).values()
            except jax.errors.JaxRuntimeError as error:
                timing.row(title, f"XLA failed: {str(error)[:200]!r}")
                continue
        added = (others[0] - floor) / (others[1] - floor)
        timing.row(title, floor * 1e3, *(each / floor for each in others), added)


def compile_costs(only: str, budget: float) -> None:
    """From a lowered function to a program that is ready to run, its kernels checked."""
    columns = (f"{level} {what}" for what in ("compile", "memory") for level in LEVELS)
    timing.table("Compile and peak memory", "plain, s", "plain, MB", *columns, "kernel's log, MB")
    for title, (function, arguments) in chosen(only):
        lowering = compat.lowering_of(jax.jit(function).lower(*arguments))
        made: dict[str, Any] = {}

        def compile(way: str, lowering: Any = lowering, made: dict[str, Any] = made) -> None:
            jax.clear_caches()
            if way == "plain":
                made[way] = lowering.compile({})
            else:
                made[way] = Instrumented(lowering, Options(way))
                assert made[way].provenance

        ways = {way: partial(compile, way) for way in ("plain", *LEVELS)}
        times, memory = timing.interleaved(ways, 0, rounds=3), peak_bytes(made["plain"])
        log = made["kernel"].log_bytes
        sizes = peak_bytes(made["kernel"].executable) - log, peak_bytes(made["op"].executable)
        ratios = *(times[level] / times["plain"] for level in LEVELS), *(n / memory for n in sizes)
        timing.row(title, times["plain"], memory / 1e6, *ratios, log / 1e6)
