"""What a verdict costs: python -m benchmarks.verdicts

A live verdict with nothing to find is timed against one traced run, compiles included. Then `nan`
is timed against `diff` on the trace of a long loop, each in a fresh process.
"""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import hlosum
from benchmarks import diffing, timing
from samples import mlp, rnn, transformer


def cold(action: Callable[[], Any]) -> float:
    jax.clear_caches()
    return timing.seconds(action)


def live() -> None:
    timing.table(
        "Over a traced run, for each side",
        "find_nan",
        "compare",
        "compare with eager",
        "check_determinism",
    )
    for sample in (mlp, rnn, transformer):
        function, args = sample.build("small")

        def traced(function: Any = function, args: Any = args) -> None:
            len(hlosum.trace(function)(*args)[1].records)

        traced()  # generates the kernels, once in a process
        one = min(cold(traced), cold(traced))
        verdicts = [
            (partial(hlosum.find_nan, function, *args), 1),
            (partial(hlosum.compare, function, *args, b="jit"), 2),
            (partial(hlosum.compare, function, *args, rtol=1e-3), 2),
            (partial(hlosum.check_determinism, function, *args), 1),
        ]
        timing.row(sample.__name__, *(cold(ask) / one / sides for ask, sides in verdicts))


def drain(x: jax.Array) -> jax.Array:
    def step(total: jax.Array, row: jax.Array) -> tuple[jax.Array, None]:
        return 0.5 * total + jnp.sqrt(row), None

    return jax.lax.scan(step, x[0], x)[0]


def long_loops() -> None:
    timing.table("Trips, with a NaN after a tenth", "diff, s", "nan, s")
    with tempfile.TemporaryDirectory() as folder:
        a, b, traced = Path(folder, "a.hsum"), Path(folder, "b.hsum"), hlosum.trace(drain)
        for trips in (10_000, 100_000, 400_000):
            x = np.ones((trips, 4), np.float32)
            traced(x)[1].save(a)
            x[trips // 10] = -1
            traced(x)[1].save(b)
            commands = ("diff", a, b), ("nan", b)
            timing.row(f"{trips:,}", *(diffing.seconds("-m", "hlosum", *each) for each in commands))


if __name__ == "__main__":
    live()
    long_loops()
