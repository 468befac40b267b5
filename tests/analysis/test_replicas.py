from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import hlosum
from hlosum import Fault
from tests.conftest import devices

RANDOM = np.random.default_rng(0)
W, X = RANDOM.normal(size=(16, 16)).astype("f4"), RANDOM.normal(size=(8, 16)).astype("f4")


def step(w, x):
    gradient = jax.grad(lambda w: jnp.tanh(x @ w).sum())(w)
    return jnp.sort(w - 0.1 * gradient) * 2


def traced(shape, weights=(), fault=None):
    mesh = Mesh(np.reshape(devices(np.prod(shape)), shape), ("data", "model"))
    w = jax.device_put(W, NamedSharding(mesh, P(*weights)))
    x = jax.device_put(X, NamedSharding(mesh, P("data")))
    return hlosum.trace(step, level="kernel", fault=fault)(w, x)[1]


@cache
def site(shape, weights, kernel):
    return next(
        r.site for r in traced(shape, weights).records if r.fused and kernel in r.fused[-1].op
    )


@pytest.mark.parametrize(("shape", "weights"), [((8, 1), ()), ((4, 2), ("model",))])
@pytest.mark.parametrize("device", [0, 5])
def test_the_device_that_disagrees_is_named(shape, weights, device):
    sort = site(shape, weights, "sort")
    report = hlosum.check_replicas(traced(shape, weights, Fault(sort, device=device, bit=9)))
    assert (report.verdict, report.first.site, report.first.device) == ("different", sort, device)
    assert [cause.devices for cause in report.causes] == [(device,)]


def test_two_devices_are_both_named():
    report = hlosum.check_replicas(traced((2, 1), (), Fault(site((2, 1), (), "sort"), device=1)))
    assert (report.causes[0].devices, report.causes[0].certain) == ((0, 1), False)


@pytest.mark.core
def test_sharded_values_raise_no_alarm():
    assert hlosum.check_replicas(traced((4, 2), (None, "model"))).verdict == "same"


@pytest.mark.parametrize("level", ["op", "kernel"])
def test_code_that_knows_its_device_raises_no_alarm(level):
    mesh = Mesh(np.array(devices(4)), ("i",))

    @jax.shard_map(mesh=mesh, in_specs=P(), out_specs=(P("i"), P()))
    def own(w):
        i = lax.axis_index("i")
        mine = lax.fori_loop(0, i, lambda _, h: jnp.sin(h), lax.pcast(w, "i", to="varying"))
        return lax.cond(i > 1, jnp.cos, jnp.exp, mine), jnp.tanh(lax.psum(mine, "i"))

    report = hlosum.check_replicas(hlosum.trace(own, level=level)(W)[1])
    assert report.verdict == "same", report


def test_a_fault_in_a_sharded_value_is_found_by_a_rerun():
    first = next(r.site for r in traced((8, 1)).records if r.op != "argument")
    bad = traced((8, 1), (), Fault(first, device=3, bit=22))
    assert hlosum.check_replicas(bad).verdict == "same"
    report = hlosum.diff(traced((8, 1)), bad)
    assert [(c.record.site, c.devices) for c in report.causes] == [(first, (3,))]


def test_one_device_is_inconclusive():
    assert hlosum.check_replicas(hlosum.trace(step)(W, X)[1]).verdict == "inconclusive"
