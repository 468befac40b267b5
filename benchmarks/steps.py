"""Step time, compile time and peak memory, as ratios to plain `jit`, beside the peers."""

from __future__ import annotations

import tempfile
from functools import partial
from typing import Any

import jax

import hlosum
from benchmarks import peers, targets, timing
from benchmarks.workloads import TRAINING, chosen
from hlosum.dialects import compat
from hlosum.formats.options import Options
from hlosum.running.costs import peak_bytes
from hlosum.running.program import Program as Instrumented
from samples.common import Program

LEVELS = ("kernel", "op")


def traced(program: Program, level: str) -> peers.Step:
    """The step includes fetching the log."""
    function = hlosum.trace(program[0], level=level)

    def step() -> Any:
        out, trace = function(*program[1])
        return jax.block_until_ready(out), trace.parts[0].words

    return step


def step_times(only: str, budget: float) -> None:
    """On the large programs."""
    names = ("hash inside jit", "return, then hash", "callback per op")
    timing.table("Large step", "plain, ms", *LEVELS, *names, "op's added time / best peer's")
    for title, program in chosen(only, ["large"]):
        slow = title.startswith("transformer") and peers.callbacks(program)  # the README's column
        others = peers.hashed_inside(program), peers.returned(program), slow
        ways = {"plain": peers.plain(program)} | {level: traced(program, level) for level in LEVELS}
        ways |= {name: step for name, step in zip(names, others, strict=True) if step}
        times = timing.interleaved(ways, budget)
        floor, best = times["plain"], min((times[n] for n in names if n in times), default=None)
        share = (times["op"] - floor) / (best - floor) if best else "-"
        ratios = (times[name] / floor if name in times else "-" for name in (*LEVELS, *names))
        timing.row(title, floor * 1e3, *ratios, share)
        if not isinstance(share, str):
            targets.note("peer", share)
        for level in LEVELS if title.startswith(TRAINING) else ():
            targets.note(f"training {level}", times[level] / floor)


def small_step_times(only: str, budget: float) -> None:
    timing.table("Small step", "plain, ms", *LEVELS)
    for title, program in chosen(only, ["small"]):
        ways = {"plain": peers.plain(program)} | {level: traced(program, level) for level in LEVELS}
        floor, kernel, op = timing.interleaved(ways, budget / 3).values()
        timing.row(title, floor * 1e3, kernel / floor, op / floor)
        targets.note("small", kernel / floor)


def against_xla(only: str, budget: float) -> None:
    """On a GPU, beside XLA's own checks."""
    if jax.default_backend() != "gpu":
        return
    timing.table(
        "One output", "plain, ms", "kernel", "XLA's checksums", "XLA's NaN check", "added / XLA's"
    )
    for title, several in chosen(only, ["large"]):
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
        targets.note("xla", added)


def compile_costs(only: str, budget: float) -> None:
    """From a lowered function to a program that is ready to run, its kernels checked."""
    columns = [f"{what} {level}" for what in ("compile", "memory") for level in LEVELS]
    timing.table("Compile and peak memory", "plain, s", "plain, MB", *columns)
    for title, (function, arguments) in chosen(only, ["large"]):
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
        times, memory = timing.interleaved(ways, 0, rounds=2), peak_bytes(made["plain"])
        sizes = (peak_bytes(made[level].executable) - made[level].log_bytes for level in LEVELS)
        ratios = *(times[level] / times["plain"] for level in LEVELS), *(n / memory for n in sizes)
        timing.row(title, times["plain"], memory / 1e6, *ratios)
        for column, ratio in zip(columns, ratios, strict=True):
            targets.note(column, ratio)
