import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import hlosum
from hlosum.dialects import compat
from hlosum.formats import dtypes, log, reference
from hlosum.formats.options import Options, Point
from hlosum.running.program import Program
from tests import values
from tests.conftest import devices
from tests.random_functions import bits

pytestmark = pytest.mark.core
both_levels = pytest.mark.parametrize("level", ["op", "kernel"])
X, W = np.random.default_rng(0).integers(-3, 4, (2, 16, 16)).astype(np.float32)


def mesh(kind=AxisType.Auto):
    return jax.make_mesh((4, 2), ("a", "b"), (kind, kind), devices=devices(8))


def put(x, *spec, kind=AxisType.Auto):
    return jax.device_put(x, NamedSharding(mesh(kind), P(*spec)))


def model(x, w):
    h = lax.fori_loop(0, 2, lambda _, h: jnp.abs(h) - 1, x @ w)
    return h.T * 2, w + h.max()


def mapped(x, w):
    @partial(jax.shard_map, mesh=mesh(), in_specs=(P("a"), P()), out_specs=(P("a"), P()))
    def local(x, w):
        h = lax.fori_loop(0, 2, lambda _, h: jnp.abs(h) - 1, x @ w)
        return h, lax.psum(h, "a")

    h, total = lax.fori_loop(0, 2, lambda _, state: local(state[0], w), (x, x[:4]))
    return h * 2, total


def special(x, w):
    h = jax.scipy.special.erf(jnp.square(x @ w))
    return lax.top_k(jnp.arccosh(h + 2), 3), jnp.cumsum(h, 1), jnp.argmax(h, 0)


def collectives(text):
    return sorted(re.findall(r" (all-gather|all-to-all|collective-permute)(?:-start)?\(", text))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_value_has_the_checksum_that_it_has_on_one_device(kind):
    _, expected = hlosum.trace(model)(X, W)
    with jax.set_mesh(mesh(kind)):
        x, w = put(X, "a", kind=kind), put(W, None, "b", kind=kind)
        out, trace = hlosum.trace(model)(x, w)
        plain = jax.jit(model)(x, w)
    assert bits(out) == bits(plain)
    assert all(a.sharding.is_equivalent_to(b.sharding, 2) for a, b in zip(out, plain, strict=True))
    summary = [
        [(r.op, r.checksum, r.zero_count, r.max, r.device) for r in t.records if "sdy" not in r.op]
        for t in (trace, expected)
    ]
    assert summary[0] == summary[1]


@both_levels
@pytest.mark.parametrize("function", [model, mapped, special])
def test_no_user_data_is_gathered(level, function):
    lowered = jax.jit(function).lower(put(X, "a"), put(W, None, "b"))
    traced = Program(compat.lowering_of(lowered), Options(level)).executable
    assert collectives(traced.as_text()) == collectives(lowered.compile().as_text())


def test_shard_map_has_a_record_for_each_device():
    out, trace = hlosum.trace(mapped)(put(X, "a"), put(W))
    assert bits(out) == bits(jax.jit(mapped)(put(X, "a"), put(W)))
    products = [r for r in trace.records if "dot" in r.op and r.iteration == (0,)]
    assert [(r.device, r.checksum) for r in products] == [
        (device, hlosum.checksum(np.split(X @ W, 4)[device // 2])) for device in range(8)
    ]
    assert [r.device for r in trace.records if r.op == "argument"] == [None, None]
    labels = {site.replicas for site in trace.tables[0].sites}
    assert labels == {(), (0,) * 8, (0, 0, 1, 1, 2, 2, 3, 3)}


def test_kernels_have_a_record_for_each_device():
    out, trace = hlosum.trace(model, level="kernel")(put(X, "a"), put(W, None, "b"))
    assert bits(out) == bits(jax.jit(model)(put(X, "a"), put(W, None, "b")))
    assert [(r.device, r.checksum) for r in trace.records if r.site == 0] == [
        (device, hlosum.checksum(np.split(X, 4)[device // 2])) for device in range(8)
    ]
    sites = trace.tables[0].sites
    assert (sites[0].replicas, sites[1].replicas) == ((0, 0, 1, 1, 2, 2, 3, 3), (0, 1) * 4)


@both_levels
def test_a_fault_and_a_capture_find_their_device(level):
    arguments = put(X, "a"), put(W)
    _, clean = hlosum.trace(mapped, level=level)(*arguments)
    target = next(r for r in clean.records if "dot" in r.op + r.name and r.iteration == (1,))
    fault, capture = hlosum.Fault(target.site, (1,), 5, bit=30), (Point(target.site, (1,)),)
    _, trace = hlosum.trace(mapped, level=level, fault=fault, capture=capture)(*arguments)
    changed = [b for a, b in zip(clean.records, trace.records, strict=True) if a != b]
    (record,) = [r for r in changed if r.site == target.site]
    assert (record.device, record.iteration) == (5, (1,))
    assert hlosum.checksum(trace.parts[5].captured()[target.site]) == record.checksum


@both_levels
def test_pmap(level):
    function = jax.pmap(lambda x: x / lax.psum(jnp.abs(x) + 1, "i"), "i", devices=devices(8))
    out, trace = hlosum.trace(function, level=level)(X[:8])
    assert bits(out) == bits(function(X[:8]))
    last = {r.device: r.checksum for r in trace.records if r.device is not None}
    assert last == {device: hlosum.checksum(row) for device, row in enumerate(np.asarray(out))}


@both_levels
def test_a_partly_manual_shard_map_runs(level):
    @partial(jax.shard_map, mesh=mesh(), in_specs=P("a"), out_specs=P("a"), axis_names={"a"})
    def function(x):
        return x * 3

    out, trace = hlosum.trace(function, level=level)(put(X, "a", "b"))
    assert bits(out) == bits(X * 3)
    assert trace.complete and (
        level == "kernel" or trace.records[-1].checksum == hlosum.checksum(out)
    )


@both_levels
def test_a_sharded_module_runs_from_its_text(level):
    text = jax.jit(mapped).lower(put(X, "a"), put(W)).as_text()
    outputs, trace = hlosum.run(text, [X, W], level=level)
    assert bits(outputs) == bits(jax.jit(mapped)(put(X, "a"), put(W)))
    assert {r.device for r in trace.records} >= set(range(8))


@pytest.mark.parametrize("lower", [None, pytest.param("portable", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("shape", "spec", "dtype"),
    [
        ((8, 6, 3), ("a", "b"), "float32"),
        ((3, 8), (None, ("b", "a")), "bfloat16"),
        ((4, 2), ("a", "b"), "int4"),
        ((512, 80), ("b", "a"), "float32"),
        ((64, 520), ("b",), "complex64"),
    ],
)
def test_pieces_add_up_to_the_row_of_the_whole(shape, spec, dtype, lower):
    def spread(x):  # a transpose, a broadcast, an uneven split, and a split axis
        return x.T, jnp.broadcast_to(x, (3, *shape)), x[1:], x.reshape(2, -1)

    x = values.moderate(dtypes.BY_NAME[dtype], shape)
    x.flat[-1] = x.flat[-1] if dtype == "int4" else np.nan
    outputs, trace = hlosum.run(jax.jit(spread).lower(put(x, *spec)), [x], lower=lower)
    (part,) = trace.parts
    for site, whole in zip((0, *part.table.results), (x, *outputs), strict=True):
        for row in part.rows[part.rows[:, log.TAG] == site + 1]:
            values.assert_same_row(row, reference.measure(whole), sketch=True)
    assert {hlosum.checksum(each) for each in outputs} <= {r.checksum for r in trace.records}
