"""Flax NNX steps, in each of the ways that they are written."""

from __future__ import annotations

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import hlosum
from tests.frontends.common import argument_names

try:
    from flax import nnx
except (ImportError, AttributeError):
    pytest.skip("Flax NNX does not import with this jax", allow_module_level=True)

pytestmark = pytest.mark.core
TOKENS = np.arange(2)


class Model(nnx.Module):
    def __init__(self, rngs: Any) -> None:
        self.table = nnx.Embed(3, 2, rngs=rngs)
        self.layers = nnx.List([nnx.Linear(2, 4, use_bias=False, rngs=rngs)])
        self.calls = nnx.BatchStat(jnp.zeros(()))
        self.scale = jnp.ones(4)

    def __call__(self, tokens: Any) -> Any:
        self.calls[...] += 1
        return self.layers[0](self.table(tokens)) * self.scale


def step(model: Any, optimizer: Any, tokens: Any, gain: float = 1.0) -> Any:
    loss, grads = nnx.value_and_grad(lambda model: jnp.linalg.norm(model(tokens) * gain))(model)
    optimizer.update(model, grads)
    return loss


def fresh() -> tuple[Any, Any]:
    model = Model(nnx.Rngs(0))
    return model, nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)


def values(*objects: Any) -> list[Any]:
    return np.concatenate([np.ravel(x) for x in jax.tree.leaves(nnx.state(objects))]).tolist()


class Trainer(nnx.Module):
    def __init__(self, model: Any, optimizer: Any) -> None:
        self.model, self.optimizer = model, optimizer

    @nnx.jit
    def step(self, tokens: Any) -> Any:
        return step(self.model, self.optimizer, tokens)


class PlainTrainer:
    def __init__(self, model: Any, optimizer: Any) -> None:
        self.model, self.optimizer, self.jitted = model, optimizer, nnx.jit(step)
        self.unused = nnx.Linear(1, 1, rngs=nnx.Rngs(0), bias_init=lambda *_: jnp.full(1, jnp.nan))

    def step(self, tokens: Any) -> Any:
        return self.jitted(self.model, self.optimizer, tokens)


def sharded(*state: Any) -> Any:
    whole = jax.sharding.make_single_device_sharding(jax.devices()[0])
    by_kind = nnx.StateSharding({nnx.BatchStat: whole, ...: whole})
    return nnx.jit(step, in_shardings=(by_kind, None, None)), state


WAYS = {
    "jit": lambda *state: (nnx.jit(step), state),
    "undecorated": lambda *state: (step, state),
    "donated": lambda *state: (nnx.jit(step, donate_argnums=(0, 1)), state),
    "tree mode": lambda *state: (nnx.jit(step, graph=False), state),
    "no graph updates": lambda *state: (nnx.jit(step, graph_updates=False), state),
    "partial": lambda *state: (partial(step, *state, gain=1.0), ()),
    "cached_partial": lambda *state: (nnx.cached_partial(nnx.jit(step), *state), ()),
    "jit_partial": lambda *state: (nnx.jit_partial(step, *state, graph_updates=False), ()),
    "method": lambda *state: (Trainer(*state).step, ()),
    "StateSharding": sharded,
    "closure": lambda model, optimizer: (lambda tokens: step(model, optimizer, tokens), ()),
    "attributes": lambda *state: (PlainTrainer(*state).step, ()),
}


@pytest.fixture(scope="module")
def after_two_steps() -> list[Any]:
    state, jitted = fresh(), nnx.jit(step)
    return [*(float(jitted(*state, TOKENS)) for _ in range(2)), *values(*state)]


@pytest.mark.parametrize("way", WAYS)
def test_trace_updates_the_callers_state_and_names_it(way: str, after_two_steps: Any) -> None:
    function, args = WAYS[way](*(state := fresh()))
    traced = hlosum.trace(function, include="op:argument")
    (first, _), (second, trace) = traced(*args, TOKENS), traced(*args, TOKENS)
    np.testing.assert_allclose([first, second, *values(*state)], after_two_steps, atol=1e-5)
    sites = zip(argument_names(trace), trace.tables[0].sites, strict=False)
    shapes = {name.removeprefix("self."): site.shape for name, site in sites}
    assert shapes.items() >= {
        ("model.layers[0].kernel", (2, 4)),
        ("model.calls", ()),
        ("model.scale", (4,)),
        ("optimizer.opt_state[0].nu.table.embedding", (3, 2)),
    }


@pytest.mark.parametrize("way", ["donated", "undecorated", "jit_partial", "attributes"])
def test_a_verdict_examines_the_new_state_and_leaves_the_callers(way: str) -> None:
    function, args = WAYS[way](*(state := fresh()))
    state[0].table.embedding[...] *= 0  # the loss is 0, and its gradient NaN
    before = values(*state)
    assert hlosum.find_nan(function, *args, TOKENS).verdict == "found"
    assert values(*state) == before


def test_compare_sees_a_difference_in_state_alone_and_the_eager_side_leaves_it() -> None:
    def count(amount: int, model: Any) -> None:
        model.calls[...] += amount

    model, _ = fresh()
    one, two = partial(count, 1), partial(count, 2)
    assert hlosum.compare(one, model, b=two).verdict == "different"
    assert hlosum.compare(one, model, b="eager").verdict == "same"
    assert model.calls[...] == 0


def test_a_model_is_a_function_and_shared_variables_stay_shared() -> None:
    model, _ = fresh()
    model.tied = model.table
    _, trace = hlosum.trace(model, level="kernel", include="name:table.embedding")(TOKENS)
    assert "self.table.embedding" in [record.name for record in trace.records]
    assert model.calls[...] == 1 and model.tied is model.table


def test_a_recording_has_the_same_names(tmp_path: Any) -> None:
    state = fresh()
    with hlosum.record(tmp_path / "run", functions="step"):
        nnx.jit(step)(*state, TOKENS)
    names = argument_names(hlosum.load(tmp_path / "run"))
    assert {"model.layers[0].kernel", "optimizer.opt_state[0].nu.table.embedding"} <= set(names)


def test_split_state_has_the_same_names() -> None:
    graph, state = nnx.split(fresh()[0])
    _, trace = hlosum.trace(jax.jit(lambda state: nnx.merge(graph, state).table(TOKENS)))(state)
    assert argument_names(trace) == ["state.table.embedding"]


def test_a_model_that_is_only_read_or_never_used_is_no_result() -> None:
    trainer = PlainTrainer(*fresh())
    assert hlosum.find_nan(trainer.step, TOKENS).verdict == "clean"
    _, trace = hlosum.trace(lambda tokens: trainer.model.table(tokens))(TOKENS)
    assert argument_names(trace) == ["tokens"]


def test_hijax_variables_are_refused() -> None:
    with nnx.var_defaults(hijax=True):
        model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    with pytest.raises(hlosum.InputError, match="hijax"):
        hlosum.find_nan(jax.jit(lambda model, x: model(x)), model, jnp.ones(2))


def test_state_that_cannot_be_found_is_refused() -> None:
    calls = nnx.BatchStat(jnp.zeros(()))
    with pytest.raises(hlosum.InputError, match="as arguments"):
        hlosum.find_nan(lambda x: calls.set_value(x), 1.0)
    assert calls[...] == 0
