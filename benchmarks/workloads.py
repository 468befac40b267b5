"""The programs that are timed, each small and large."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from samples import convnet, mlp, rnn, transformer
from samples.common import Arrays, Params, Program, Size, cross_entropy
from samples.models import gpt2


def elementwise(size: Size) -> Program:
    """An optimiser's update, which XLA makes one pass over memory."""

    def update(weight: jax.Array, gradient: jax.Array, moment: jax.Array) -> tuple[jax.Array, ...]:
        moment = 0.99 * moment + 0.01 * gradient * gradient
        return weight - 1e-3 * gradient * jax.lax.rsqrt(jnp.abs(moment) + 1e-8), moment

    arrays = Arrays(jnp.float32)
    return update, tuple(arrays.normal(2**16 if size == "small" else 2**24) for _ in range(3))


def language_model(size: Size) -> Program:
    """A forward pass on 128 tokens. Random weights take the same time, and need no download."""
    config, length = (gpt2.TINY, 32) if size == "small" else (gpt2.FULL, 128)
    tokens = Arrays(jnp.float32).integers(1, length, below=config.vocabulary)
    return partial(gpt2.forward, config), (gpt2.init(config), tokens)


def experts(size: Size, dtype: DTypeLike = jnp.float32, layers: int = 2) -> Program:
    """A training step of a mixture of gated experts. Nothing in hlosum is tuned on it."""
    tokens, width, count = (16, 32, 2) if size == "small" else (512, 256, 4)

    def loss(params: list[Params], x: jax.Array, labels: jax.Array) -> jax.Array:
        for layer in params:
            h = x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-6)
            gate, up = (jnp.einsum("tw,ewh->eth", h, layer[name]) for name in ("gate", "up"))
            each = jnp.einsum("eth,ehw->etw", jax.nn.silu(gate) * up, layer["down"])
            x = x + jnp.einsum("te,etw->tw", jax.nn.softmax(h @ layer["router"]), each)
        return cross_entropy(x, labels)

    def step(params: list[Params], x: jax.Array, labels: jax.Array) -> tuple[Any, jax.Array]:
        value, grads = jax.value_and_grad(loss)(params, x, labels)
        return jax.tree.map(lambda param, grad: param - 0.01 * grad, params, grads), value

    arrays = Arrays(dtype)
    shapes = {"router": (width, count), "down": (count, 2 * width, width)}
    shapes |= dict.fromkeys(("gate", "up"), (count, width, 2 * width))
    params = [
        {name: arrays.weight(*shape) for name, shape in shapes.items()} for _ in range(layers)
    ]
    return step, (params, arrays.normal(tokens, width), arrays.integers(tokens, below=width))


WORKLOADS: dict[str, Callable[[Size], Program]] = {
    "transformer f32": transformer.build,
    "transformer bf16": partial(transformer.build, dtype=jnp.bfloat16),
    "convnet": convnet.build,
    "mlp": mlp.build,
    "experts f32": experts,
    "experts bf16": partial(experts, dtype=jnp.bfloat16),
    "scan": rnn.build,
    "elementwise": elementwise,
    "gpt2": language_model,
}
TRAINING = ("transformer", "convnet", "mlp", "experts")


def chosen(only: str, sizes: Sequence[Size] = ("small", "large")) -> Iterator[tuple[str, Program]]:
    for name, build in WORKLOADS.items():
        for size in sizes:
            if re.search(only, title := f"{name}, {size}"):
                yield title, build(size)
                jax.clear_caches()
