"""What hlosum costs on the host: calling, recording, rewriting, and starting the command."""

from __future__ import annotations

import subprocess
import sys
import tempfile
from functools import partial

import jax.numpy as jnp
from jax.extend.mlir import ir
from jax.interpreters import mlir

import hlosum
from benchmarks import peers, timing
from benchmarks.steps import LEVELS, traced
from benchmarks.workloads import chosen


def calling(only: str, budget: float) -> None:
    program = (jnp.negative, (jnp.ones(4),))
    ways = {"jit": peers.plain(program)} | {level: traced(program, level) for level in LEVELS}
    timing.table("Calling a tiny function again", *(f"{name}, µs" for name in ways))
    timing.row("negative", *(1e6 * each for each in timing.interleaved(ways, budget).values()))


def recording(only: str, budget: float) -> None:
    """The cost of a step that is passed over, and of one in a hundred that is not."""
    timing.table("record", "plain, ms", "step not recorded", "step recorded", "--every 100")
    for title, (function, arguments) in chosen(only or "transformer f32|mlp, large"):
        ways = {}
        for name in ("plain", "passed", "recorded"):
            named = lambda *arguments, function=function: function(*arguments)  # noqa: E731
            named.__name__ = name
            ways[name] = peers.plain((named, arguments))
        times = {}
        for name, every in (("passed", 10**9), ("recorded", 1)):
            with (
                tempfile.TemporaryDirectory() as to,
                hlosum.record(to, functions=name, every=every),
            ):
                floor, slower = timing.interleaved(
                    {n: ways[n] for n in ("plain", name)}, budget
                ).values()
            times[name] = slower / floor
        timing.row(
            title,
            floor * 1e3,
            *times.values(),
            f"{0.99 * times['passed'] + 0.01 * times['recorded']:.3f}",
        )


def rewriting(only: str, budget: float) -> None:
    timing.table("Rewriting text to text", "parse and print, s", "rewrite, s", "ratio")
    for count in (10_000, 100_000, 1_000_000):
        kind, names = "tensor<8x16xf32>", ("add", "multiply", "maximum", "subtract")
        ops = (f"%{i + 2} = stablehlo.{names[i % 4]} %{i + 1}, %{i} : {kind}" for i in range(count))
        text = "\n".join(
            [
                f"func.func @main(%0: {kind}, %1: {kind}) -> {kind} {{",
                *ops,
                f"return %{count + 1} : {kind}}}",
            ]
        )
        ways = {
            "floor": partial(ir.Module.parse, text, mlir.make_ir_context()),
            "ours": partial(hlosum.instrument, text),
        }
        printing = {name: partial(_printed, way) for name, way in ways.items()}
        floor, ours = timing.interleaved(printing, 0, rounds=3 if count < 10**6 else 1).values()
        timing.row(f"{count:,} ops", floor, ours, ours / floor)


def _printed(make: partial[ir.Module]) -> str:
    module = make()
    return module.operation.get_asm(enable_debug_info=True)


def starting(only: str, budget: float) -> None:
    def run(*arguments: str) -> peers.Step:
        return partial(
            subprocess.run, [sys.executable, *arguments], check=True, capture_output=True
        )

    with tempfile.TemporaryDirectory() as folder:
        hlosum.trace(jnp.tanh)(jnp.ones(4))[1].save(path := f"{folder}/a.hsum")
        commands = {"--help": [], "show": [path], "diff": [path, path]}
        ways = {name: run("-m", "hlosum", name, *rest) for name, rest in commands.items()}
        floor, *others = timing.interleaved(
            {"jax": run("-c", "import jax"), **ways}, budget
        ).values()
    timing.table("Starting", "import jax, s", *commands)
    timing.row("ratio", floor, *(each / floor for each in others))
