"""Training steps whose layers, losses and optimisers are Flax's, Equinox's, Keras's and Optax's."""

import os
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn

BATCH, LENGTH, WIDTH, CLASSES = 8, 16, 16, 5


class Model(NamedTuple):
    """From features [batch, length, width] to logits [batch, classes], in the weights' dtype."""

    weights: Any
    apply: Callable[[Any, jax.Array], jax.Array]


def _flax(layers: Callable[[jax.Array], jax.Array]) -> Model:
    class Classifier(nn.Module):
        @nn.compact
        def __call__(self, x: jax.Array) -> jax.Array:
            return nn.Dense(CLASSES)(layers(x).mean(axis=1))

    example = jnp.zeros((BATCH, LENGTH, WIDTH))
    start = jax.jit(Classifier().init)(jax.random.key(0), example)

    def apply(weights: Any, x: jax.Array) -> jax.Array:
        variables, keys = start | {"params": weights}, {"dropout": jax.random.key(1)}
        return Classifier().apply(variables, x, mutable=["batch_stats"], rngs=keys)[0]

    return Model(start["params"], apply)


def flax_mlp() -> Model:
    def layers(x: jax.Array) -> jax.Array:
        x = nn.Dropout(0.1, deterministic=False)(nn.relu(nn.Dense(32)(x)))
        return nn.relu(nn.Dense(32)(x))

    return _flax(layers)


def flax_attention() -> Model:
    def layers(x: jax.Array) -> jax.Array:
        mask = nn.make_causal_mask(x[..., 0])
        x = x + nn.MultiHeadDotProductAttention(2)(nn.LayerNorm()(x), mask=mask)
        return nn.gelu(nn.Dense(32)(nn.RMSNorm()(x)))

    return _flax(layers)


def flax_convnet() -> Model:
    def layers(x: jax.Array) -> jax.Array:
        x = nn.relu(nn.BatchNorm(use_running_average=False)(nn.Conv(16, (3,))(x)))
        return nn.max_pool(x, (2,), (2,))

    return _flax(layers)


def flax_lstm() -> Model:
    def layers(x: jax.Array) -> jax.Array:
        start = (jnp.zeros((len(x), 16), x.dtype),) * 2
        return nn.RNN(nn.OptimizedLSTMCell(16))(x, initial_carry=start)

    return _flax(layers)


def _equinox(layers: Any, one: Callable[[Any, jax.Array], jax.Array]) -> Model:
    head = eqx.nn.Linear(WIDTH, CLASSES, key=jax.random.key(2))
    weights, rest = eqx.partition((layers, head), eqx.is_inexact_array)

    def apply(weights: Any, x: jax.Array) -> jax.Array:
        layers, head = eqx.combine(weights, rest)
        return jax.vmap(lambda x: head(one(layers, x)))(x)

    return Model(weights, apply)


def equinox_mlp() -> Model:
    mlp = eqx.nn.MLP(WIDTH, WIDTH, 32, 1, jax.nn.silu, key=jax.random.key(0))
    return _equinox(mlp, lambda mlp, x: jax.vmap(mlp)(x).mean(axis=0))


def equinox_attention() -> Model:
    layers = eqx.nn.MultiheadAttention(2, WIDTH, key=jax.random.key(0)), eqx.nn.LayerNorm(WIDTH)
    return _equinox(layers, lambda own, x: jax.vmap(own[1])(x + own[0](x, x, x)).mean(axis=0))


def equinox_gru() -> Model:
    def one(cell: Any, x: jax.Array) -> jax.Array:
        return jax.lax.scan(lambda h, x: (cell(x, h), None), jnp.zeros_like(x[0]), x)[0]

    return _equinox(eqx.nn.GRUCell(WIDTH, WIDTH, key=jax.random.key(0)), one)


def equinox_convnet() -> Model:
    layers = eqx.nn.Conv1d(WIDTH, WIDTH, 3, key=jax.random.key(0)), eqx.nn.GroupNorm(4, WIDTH)
    return _equinox(layers, lambda own, x: jax.nn.relu(own[1](own[0](x.T))).mean(axis=1))


def _keras(layers: Callable[[Any, str], list[Any]]) -> Model:
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    @cache
    def built(dtype: str) -> Any:
        keras.utils.set_random_seed(0)
        own = [*layers(keras.layers, dtype), keras.layers.GlobalAveragePooling1D(dtype=dtype)]
        start = keras.Input((LENGTH, WIDTH), dtype=dtype)
        return keras.Sequential([start, *own, keras.layers.Dense(CLASSES, dtype=dtype)])

    models = {name: built(name) for name in ("float32", "bfloat16")}

    def apply(weights: Any, x: jax.Array) -> jax.Array:
        model = models[x.dtype.name]
        state = [each.value for each in model.non_trainable_variables]
        return model.stateless_call(weights, state, x, training=True)[0]

    return Model([each.value for each in models["float32"].trainable_variables], apply)


def keras_mlp() -> Model:
    return _keras(
        lambda k, dtype: [k.Dense(32, "gelu", dtype=dtype), k.LayerNormalization(dtype=dtype)]
    )


def keras_convnet() -> Model:
    return _keras(
        lambda k, dtype: [
            k.Conv1D(16, 3, dtype=dtype),
            k.BatchNormalization(dtype=dtype),
            k.ReLU(dtype=dtype),
        ]
    )


MODELS = {
    each.__name__: cache(each)
    for each in (
        *(flax_mlp, flax_attention, flax_convnet, flax_lstm),
        *(equinox_mlp, equinox_attention, equinox_gru, equinox_convnet),
        *(keras_mlp, keras_convnet),
    )
}
OPTIMISERS = {
    "adamw": optax.chain(optax.clip_by_global_norm(1), optax.adamw(1e-3)),
    "sgd": optax.sgd(0.1, momentum=0.9),
    "lion": optax.lion(optax.cosine_decay_schedule(1e-3, 1000)),
    "rmsprop": optax.rmsprop(1e-3),
}
PRECISIONS = {
    "f32": (jnp.float32, jnp.float32),
    "bf16": (jnp.bfloat16, jnp.bfloat16),
    "mixed": (jnp.float32, jnp.bfloat16),
}
"""The dtype of the weights, and of the computation."""


def batch(seed: int) -> tuple[np.ndarray, np.ndarray]:
    random = np.random.default_rng(seed)
    x = random.standard_normal((BATCH, LENGTH, WIDTH), np.float32)
    return x, random.integers(CLASSES, size=BATCH, dtype=np.int32)


def loss(model: Model, dtype: Any, weights: Any, x: jax.Array, labels: jax.Array) -> jax.Array:
    logits = model.apply(jax.tree.map(lambda w: w.astype(dtype), weights), x.astype(dtype))
    losses = optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), labels)
    return losses.mean()


def training_step(name: str, precision: str, optimiser: str, seed: int) -> tuple[Any, tuple]:
    """A step and its arguments: the first step for an even seed, and else the fourth."""
    model, (kept, dtype), tx = MODELS[name](), PRECISIONS[precision], OPTIMISERS[optimiser]

    @jax.jit
    def step(weights: Any, state: Any, x: jax.Array, labels: jax.Array) -> Any:
        value, gradients = jax.value_and_grad(partial(loss, model, dtype))(weights, x, labels)
        updates, state = tx.update(gradients, state, weights)
        return optax.apply_updates(weights, updates), state, value

    weights = jax.tree.map(lambda w: np.asarray(w).astype(kept), model.weights)
    state = jax.jit(tx.init)(weights)
    for earlier in range(3 * (seed % 2)):
        weights, state, _ = step(weights, state, *batch(1000 + earlier))
    return step, (weights, state, *batch(seed))
