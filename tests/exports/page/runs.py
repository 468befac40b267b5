"""Recordings of a small training loop. Each is made once."""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import hlosum
from hlosum import Fault
from tests.analysis.recordings import recording
from tests.conftest import devices

STEPS, FAULTY = 8, 5
W = np.linspace(-1, 1.5, 16, dtype=np.float32).reshape(4, 4)


def train_step(w, x):
    def loss(w):
        with jax.named_scope("dense"):
            hidden = x @ w
        with jax.named_scope("head"):
            return jnp.mean(hidden**3)

    return w - 0.1 * jax.grad(loss)(w)


def batch(step, size=8):
    return np.random.default_rng(step).uniform(-0.3, 0.3, (size, 4)).astype("f4")


def first(trace, op, **fields):
    """The first record of an op, or of a kernel that ends in it."""
    return next(
        record
        for record in trace.records
        if op in (record.fused or [record])[-1].op
        and all(getattr(record, name) == value for name, value in fields.items())
    )


@cache
def _traced(fault, level):
    return hlosum.trace(train_step, fault=fault, level=level)


@cache
def training(steps=STEPS, bit=None, *, short=None, count=1, fault=None):
    """In step `FAULTY`, `bit` flips in the first product, on device 2 if there are several.

    Bit 30 makes it huge, so infs and then NaNs follow. Step `short` has a shorter batch.
    `fault` is planted in all steps.
    """
    mesh, w, traces = Mesh(np.array(devices(count)), ("data",)), W, []
    level = "kernel" if count > 1 else "op"
    for step in range(steps):
        planted, x = fault, batch(step, 4 if step == short else 8)
        if bit is not None and step == FAULTY:
            site = first(traces[0], "dot").site
            planted = Fault(site, element=1, bit=bit, device=2 if count > 1 else None)
        placed = (NamedSharding(mesh, P()), NamedSharding(mesh, P("data")))
        w, trace = _traced(planted, level)(*jax.device_put((w, x), placed))
        traces.append(trace)
    return recording(*enumerate(traces))
