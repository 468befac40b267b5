"""Layers with one numerical fault each, after the kinds that JAX users report.

Each takes features [batch, length, width] of about unit size, and returns the same shape. With
`fixed` it computes what was meant. A line that may be named ends in `# culprit`; the labels are
model-labelled, and the benchmark checks by running that each fault changes the results.
"""

import inspect
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

Array = jax.Array
f32, bf16, f16, f8 = jnp.float32, jnp.bfloat16, jnp.float16, jnp.float8_e4m3fn


class Fault(NamedTuple):
    layer: Callable[[Array, bool], Array]
    kind: str
    rtol: float
    """Met by the fixed layer."""

    @property
    def lines(self) -> list[int]:
        source, first = inspect.getsourcelines(self.layer)
        return [n for n, text in enumerate(source, first) if text.rstrip().endswith("# culprit")]


FAULTS: list[Fault] = []


def fault(kind: str, rtol: float = 1e-3) -> Callable[[Callable[..., Array]], None]:
    return lambda layer: FAULTS.append(Fault(layer, kind, rtol))


@fault("rounding")
def variance_in_one_pass(x: Array, fixed: bool) -> Array:
    h = x + 1000
    mean = h.mean(axis=-1, keepdims=True)
    squares = jnp.square(h).mean(axis=-1, keepdims=True)
    variance = h.var(axis=-1, keepdims=True) if fixed else squares - mean * mean  # culprit
    return (h - mean) * lax.rsqrt(jnp.abs(variance) + 0.1)


@fault("rounding")
def distances_by_products(x: Array, fixed: bool) -> Array:
    points = x / 4 + 200
    norms = (points * points).sum(axis=-1)
    products = points @ points.mT
    apart = norms[:, None] + norms[..., None] - 2 * products  # culprit
    exact = jnp.square(points[:, None] - points[:, :, None]).sum(axis=-1)
    return jax.nn.softmax(-(exact if fixed else apart)) @ x


@fault("rounding")
def log_of_one_plus(x: Array, fixed: bool) -> Array:
    small = x * 1e-7
    grown = 1 + small  # culprit
    return (jnp.log1p(small) if fixed else jnp.log(grown)) * 1e7


@fault("rounding")
def one_minus_decay(x: Array, fixed: bool) -> Array:
    rate = jax.nn.softplus(x) * 2e-7
    decay = jnp.exp(-rate)  # culprit
    gain = -jnp.expm1(-rate) if fixed else 1 - decay  # culprit
    return gain * 5e6


@fault("rounding")
def timesteps_in_bf16(x: Array, fixed: bool) -> Array:
    steps = (900 + 3 * jnp.arange(x.shape[1])).astype(f32 if fixed else bf16)  # culprit
    angles = steps.astype(f32)[:, None] * 0.8 ** jnp.arange(x.shape[2])
    return x + 2 * jnp.sin(angles)


@fault("rounding")
def cast_before_centring(x: Array, fixed: bool) -> Array:
    readings = x + 300
    stored = readings.astype(f32 if fixed else bf16)  # culprit
    return stored.astype(f32) - 300


@fault("rounding")
def timestamps_in_f32(x: Array, fixed: bool) -> Array:
    seconds = 1_700_000_000 + 37 * jnp.arange(x.shape[1])
    times = (seconds - seconds[0] if fixed else seconds).astype(f32)  # culprit
    return x * jnp.cos((times - times[0]) / 50)[:, None]


@fault("rounding", 0.03)
def running_total(x: Array, fixed: bool) -> Array:
    term = jax.nn.sigmoid(x).astype(bf16)

    def add(total: Array, _: None) -> tuple[Array, None]:
        return total + term, None  # culprit

    total, _ = lax.scan(add, jnp.zeros(x.shape, f32 if fixed else bf16), None, 1500)
    return total.astype(f32) / 300


@fault("rounding", 0.03)
def moving_average(x: Array, fixed: bool) -> Array:
    def follow(_: int, average: Array) -> Array:
        change = (2 * x.astype(average.dtype) - average) / 1024
        return average + change  # culprit

    return lax.fori_loop(0, 800, follow, x.astype(f32 if fixed else bf16)).astype(f32)


@fault("rounding", 0.03)
def counts_by_scatter(x: Array, fixed: bool) -> Array:
    tokens = jnp.arange(16_000) % x.shape[1]
    ones = jnp.ones_like(tokens, f32 if fixed else bf16)
    counts = jax.ops.segment_sum(ones, tokens, x.shape[1])  # culprit
    return x * counts.astype(f32)[:, None] / 1000


@fault("overflow", 0.03)
def squares_in_f16(x: Array, fixed: bool) -> Array:
    h = (x * 200).astype(f32 if fixed else f16)
    squares = h * h  # culprit
    return x * 200 * lax.rsqrt(lax.stop_gradient(squares).astype(f32).mean(axis=-1, keepdims=True))


@fault("overflow")
def softmax_without_shift(x: Array, fixed: bool) -> Array:
    logits = x + 88
    powers = jnp.exp(logits - 88 if fixed else logits)  # culprit
    return 16 * (powers / powers.sum(axis=-1, keepdims=True))


@fault("overflow", 0.3)
def stale_fp8_scale(x: Array, fixed: bool) -> Array:
    scale = 64 if fixed else 256
    packed = (x * scale).astype(f8)  # culprit
    return x + lax.stop_gradient(packed.astype(f32) / scale - x)


@fault("underflow", 0.03)
def small_values_in_f16(x: Array, fixed: bool) -> Array:
    scaled = (x * 2e-8).astype(f32 if fixed else f16)  # culprit
    return x + lax.stop_gradient(scaled.astype(f32) * 5e7 - x)


@fault("underflow")
def product_of_probabilities(x: Array, fixed: bool) -> Array:
    p = lax.stop_gradient(jax.nn.sigmoid(x - 7))
    joint = p.prod(axis=-1, keepdims=True)  # culprit
    total = jnp.log(p).sum(axis=-1, keepdims=True) if fixed else jnp.log(joint)
    return x * jnp.maximum(total, -400) / 100


@fault("index")
def positions_past_the_table(x: Array, fixed: bool) -> Array:
    table = jnp.sin(jnp.arange(12.0 * x.shape[2])).reshape(12, -1)
    positions = jnp.arange(x.shape[1])
    return x + table[positions % 12 if fixed else positions]  # culprit


@fault("index")
def cache_too_short(x: Array, fixed: bool) -> Array:
    def write(i: int, cache: Array) -> Array:
        new = lax.dynamic_index_in_dim(x, i % x.shape[1], 1)
        return lax.dynamic_update_slice_in_dim(cache, new, i, 1)  # culprit

    return lax.fori_loop(0, x.shape[1] + (0 if fixed else 3), write, jnp.zeros_like(x))


@fault("index")
def segment_dropped(x: Array, fixed: bool) -> Array:
    groups = jnp.arange(x.shape[1]) // 4 + (0 if fixed else 1)
    pooled = jax.ops.segment_sum(x.swapaxes(0, 1), groups, 4)  # culprit
    return x + pooled.sum(axis=0)[:, None] / 4


@fault("wrap")
def pixels_in_uint8(x: Array, fixed: bool) -> Array:
    pixels = (jax.nn.sigmoid(x) * 255).astype(jnp.uint8).astype(jnp.int32 if fixed else jnp.uint8)
    blend = (pixels + pixels[:, ::-1]) // 2  # culprit
    return x + blend / 64


@fault("wrap")
def squared_positions(x: Array, fixed: bool) -> Array:
    positions = (4000 * jnp.arange(x.shape[1])).astype(f32 if fixed else jnp.int32)
    squares = positions * positions  # culprit
    return x * (1 + squares / 2e9)[:, None]
