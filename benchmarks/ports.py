"""How matching by value grows: python -m benchmarks.ports [TRIPS ...]

Two recurrent nets, one the transpose of the other, with a wrong gate on the last trip but ten.
"""

import sys
import time
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import hlosum
from hlosum.analysis.diff.estimate import Tolerance
from hlosum.analysis.matching import review
from hlosum.analysis.matching.explanation import Match


def original(w: jax.Array, xs: jax.Array) -> jax.Array:
    def step(h: jax.Array, x: jax.Array) -> tuple[jax.Array, None]:
        gate = jax.nn.sigmoid(x @ w)
        return gate * h + jnp.tanh(h @ w + x), None

    return lax.scan(step, xs[0], xs)[0]


def port(w: jax.Array, xs: jax.Array) -> jax.Array:
    def step(t: jax.Array, h: jax.Array) -> jax.Array:
        x = xs[t].T
        gate = (jnp.tanh(w.T @ x / 2) + 1) / 2
        kept = h * gate * jnp.where(t == len(xs) - 10, 2, 1)
        return jnp.tanh(x + w.T @ h) + kept

    return lax.fori_loop(0, len(xs), step, xs[0].T).T


def main() -> None:
    rng = np.random.default_rng(0)
    for trips in map(int, sys.argv[1:] or (700, 7000, 28000)):
        args = [np.float32(rng.normal(size=s) / 8) for s in ((8, 8), (trips, 4, 8))]
        a, b = (hlosum.trace(function)(*args)[1].parts[0] for function in (port, original))
        start = time.process_time()
        cause = review.at_results(Match(a, b, Tolerance(1e-4)), {0}).cause()
        seconds = time.process_time() - start
        tracemalloc.start()
        review.at_results(Match(a, b, Tolerance(1e-4)), {0}).cause()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert cause and cause.record.iteration == (trips - 10,), cause
        assert cause.record.text.startswith("kept"), cause
        sizes = f"{len(a.columns):,} against {len(b.columns):,} values"
        print(f"{sizes}: {seconds:.2f} s of CPU, {peak / 2**20:.0f} MiB", flush=True)


if __name__ == "__main__":
    main()
