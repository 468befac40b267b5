"""`nan` against `diff` on the trace of a long loop, each in a fresh process.

python -m benchmarks.verdicts
"""

import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import hlosum
from benchmarks import diffing, timing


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
    long_loops()
