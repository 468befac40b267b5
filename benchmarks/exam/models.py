"""The exam's programs. Their layers, optimisers and solvers are those of the libraries."""

import functools
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from samples.models import gpt2, resnet

Program = tuple[Callable[..., Any], tuple[Any, ...]]
KEY = jax.random.key(0)


def normal(dtype: Any, *shape: int) -> jax.Array:
    return jnp.asarray(np.random.default_rng(shape).normal(size=shape), dtype)


def cast(tree: Any, dtype: Any) -> Any:
    return jax.tree.map(lambda x: x.astype(dtype) if x.dtype == jnp.float32 else x, tree)


def flax_attention(dtype: Any) -> Program:
    """The gradient of a transformer block."""
    import flax.linen as nn

    class Block(nn.Module):
        @nn.compact
        def __call__(self, x: jax.Array) -> jax.Array:
            h = nn.LayerNorm(dtype=dtype)(x)
            mask = nn.make_causal_mask(x[..., 0])
            x = x + nn.MultiHeadDotProductAttention(2, dtype=dtype)(h, mask=mask)
            h = nn.RMSNorm(dtype=dtype)(x)
            h = nn.Dense(32, dtype=dtype)(h)
            h = nn.gelu(h)
            return x + nn.Dense(16, dtype=dtype)(h)

    def loss(params: Any, x: jax.Array) -> jax.Array:
        out = Block().apply(params, x)
        return optax.huber_loss(out, x).mean()

    x = normal(dtype, 2, 6, 16)
    return jax.value_and_grad(loss), (cast(jax.jit(Block().init)(KEY, x), dtype), x)


def flax_lstm(dtype: Any) -> Program:
    """A loop over time."""
    import flax.linen as nn

    class Tagger(nn.Module):
        @nn.compact
        def __call__(self, x: jax.Array) -> jax.Array:
            x = nn.Conv(8, (3,), dtype=dtype)(x)
            x = nn.celu(x)
            x = nn.RNN(nn.OptimizedLSTMCell(8, dtype=dtype))(x)
            x = nn.Dense(5, dtype=dtype)(x)
            return nn.log_softmax(x)

    x = normal(dtype, 3, 7, 4)
    return lambda params, x: Tagger().apply(params, x), (jax.jit(Tagger().init)(KEY, x), x)


def equinox_gru(dtype: Any) -> Program:
    """The gradient through a loop, under vmap."""
    import equinox as eqx

    keys = jax.random.split(KEY)
    model = eqx.nn.GRUCell(4, 8, key=keys[0]), eqx.nn.MLP(8, 2, 8, 1, jax.nn.silu, key=keys[1])
    params, static = eqx.partition(model, eqx.is_array)

    def loss(params: Any, x: jax.Array) -> jax.Array:
        cell, head = eqx.combine(params, static)

        def step(state: jax.Array, row: jax.Array) -> tuple[jax.Array, None]:
            row = jnp.tanh(row * 0.5)
            return cell(row, state), None

        state = jax.lax.scan(step, jnp.zeros(8, dtype), x)[0]
        return jnp.square(head(state) - 1).sum()

    return jax.vmap(jax.grad(loss), (None, 0)), (cast(params, dtype), normal(dtype, 3, 5, 4))


def keras_convnet(dtype: Any) -> Program:
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    keras.utils.set_random_seed(0)
    name = jnp.dtype(dtype).name
    conv, norm = keras.layers.Conv2D(4, 3, dtype=name), keras.layers.BatchNormalization(dtype=name)
    dense, pool = (
        keras.layers.Dense(3, "softplus", dtype=name),
        keras.layers.AveragePooling2D(2, dtype=name),
    )
    x = normal(dtype, 2, 8, 8, 3)
    dense(pool(norm(conv(x))))

    def forward(weights: Any, x: jax.Array) -> Any:
        x = conv.stateless_call(weights[0], [], x)[0]
        x, moving = norm.stateless_call(weights[1], weights[3], x, training=True)
        x = keras.activations.mish(x)
        x = pool(x)
        return dense.stateless_call(weights[2], [], x)[0], moving

    groups = [
        *(layer.trainable_variables for layer in (conv, norm, dense)),
        norm.non_trainable_variables,
    ]
    return forward, ([[variable.value for variable in group] for group in groups], x)


def optax_step(dtype: Any) -> Program:
    """A training step whose batch is split over four devices."""
    clip, adam = optax.clip_by_global_norm(0.5), optax.adamw(0.05)
    params = {"in": normal(dtype, 6, 12) / 3, "out": normal(dtype, 12, 4) / 3}

    def step(params: Any, state: Any, x: jax.Array) -> Any:
        def loss(params: Any) -> jax.Array:
            hidden = jax.nn.elu(x @ params["in"])
            logits = hidden @ params["out"]
            return optax.softmax_cross_entropy(logits, jax.nn.softmax(x[:, :4])).mean()

        value, grads = jax.value_and_grad(loss)(params)
        grads = clip.update(grads, clip.init(grads))[0]
        updates, state = adam.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    mesh = Mesh(np.array(jax.devices()[:4]), ("data",))
    state = adam.update(params, adam.init(params), params)[1]
    whole = jax.device_put((params, state), NamedSharding(mesh, PartitionSpec()))
    return step, (
        *whole,
        jax.device_put(normal(dtype, 8, 6), NamedSharding(mesh, PartitionSpec("data"))),
    )


def diffrax_solve(dtype: Any) -> Program:
    """A loop whose trips depend on the data. The solver's own arithmetic is float32."""
    import diffrax

    def solve(weights: jax.Array, start: jax.Array) -> jax.Array:
        def field(t: jax.Array, y: jax.Array, args: None) -> jax.Array:
            drive = jnp.tanh(weights @ y.astype(dtype))
            decay = 0.3 * y
            return drive - decay + jnp.sin(2.0 * t)

        term, steps = diffrax.ODETerm(field), diffrax.PIDController(1e-2, 1e-2)
        solved = diffrax.diffeqsolve(
            term, diffrax.Heun(), 0.0, 1.0, 0.1, start, stepsize_controller=steps, max_steps=32,
            throw=False, adjoint=diffrax.ForwardMode(),
        )  # fmt: skip
        return jnp.nan_to_num(solved.ys[0], nan=jnp.nan, posinf=jnp.nan) * 2.0

    return solve, (normal(dtype, 4, 4), normal(jnp.float32, 4))


def gpt2_forward(dtype: Any, *, published: bool = False) -> Program:
    config = gpt2.FULL if published else gpt2.TINY
    params = gpt2.load(dtype) if published else gpt2.init(config, dtype)
    return functools.partial(gpt2.forward, config), (params, jnp.arange(8)[None] * 7)


def resnet_forward(dtype: Any, *, published: bool = False) -> Program:
    config = resnet.FULL if published else resnet.TINY
    params = resnet.load(dtype) if published else resnet.init(config, dtype)
    return functools.partial(resnet.forward, config), (
        params,
        resnet.random_images(config, 1, dtype),
    )


MODELS: dict[str, Callable[[Any], Program]] = {
    each.__name__: each
    for each in (
        *(flax_attention, flax_lstm, equinox_gru, keras_convnet),
        *(optax_step, diffrax_solve, gpt2_forward, resnet_forward),
    )
}
PUBLISHED = {
    "gpt2_published": functools.partial(gpt2_forward, published=True),
    "resnet18_published": functools.partial(resnet_forward, published=True),
}
"""With their real weights, which are downloaded."""
