"""Keras on JAX, whose variables are assigned in place, and passed to `fit`'s steps as lists."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import keras
import numpy as np
from keras.src.backend.common.variables import initialize_all_variables

from hlosum.dialects import compat
from hlosum.errors import InputError
from hlosum.frontends import paths
from hlosum.frontends.frontend import Adapter, Call, Frontend, Function
from hlosum.frontends.reach import reachable


class _Keras(Frontend):
    def adapter(self, call: Call, jit_options: Mapping[str, Any]) -> Adapter | None:
        function = call.function
        if keras.backend.backend() != "jax" or call.bound or compat.is_jitted(function):
            return None
        if isinstance(model := getattr(function, "__self__", None), keras.Model):
            if function.__name__ in ("fit", "evaluate", "predict"):
                raise InputError(
                    f"{function.__name__} runs many steps: call it inside hlosum.record, "
                    "or give train_on_batch, test_on_batch or predict_on_batch"
                )
            if function.__name__.endswith("_on_batch") and not jit_options:
                return _on_batch(model, function.__name__.removesuffix("_on_batch"), function)
        step = _Step(function)
        try:
            plan = step.plan(call.args, call.kwargs)[0]
        except Exception:
            if step.uses_variables:
                raise
            return None  # `jax.jit` has its own way with the arguments, and its own errors
        if jit_options and plan.written:
            raise InputError(f"a step that assigns Keras variables takes no {min(jit_options)}")
        # To `jax.jit`, the variables that a closure only reads are constants, and they stay so.
        given = [function, model, *jax.tree.leaves((call.args, call.kwargs))]
        is_keras = plan.written or any(_is_owner(x) or isinstance(x, keras.Variable) for x in given)
        return Adapter(step.jit, step.around) if is_keras and not jit_options else None

    def names(self, call: Call) -> Mapping[str, str]:
        if call.args and isinstance(plan := call.args[0], _Plan):
            return plan.names()
        lists = [(name, x) for name, x in paths.named_leaves(call, _is_list) if _is_list(x)]
        return dict(_names_by_shape(lists, call.function)) if lists else {}


def _on_batch(model: Any, kind: str, method: Function) -> Adapter:
    """`train_on_batch` and its kin gather the state, call `train_function`, and assign."""

    def predict_step(state: Any, data: Any) -> Any:
        outputs, non_trainable = model.predict_step(state, data)
        return outputs, (state[0], non_trainable)

    def around(run: Function, /, *args: Any, **kwargs: Any) -> Any:
        own, name = vars(model), f"{kind}_function"
        before, metrics = own[name], [(v, v.value) for v in model.metrics_variables]
        own[name] = lambda state, batches: run(state, next(batches))
        try:
            return method(*args, **kwargs)
        except BaseException:  # the step was not taken, and the metrics were reset for it
            for variable, value in metrics:
                variable.assign(value)
            own["_jax_state_synced"] = True
            raise
        finally:
            own[name] = before

    step = predict_step if kind == "predict" else getattr(model, f"{kind}_step")
    return Adapter(jax.jit(step, donate_argnums=0), lambda run: partial(around, run))


class _Scope(keras.StatelessScope):  # type: ignore[misc]
    """Keeps assignments from the variables, and notes which are read and which are assigned."""

    def __init__(self, values: Any = ()) -> None:
        super().__init__(list(values), initialize_variables=False)
        self.used: dict[int, Any] = {}
        self.written: dict[int, Any] = {}

    def get_current_value(self, variable: Any) -> Any:
        self.used[id(variable)] = variable
        return super().get_current_value(variable)

    def add_update(self, update: tuple[Any, Any]) -> None:
        self.used[id(update[0])] = self.written[id(update[0])] = update[0]
        super().add_update(update)


class _Plan:
    """A step with all but its arrays fixed, and the variables that it then uses."""

    def __init__(self, function: Function, tree: Any, leaves: Sequence[Any]) -> None:
        self._function, self._tree = function, tree
        self._fixed = {i: leaf for i, leaf in enumerate(leaves) if not _is_traced(leaf)}
        self.variables: list[Any] = []
        self.written: list[Any] = []

    def call(self, arrays: Sequence[Any]) -> Call:
        rest, count = iter(arrays), len(arrays) + len(self._fixed)
        leaves = (self._fixed[i] if i in self._fixed else next(rest) for i in range(count))
        return Call(self._function, *self._tree.unflatten(leaves))

    def run(self, scope: _Scope, arrays: Sequence[Any]) -> Any:
        function, args, kwargs, _ = self.call(arrays)
        with scope:
            return function(*args, **kwargs)

    def names(self) -> dict[str, str]:
        labels = [[f"arrays[{i}]"] for i in range(self._tree.num_leaves - len(self._fixed))]
        known = set(map(id, labels))
        given = paths.named_leaves(self.call(labels), lambda x: id(x) in known)
        return {x[0]: name for name, x in given if id(x) in known} | {
            f"variables[{i}]": variable.path for i, variable in enumerate(self.variables)
        }


class _Step:
    """A function that uses variables as they are, as a jit that takes and returns their values."""

    def __init__(self, function: Function) -> None:
        def pure(plan: _Plan, variables: Sequence[Any], arrays: Sequence[Any]) -> Any:
            scope = _Scope(zip(plan.variables, variables, strict=True))
            return plan.run(scope, arrays), [scope.get_current_value(v) for v in plan.written]

        pure.__name__ = getattr(function, "__name__", type(function).__name__)
        self.jit, self.uses_variables = jax.jit(pure, static_argnums=0), False
        self._function, self._plans = function, dict[Any, _Plan]()

    def plan(self, args: Any, kwargs: Any) -> tuple[_Plan, list[Any]]:
        leaves, tree = jax.tree.flatten((args, dict(kwargs)))
        arrays, key = list(filter(_is_traced, leaves)), (tree, *map(_signature, leaves))
        if key not in self._plans:
            plan, scope = _Plan(self._function, tree, leaves), _Scope()
            try:
                jax.eval_shape(partial(plan.run, scope), arrays)
            finally:
                self.uses_variables = bool(scope.used)
                initialize_all_variables()  # those that the step has built, such as an optimizer's
            plan.variables, plan.written = [*scope.used.values()], [*scope.written.values()]
            self._plans[key] = plan
        return self._plans[key], arrays

    def around(self, run: Function) -> Function:
        def step(*args: Any, **kwargs: Any) -> Any:
            plan, arrays = self.plan(args, kwargs)
            result, values = run(plan, [variable.value for variable in plan.variables], arrays)
            for variable, value in zip(plan.written, values, strict=True):
                variable.assign(value)
            return result

        return step


def _is_traced(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | jax.Ref | np.ndarray | np.generic | float | complex)


def _signature(leaf: Any) -> Any:
    if _is_traced(leaf):
        return jax.typeof(leaf)
    return (type(leaf), leaf) if isinstance(leaf, int | str) else id(leaf)


def _is_list(value: Any) -> bool:
    return isinstance(value, list) and len(value) > 0 and all(hasattr(x, "dtype") for x in value)


def _names_by_shape(lists: Sequence[tuple[str, Any]], function: Any) -> Iterator[tuple[str, str]]:
    """A stateless step's lists hold only values, so each is known by its shapes and dtypes."""
    owners = [owner for _, owner in reachable(function, _is_owner)]
    known = {tuple(map(id, each)): (owner, each) for owner in owners for each in _lists_of(owner)}
    taken: set[Any] = set()
    for name, values in lists:
        fits = [key for key, (_, each) in known.items() if _types(each) == _types(values)]
        is_state = re.fullmatch(r"state\[\d\]", name)  # as `fit` passes them
        if len({id(known[key][0]) for key in fits}) == 1 and (is_state or len(values) > 1):
            # A model's lists that are alike come in the model's order.
            taken.add(key := next((key for key in fits if key not in taken), fits[0]))
            for i, variable in enumerate(known[key][1]):
                yield f"{name}[{i}]", variable.path if is_state else f"{name}[{variable.path!r}]"


def _types(values: Sequence[Any]) -> list[Any]:
    return [(tuple(x.shape), jax.dtypes.canonicalize_dtype(x.dtype)) for x in values]


def _is_owner(value: Any) -> bool:
    return isinstance(value, keras.Layer | keras.Optimizer | keras.Metric)


def _lists_of(owner: Any) -> list[Sequence[Any]]:
    if not isinstance(owner, keras.Layer):
        return [owner.variables]
    optimizer = getattr(getattr(owner, "optimizer", None), "variables", [])
    return [
        owner.trainable_variables, owner.non_trainable_variables, optimizer, owner.metrics_variables
    ]  # fmt: skip


FRONTEND = _Keras()
