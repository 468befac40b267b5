"""Faults, captures, crops, rereads and windows."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import hlosum
from hlosum.formats.options import Point
from hlosum.formats.sites import Skip
from tests.random_functions import bits

pytestmark = pytest.mark.core
both_levels = pytest.mark.parametrize("level", ["op", "kernel"])
X = np.random.default_rng(0).normal(size=(96, 96)).astype(np.float32)


def nested(x):
    def outer(h, _):
        return lax.fori_loop(0, 3, lambda _, h: jnp.tanh(h @ x), h) * 2, None

    return lax.scan(outer, x, length=4)[0]


def tanh_records(trace):
    return [r for r in trace.records if "tanh" in r.op + "".join(o.op for o in r.fused)]


@both_levels
def test_a_fault_changes_its_own_trip_and_what_follows(level):
    clean, expected = hlosum.trace(nested, level=level)(X)
    target = next(r for r in tanh_records(expected) if r.iteration == (2, 1))
    fault = hlosum.Fault(target.site, (2, 1), element=7, bit=22)
    faulty, trace = hlosum.trace(nested, level=level, fault=fault)(X)
    first = next(b for a, b in zip(expected.records, trace.records, strict=True) if a != b)
    assert (first.site, first.iteration) == (target.site, (2, 1))
    assert bits(faulty) != bits(clean)


@both_levels
@pytest.mark.parametrize("dtype", ["bool", "int4", "int8", "bfloat16", "float32", "complex64"])
def test_a_fault_flips_the_bit_that_it_names_and_a_capture_sees_it(level, dtype):
    def function(x):
        return (x.T > 0 if dtype == "bool" else x.T * 3).astype(dtype)

    x, bit = X[:5, :7], {"bool": 0, "complex64": 33}.get(dtype, 2)
    clean, trace = hlosum.trace(function, level=level)(x)
    site = trace.tables[0].results[0]
    probes = {"fault": hlosum.Fault(site, element=9, bit=bit), "capture": (Point(site),)}
    faulty, trace = hlosum.trace(function, level=level, **probes)(x)
    codes = [np.asarray(y).reshape(-1).view(f"u{y.dtype.itemsize}") for y in (clean, faulty)]
    assert (codes[0] ^ codes[1]).tolist() == [1 << bit if i == 9 else 0 for i in range(35)]
    assert bits(trace.parts[0].captured()[site]) == bits(faulty)
    assert trace.records[-1].checksum == hlosum.checksum(faulty)


@both_levels
def test_a_capture_is_of_one_trip(level):
    target = tanh_records(hlosum.trace(nested, level=level)(X)[1])[7]
    _, trace = hlosum.trace(nested, level=level, capture=(Point(target.site, target.iteration),))(X)
    assert hlosum.checksum(trace.parts[0].captured()[target.site]) == target.checksum


@both_levels
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"site": 999}, "has no records"),
        ({"site": 1, "iteration": (0,)}, "inside 0 loops"),
        ({"site": 1, "bit": 32}, "no bit 32"),
        ({"site": 1, "device": 3}, "device 3"),
    ],
)
def test_a_fault_that_could_not_happen_is_refused(level, fault, cause):
    with pytest.raises(hlosum.InputError, match=cause):
        hlosum.trace(jnp.tanh, level=level, fault=hlosum.Fault(**fault))(X)


def test_a_crop_observes_the_leading_corner():
    out, trace = hlosum.trace(jnp.tanh, crop=((1, (2, 96)),))(X)
    assert trace.records[1].checksum == hlosum.checksum(out[:2])


def test_rereads_repeat_the_producers_records():
    out, trace = hlosum.trace(nested, level="kernel", reread=True)(X)
    assert bits(out) == bits(jax.jit(nested)(X))
    rereads = [r for r in trace.records if r.reread and r.operands == (0,)]
    assert {r.reread for r in trace.records} == {None, "before", "after"}
    assert rereads and {r.checksum for r in rereads} == {hlosum.checksum(X)}


def stacking(x):
    return lax.scan(lambda h, _: (h @ x / 9, jnp.sin(h[0])), x, length=64)[1]


def test_a_kernel_that_stacks_is_read_only_where_it_wrote():
    out, trace = hlosum.trace(stacking, level="kernel")(X)
    assert bits(out) == bits(jax.jit(stacking)(X))
    rows = [r.checksum for r in trace.records if r.shape == (1, 96) and "update" in r.op]
    assert rows == [hlosum.checksum(row) for row in out]
    assert hlosum.checksum(out) in {r.checksum for r in trace.records if not r.iteration}


def test_the_op_level_records_a_stack_once_and_says_so():
    out, trace = hlosum.trace(stacking)(X)
    assert [r.checksum for r in trace.records if r.shape == out.shape][-1] == hlosum.checksum(out)
    assert not [r for r in trace.records if r.shape == out.shape and r.iteration]
    assert Skip.UPDATED_IN_PLACE in {each.reason for each in trace.skipped}


def test_a_fault_in_a_product_leaves_the_rounding_of_earlier_trips():
    def function(x, a, b):
        return jax.lax.fori_loop(0, 4, lambda _, h: h * a + b, x)

    arguments = np.random.default_rng(0).normal(size=(3, 64)).astype(np.float32)
    clean = hlosum.trace(function)(*arguments)[1]
    site = next(r.site for r in clean.records if r.op == "stablehlo.multiply")
    fault = hlosum.Fault(site, (2,), bit=20)
    first = hlosum.diff(clean, hlosum.trace(function, fault=fault)(*arguments)[1]).first
    assert (first.site, first.iteration) == (site, (2,))
