"""Keras on JAX: its own steps, steps that assign variables, and stateless ones."""

from __future__ import annotations

import os
from typing import Any

import jax
import numpy as np
import pytest

import hlosum
from tests.frontends.common import argument_names

X, Y = np.arange(8, dtype=np.float32).reshape(2, 4), np.ones((2, 1), np.float32)


@pytest.fixture(scope="module")
def keras() -> Any:
    os.environ["KERAS_BACKEND"] = "jax"
    return pytest.importorskip("keras")


def fresh(keras: Any) -> Any:
    keras.utils.set_random_seed(0)
    layers = [keras.layers.BatchNormalization(name="norm"), keras.layers.Dense(1, name="head")]
    model = keras.Sequential([keras.Input((4,)), *layers], name="model")
    model.compile(keras.optimizers.Adam(0.1, name="adam"), "mse", jit_compile=True)
    return model


def values(model: Any) -> Any:
    variables = [*model.variables, *model.optimizer.variables, *model.metrics_variables]
    return np.concatenate([np.ravel(variable.value) for variable in variables])


def in_place(model: Any, x: Any, y: Any, training: bool = True) -> Any:
    def loss_of(weights: Any) -> Any:
        others = [variable.value for variable in model.non_trainable_variables]
        out, others = model.stateless_call(weights, others, x, training=training)
        return jax.numpy.square(out - y).mean(), others

    weights = [variable.value for variable in model.trainable_variables]
    (loss, others), grads = jax.value_and_grad(loss_of, has_aux=True)(weights)
    model.optimizer.apply(grads, model.trainable_variables)
    for variable, value in zip(model.non_trainable_variables, others, strict=True):
        variable.assign(value)
    return loss


WAYS = {
    "train_on_batch": lambda model: (model.train_on_batch, ()),
    "argument": lambda model: (in_place, (model,)),
    "closure": lambda model: (lambda x, y: in_place(model, x, y), ()),
}


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
def test_trace_takes_the_step_and_a_verdict_does_not(keras: Any, way: str) -> None:
    model, twin = fresh(keras), fresh(keras)
    (function, args), (plain, plain_args) = WAYS[way](model), WAYS[way](twin)
    traced = hlosum.trace(function, include="op:argument")
    for _ in range(2):
        loss, trace = traced(*args, X, Y)
        np.testing.assert_allclose(loss, plain(*plain_args, X, Y), rtol=1e-4)
    np.testing.assert_allclose(before := values(model), values(twin), rtol=1e-4, atol=1e-6)
    names = {"model/head/kernel", "model/norm/moving_mean", "adam/model_head_kernel_velocity"}
    assert names <= set(argument_names(trace))
    report = hlosum.find_nan(function, *args, X, Y * 1e30)
    assert report.verdict == "found"
    np.testing.assert_array_equal(values(model), before)


def test_a_model_is_a_function_and_its_keywords_stay_python_values(keras: Any) -> None:
    model = fresh(keras)
    before = values(model)
    assert hlosum.compare(model, X, training=True, b="eager", rtol=1e-4).verdict == "same"
    np.testing.assert_array_equal(values(model), before)
    out, trace = hlosum.trace(model.predict_on_batch)(X)
    np.testing.assert_allclose(out, model(X), rtol=1e-5)
    assert "model/head/kernel" in argument_names(trace)
    with pytest.raises(hlosum.InputError, match="train_on_batch"):
        hlosum.find_nan(model.fit, X, Y)


@pytest.mark.slow
@pytest.mark.parametrize(("method", "steps"), [("fit", 1), ("evaluate", 2), ("predict", 1)])
def test_a_recording_names_the_variables(
    keras: Any, method: str, steps: int, tmp_path: Any
) -> None:
    model = fresh(keras)
    model.steps_per_execution = steps
    with hlosum.record(tmp_path / "run", include="op:argument"):
        getattr(model, method)(*(X, Y)[: 1 if method == "predict" else 2], batch_size=1, verbose=0)
    tables = hlosum.load(tmp_path / "run").tables
    shapes = {site.origin.name: site.shape for table in tables for site in table.sites}
    assert (shapes["model/head/kernel"], shapes["model/norm/gamma"]) == ((4, 1), (4,))


def test_a_stateless_steps_lists_are_named_unless_two_models_fit(keras: Any) -> None:
    model, other = fresh(keras), fresh(keras)
    weights = [variable.value for variable in model.trainable_variables]
    others = [variable.value for variable in model.non_trainable_variables]

    def forward(weights: Any, x: Any) -> Any:
        return model.stateless_call(weights, others, x)[0]

    def both(weights: Any, x: Any) -> Any:
        return forward(weights, x) + other.stateless_call(weights, others, x)[0]

    for function, name in ((forward, "weights['model/head/kernel']"), (both, "weights[2]")):
        assert name in argument_names(hlosum.trace(jax.jit(function))(weights, X)[1])
