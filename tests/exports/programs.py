"""Small traces that the tests of every view share. Each is made once."""

from dataclasses import replace
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import hlosum
from hlosum.traces.trace import Trace
from tests.conftest import devices

X = np.linspace(1.1, 2, 8, dtype=np.float32)
NAN_TRIP = 4
HOSTILE = '=cmd|"x",</script><img src=x onerror=alert(1)>[red]{{7*7}}%s\x1b[2J\r\n\u202e'


def decay(x):
    def body(carry, _):
        with jax.named_scope("cell"):
            carry = carry - 0.25
            return carry, jnp.log(carry).sum()

    return jax.lax.scan(body, x, length=6)[1].mean()


def nested(x):
    def inner(_, c):
        return jax.lax.cond(c[0] > 0.9, jnp.cos, jnp.exp, c)

    return jax.lax.fori_loop(0, 2, lambda _, c: jax.lax.fori_loop(0, 3, inner, c) * 1.5, x)


@cache
def with_nan():
    return hlosum.trace(decay)(X)[1]


@cache
def clean(**options):
    return hlosum.trace(nested, **options)(X)[1]


@cache
def fault():
    site = next(r.site for r in clean().records if r.op == "stablehlo.multiply")
    return hlosum.Fault(site, (0,), element=3, bit=20)


def faulty():
    return clean(fault=fault())


@cache
def sharded():
    mesh, spec = Mesh(np.array(devices(2)), ("i",)), PartitionSpec("i")
    return hlosum.trace(jax.shard_map(jnp.log, mesh=mesh, in_specs=spec, out_specs=spec))(1.7 - X)[
        1
    ]


def spreading():
    """A function and its argument. A NaN arises on device 2, and a sum takes it to all four."""

    def own(x):
        return jnp.sin(jax.lax.psum(jnp.log(x), "i") + x)

    mesh, spec = Mesh(np.array(devices(4)), ("i",)), PartitionSpec("i")
    inner = jax.shard_map(own, mesh=mesh, in_specs=spec, out_specs=spec)
    x = jax.device_put(np.float32([1, 2, 3, 4, -5, 6, 7, 8]), NamedSharding(mesh, spec))
    return lambda x: jnp.cos(inner(x * 2)), x


@cache
def spread(level):
    function, x = spreading()
    return hlosum.trace(function, level=level)(x)[1]


def joined(*traces):
    """One recording, with each trace as a step."""
    parts = [replace(p, step=i, call=i) for i, trace in enumerate(traces) for p in trace.parts]
    return Trace(parts, traces[0].provenance)


def renamed(trace, text=HOSTILE):
    """The trace, with `text` for each name that comes from the user."""
    table = trace.tables[0]
    origin = {"op": text, "name": f"{text}/{text}", "file": text, "line": 3, "text": text}
    sites = [s._replace(origin=s.origin._replace(**origin), attributes=text) for s in table.sites]
    table = replace(table, name=text, sites=tuple(sites))
    parts = [replace(part, table=table, device_name=text) for part in trace.parts]
    return Trace(parts, {**trace.provenance, "device": text, text: text})


def saved(trace, folder, name="a.hsum"):
    trace.save(folder / name)
    return folder / name
