"""Equinox functions and models, given as they are."""

from __future__ import annotations

from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import hlosum
from tests.frontends.common import argument_names

X = np.ones(4, np.float32)


class Model(eqx.Module):
    layers: list[Any]

    def __init__(self) -> None:
        self.layers = [jnp.log, eqx.nn.Linear(4, 2, key=jax.random.key(0))]

    def __call__(self, x: Any) -> Any:
        return self.layers[1](self.layers[0](x))

    @eqx.filter_jit
    def jitted(self, x: Any) -> Any:
        return self(x)

    def method(self, x: Any) -> Any:
        return self(x)


def apply(model: Model, x: Any, *, mode: str = "train") -> Any:
    assert isinstance(mode, str)
    return model(x)


WAYS = {
    "filter_jit": lambda model: (eqx.filter_jit(apply), (model,), "model"),
    "donated": lambda model: (eqx.filter_jit(apply, donate="all"), (model,), "model"),
    "undecorated": lambda model: (apply, (model,), "model"),
    "partial": lambda model: (partial(eqx.filter_jit(apply), model, mode="test"), (), "model"),
    "eqx.Partial": lambda model: (eqx.Partial(apply, model), (), "model"),
    "model": lambda model: (model, (), "self"),
    "jitted model": lambda model: (eqx.filter_jit(model), (), "self"),
    "method": lambda model: (model.method, (), "self"),
    "jitted method": lambda model: (model.jitted, (), "self"),
}


@pytest.mark.core
@pytest.mark.parametrize("way", WAYS)
def test_a_function_takes_its_usual_arguments_which_have_their_names(way: str) -> None:
    function, args, owner = WAYS[way](model := Model())
    assert hlosum.find_nan(function, *args, -X).first.op == "stablehlo.log"
    expected = model(X)  # which a donating verdict would have left without weights
    out, trace = hlosum.trace(function)(*args, X)
    np.testing.assert_allclose(out, expected)
    names = {f"{owner}.layers[1].weight", f"{owner}.layers[1].bias", "x"}
    assert set(argument_names(trace)) == names


def test_an_undecorated_function_is_filtered_if_its_model_has_settings() -> None:
    def step(dropout: Any, activation: Any, x: Any) -> Any:
        return dropout(activation(x))

    dropout = eqx.nn.Dropout(inference=True)
    assert hlosum.find_nan(step, dropout, jnp.log, -X).first.op == "stablehlo.log"


def test_a_training_step_returns_its_model_and_names_the_optimizers_state() -> None:
    model, adam = Model(), optax.adam(0.1)

    @eqx.filter_jit
    def step(model: Model, x: Any, *, state: Any) -> Any:
        updates, state = adam.update(eqx.filter_grad(lambda m: m(x).sum())(model), state)
        return eqx.apply_updates(model, updates), state

    state = adam.init(eqx.filter(model, eqx.is_array))
    out, trace = hlosum.trace(step, level="kernel")(model, 2 * X, state=state)
    assert eqx.tree_equal(out, step(model, 2 * X, state=state))
    assert "state[0].nu.layers[1].weight" in argument_names(trace)
    assert hlosum.compare(step, model, 2 * X, state=state, b="eager", rtol=1e-5).verdict == "same"


@pytest.mark.parametrize("way", ["filter_jit", "donated", "jitted model", "jitted method"])
def test_a_recording_has_the_same_names(way: str, tmp_path: Any) -> None:
    function, args, owner = WAYS[way](Model())
    with hlosum.record(tmp_path / "run"):
        function(*args, X)
    assert f"{owner}.layers[1].weight" in argument_names(hlosum.load(tmp_path / "run"))


def test_a_traced_step_raises_as_the_step_does() -> None:
    step = eqx.filter_jit(lambda x: eqx.error_if(x, x < 0, "below zero"))
    with pytest.raises(eqx.EquinoxRuntimeError, match="below zero"):
        hlosum.trace(step)(-X)
    with pytest.raises(hlosum.InputError, match="static_argnums"):
        hlosum.trace(step, static_argnums=0)(X)
