"""The checksum kernel on a buffer far larger than the cache, beside the fastest way to read it."""

from __future__ import annotations

import os
import re
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

from benchmarks import peers, targets, timing
from benchmarks.steps import traced
from hlosum.formats import dtypes

BYTES = 2**29
NAMES = "float64 float32 bfloat16 float16 float8_e4m3fn complex64 int64 int32 int8 bool".split()  # noqa: SIM905


def bandwidth(only: str, budget: float) -> None:
    timing.table("Checksum kernel", "GB/s", "reading, GB/s", "share")
    block = np.random.default_rng(0).uniform(0, 2, 2**16)
    words = jax.device_put(np.ones(BYTES // 4, np.uint32))
    shares = np.array_split(np.ones(BYTES // 8, np.uint64), os.cpu_count() or 1)
    with ThreadPoolExecutor(len(shares)) as pool, jax.enable_x64(True):
        readers = {"xla": peers.plain((lambda x: x.max(), (words,)))}
        if jax.default_backend() == "cpu":
            readers["numpy"] = lambda: list(pool.map(np.max, shares))
        for name in filter(re.compile(only).search, NAMES):
            values = block.astype(dtypes.BY_NAME[name].numpy)
            x = jax.device_put(np.tile(values, BYTES // values.nbytes))
            ways = {"ours": traced((lambda x: x[0], (x,)), "kernel"), **readers}
            ours, *others = timing.interleaved(ways, budget / 3).values()
            timing.row(name, BYTES / ours / 1e9, BYTES / min(others) / 1e9, min(others) / ours)
            targets.note(f"bandwidth {name}", min(others) / ours)
