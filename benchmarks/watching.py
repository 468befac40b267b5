"""What `watch` costs a job, and how `find_spike` grows with a run."""

from __future__ import annotations

import re
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import hlosum
from benchmarks import timing, workloads

_SETTLING, _TURNS = 80, 5


def adam(layers: int, width: int = 32) -> tuple[Callable[..., Any], Any, tuple[Any, ...]]:
    """A donated step, its state, and a batch on the host."""
    optimiser, random = optax.adam(1e-5), np.random.default_rng(0)
    draw = partial(random.standard_normal, dtype=np.float32)
    weights = [(draw((width, width)) / width**0.5, draw(width) / 9) for _ in range(layers)]

    def loss(weights: Any, x: jax.Array, y: jax.Array) -> jax.Array:
        for w, b in weights:
            x = jnp.tanh(x @ w + b)
        return jnp.mean((x - y) ** 2)

    def step(state: Any, x: jax.Array, y: jax.Array) -> Any:
        value, gradients = jax.value_and_grad(loss)(state[0], x, y)
        updates, moments = optimiser.update(gradients, state[1])
        return (optax.apply_updates(state[0], updates), moments), value

    return step, (weights, optimiser.init(weights)), (draw((16, width)), draw((16, width)))


class Job:
    def __init__(self, step: Callable[..., Any], state: Any, batch: tuple[Any, ...]) -> None:
        self._step, self._batch = jax.jit(step, donate_argnums=0), batch
        self._state = jax.tree.map(jnp.array, state)

    def run(self, steps: int) -> float:
        """Seconds for each."""
        start, state = time.perf_counter(), self._state
        for _ in range(steps):
            state, _ = self._step(state, *self._batch)
        self._state = jax.block_until_ready(state)
        return (time.perf_counter() - start) / steps


def _jobs(only: str) -> Any:
    for title, (function, (*state, x, y)) in workloads.chosen(only):

        def step(state: Any, x: Any, y: Any, function: Any = function) -> Any:
            *state, loss = function(*state, x, y)
            return state, loss

        if title.startswith(workloads.TRAINING):
            yield title, partial(Job, step, state, (np.asarray(x), np.asarray(y)))
    for title, size in {
        "adam, 2 layers": (2,),
        "adam, 8 layers": (8,),
        "adam, wide": (8, 1024),
    }.items():
        if re.search(only, title):
            yield title, partial(Job, *adam(*size))


def cost(only: str, budget: float) -> None:
    """A watched job and its unwatched twin take turns of a few steps, so that both meet the same
    machine. The totals count every round and every copy of the state."""
    timing.table("Watched step", "plain, ms", "ratio", "added, µs", "steps", "recorded: ratio")
    for title, make in _jobs(only):
        plain, watched, recorded = make(), make(), make()
        plain._step = jax.jit(_renamed(plain._step.__wrapped__), donate_argnums=0)
        plain.run(2)
        each = max(1, int(0.02 / plain.run(2)))
        with tempfile.TemporaryDirectory() as folder:
            with hlosum.watch(f"{folder}/watched", functions="step"):
                watched.run(max(_SETTLING, 40 * each))
                turns, end = [], time.perf_counter() + 10 * budget
                while len(turns) < _TURNS or time.perf_counter() < end:
                    a, b, c, d = (job.run(each) for job in (plain, watched, watched, plain))
                    turns.append((a + d, b + c))
            with hlosum.record(f"{folder}/recorded", functions="step"):
                recorded.run(2)
                ratio = statistics.median(
                    recorded.run(each) / plain.run(each) for _ in range(_TURNS)
                )
        base, ours = np.mean(turns, axis=0) / 2
        added = 1e6 * (ours - base)
        timing.row(
            title,
            1e3 * base,
            f"{ours / base:.3f}",
            f"{added:.0f}",
            f"{2 * each * len(turns):,}",
            ratio,
        )


def _renamed(step: Callable[..., Any]) -> Callable[..., Any]:
    def twin(*arguments: Any) -> Any:
        return step(*arguments)

    return twin


def _resident_mb() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096 / 1e6


def endurance(only: str, budget: float) -> None:
    timing.table("Watched steps", "resident, MB", "folder, MB")
    job, done = Job(*adam(2)), 0
    with tempfile.TemporaryDirectory() as folder, hlosum.watch(folder):
        for steps in (10_000, 25_000, 50_000, 100_000):
            job.run(steps - done)
            done, size = steps, sum(path.stat().st_size for path in Path(folder).rglob("*"))
            timing.row(f"{steps:,}", _resident_mb(), size / 1e6)


def spikes(only: str, budget: float) -> None:
    timing.table("Recorded steps", "records", "find_spike, s")
    for steps in (1_000, 10_000, 30_000):
        job = Job(*adam(4))
        with tempfile.TemporaryDirectory() as folder:
            with hlosum.record(folder, functions="step"):
                job.run(steps - 5)
                job._batch = job._batch[0] * 100, job._batch[1]
                job.run(5)
            start, first = time.perf_counter(), hlosum.find_spike(folder).first
            taken = time.perf_counter() - start
            if not first or first.step != steps - 5:
                raise AssertionError(f"find_spike gave {first}")
            records = steps * len(hlosum.load(folder).parts[0].columns)
        timing.row(f"{steps:,}", f"{records:,}", taken)
