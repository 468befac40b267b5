"""Small programs that each use a corner of XLA's runtime, the GPU's above all."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import compute_on

import hlosum

Function = Callable[..., Any]
HOST, DEVICE = jax.memory.Space.Host, jax.memory.Space.Device


@dataclass(frozen=True)
class Case:
    function: Function
    given: tuple[Any, ...]
    jit_options: dict[str, Any]

    def arguments(self) -> list[Any]:
        return [each() if callable(each) else each for each in self.given]


CASES: dict[str, Case] = {}
GENERATOR = np.random.default_rng(0)


def case(*arguments: Any, **jit_options: Any) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        CASES[function.__name__] = Case(function, arguments, jit_options)
        return function

    return register


def normal(*shape: int) -> Any:
    return GENERATOR.normal(size=shape).astype(np.float32)


def in_pinned_host_memory(array: Any) -> Any:
    place = jax.sharding.make_single_device_sharding(jax.devices()[0], memory_kind="pinned_host")
    return jax.device_put(array, place)


def computed_on(place: str, function: Function) -> Any:
    wrap: Any = compute_on.compute_on  # its signature depends on the release
    try:
        return wrap(place)(jax.jit(function))
    except TypeError:
        return wrap(function, compute_type=place, out_memory_spaces=DEVICE)


@case(normal(40, 33), normal(33))
def scan(xs: Array, start: Array) -> Any:
    return lax.scan(lambda h, x: (jnp.tanh(h * x + 1), h * 2), start, xs)


@case(normal(64, 512), normal(512))
def scan_big(xs: Array, start: Array) -> Any:
    return lax.scan(lambda h, x: (jnp.tanh(h * x + 1), h), start, xs, reverse=True)


@case(normal(100))
def while_loop(x: Array) -> Any:
    return lax.while_loop(lambda h: jnp.abs(h).sum() < 1e4, lambda h: h * 3 + 1, x)


@case(normal(100), np.int32(1))
def switch(x: Array, index: Array) -> Any:
    branches: list[Function] = [jnp.exp, lambda x: jnp.cos(x) - x.sum(), lambda x: x]
    return jnp.sin(lax.switch(index, branches, x * 2)).cumsum()


@case(normal(6, 100))
def cond_in_scan(xs: Array) -> Any:
    def step(h: Array, x: Array) -> Any:
        return lax.cond(x[0] > 0, lambda: h + x.sum(), lambda: h * x), x.max()

    return lax.scan(step, xs[0], xs)


@case(GENERATOR.integers(-8, 8, (7, 9)).astype(ml_dtypes.int4))
def int4(x: Array) -> Any:
    y = (x.astype(jnp.int32) + 1).astype(jnp.int4)
    return y, y.T, y[1:4, 1:6]


@case(normal(7, 9))
def float4(x: Array) -> Any:
    y = x.astype(jnp.float4_e2m1fn)
    return y, y.T


@case(GENERATOR.integers(0, 4, (7, 9)).astype(ml_dtypes.uint2))
def uint2(x: Array) -> Any:
    y = (x.astype(jnp.int32) + 1).astype(jnp.uint2)
    return y, y.T


@case(normal(0, 5), normal(5))
def empty(x: Array, y: Array) -> Any:
    return x * y, x.sum(0) + y, jnp.concatenate([x, y[None]])


@case(normal(300), donate_argnums=0)
def donated(x: Array) -> Any:
    return x.at[3].set(x.sum())


@case(normal(300))
def same_twice(x: Array) -> Any:
    y = x * 2
    return y, y, x, jnp.arange(5.0), np.arange(300, dtype=np.float32)


@case(normal(50, 8), GENERATOR.integers(0, 50, 90).astype(np.int32))
def scatter(x: Array, rows: Array) -> Any:
    return jnp.zeros_like(x).at[rows].max(x[rows] * 2)


@case(normal(8, 50))
def sort(x: Array) -> Any:
    return jnp.sort(x), jnp.argsort(x)


@case(normal(64, 256))
def softmax(x: Array) -> Any:
    return jax.nn.softmax(x), jax.nn.standardize(x)


@case(normal(64, 64))
def host_out(x: Array) -> Any:
    return jax.device_put(x * 2, HOST), x + 1


@case(normal(64, 64))
def host_round_trip(x: Array) -> Any:
    return jax.device_put(jax.device_put(x * 2, HOST), DEVICE) + 1


@case(partial(in_pinned_host_memory, normal(64, 64)))
def host_in(x: Array) -> Any:
    return jax.device_put(x, DEVICE) * 2


@case(normal(4, 64, 64), normal(64))
def remat_offload(weights: Array, x: Array) -> Any:
    policy = jax.checkpoint_policies.save_and_offload_only_these_names(
        names_which_can_be_saved=[],
        names_which_can_be_offloaded=["y"],
        offload_src="device",
        offload_dst="pinned_host",
    )

    @partial(jax.checkpoint, policy=policy, prevent_cse=False)
    def layer(h: Array, w: Array) -> Any:
        return jnp.tanh(checkpoint_name((w * h).sum(1), "y")), None

    return jax.grad(lambda weights: lax.scan(layer, x, weights)[0].sum())(weights)


@case(normal(64, 64))
def on_host(x: Array) -> Any:
    return computed_on("device_host", lambda x: jnp.abs(x) * 3)(x + 1) * 2


@case(normal(64, 64))
def on_stream(x: Array) -> Any:
    first = computed_on("gpu_stream:1", lambda x: jnp.abs(x).sum(0) * 3)
    second = computed_on("gpu_stream:2", lambda x: x.max(0) * 5)
    return first(x + 1) + second(x + 2)


@case(normal(256))
def pallas_triton(x: Array) -> Any:
    from jax.experimental import pallas

    triton = pytest.importorskip("jax.experimental.pallas.triton", exc_type=ImportError)

    def double(source: Any, result: Any) -> None:
        result[...] = source[...] * 2

    shape = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return pallas.pallas_call(double, shape, compiler_params=triton.CompilerParams())(x + 1) + 3


@case(normal(256))
def random(x: Array) -> Any:
    noise = jax.random.normal(jax.random.key(0), x.shape)
    return x + noise, jax.random.bits(jax.random.key(0, impl="rbg"), (9,))


@case(normal(16, 32))
def grad_mlp(x: Array) -> Any:
    return jax.grad(lambda w: jnp.tanh(jnp.tanh(x @ w) @ w.T).sum())(x.T)


@case(normal(16))
def printing(x: Array) -> Any:
    jax.debug.print("{}", x[0])
    return x * 2


def on_the_host(outputs: Any) -> list[Any]:
    return [np.asarray(leaf) for leaf in jax.tree.leaves(outputs)]


GPU_ONLY = ("host", "offload", "stream", "pallas")


@pytest.mark.core
@pytest.mark.smoke
@pytest.mark.parametrize("level", ["kernel", "op"])
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.gpu if any(w in name for w in GPU_ONLY) else ())
        for name in CASES
    ],
)
def test_a_corner(name, level):
    chosen = CASES[name]
    expected = on_the_host(jax.jit(chosen.function, **chosen.jit_options)(*chosen.arguments()))
    traced = hlosum.trace(chosen.function, level=level, **chosen.jit_options)
    (result, trace), (_, again) = traced(*chosen.arguments()), traced(*chosen.arguments())
    outputs = on_the_host(result)
    checksums = list(map(hlosum.checksum, outputs))
    if level == "kernel":
        assert checksums == list(map(hlosum.checksum, expected))
    else:  # the op level changes what XLA fuses, and with it the rounding
        for ours, theirs in zip(outputs, expected, strict=True):
            np.testing.assert_allclose(ours.astype(float), theirs.astype(float), 1e-4, 1e-5)
    assert set(checksums) <= {record.checksum for record in trace.records}
    assert trace.complete
    unread = name == "host_out"  # a result in host memory has no record
    assert hlosum.diff(trace, again).verdict == ("inconclusive" if unread else "same")
