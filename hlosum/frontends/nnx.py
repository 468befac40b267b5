"""Flax NNX, whose steps update their models and optimizers in place."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from itertools import count, islice
from typing import Any

import jax
import numpy as np
from flax import errors, nnx
from flax.nnx import extract, graphlib
from flax.nnx.transforms import compilation

from hlosum.dialects import compat, effects
from hlosum.frontends import paths
from hlosum.frontends.frontend import Adapter, Call, Frontend, Function
from hlosum.frontends.reach import reachable


class _NNX(Frontend):
    def adapter(self, call: Call, jit_options: Mapping[str, Any]) -> Adapter | None:
        function = call.function
        if _is_jitted(function) and not jit_options:
            return _adapter(function)
        if compat.is_jitted(function):
            return None
        takes_state, options = _has_state((call.args, call.kwargs)), jit_options or _settings(call)
        jit = nnx.jit if takes_state else jax.jit
        if (takes_state or not call.bound) and (held := _held_state(call, partial(jit, **options))):
            lent = nnx.jit(_taking(function, held), graph=True, graph_updates=False, **options)
            return Adapter(lent.jitted_fn, lambda run: partial(_calling(lent, run), **held))
        return _adapter(nnx.jit(function, **options)) if takes_state else None

    def unbound(self, function: Any) -> Call | None:
        if isinstance(function, nnx.Module):
            return Call(type(function).__call__, (function,), {})
        held = effects.captured(function)
        if {"f", "cached_args"} <= held.keys():  # from `nnx.cached_partial`
            return Call(held["f"], held["cached_args"], {})
        return None

    def refusal(self, error: Exception) -> str | None:
        # NNX's transforms say the same with a bare ValueError.
        if not isinstance(error, errors.TraceContextError) and "trace level" not in str(error):
            return None
        return (
            "the function updates NNX state that it was not given: "
            "pass the model and the optimizer as arguments, or bind them with functools.partial"
        )

    def names(self, call: Call) -> Mapping[str, str]:
        if not isinstance(call.function, compilation.SimpleJitPartialFn):
            return dict(_names(call))
        # `nnx.jit_partial` passes what it has bound as one flat list.
        held, (flat, *rest) = effects.captured(call.function.f), call.args
        whole = Call(held["fun"], (*held["partial_treedef"].unflatten(flat), *rest), call.kwargs)
        better = dict(_names(whole))
        pairs = zip(paths.named_leaves(call), paths.named_leaves(whole), strict=False)
        bound = islice(pairs, len(jax.tree.leaves(flat)))
        return {name: better.get(full, full) for (name, _), (full, _) in bound}


def _names(call: Call) -> Iterator[tuple[str, str]]:
    kinds = extract.NodeStates, extract.TreeState, nnx.State, nnx.Pytree, nnx.Variable
    for name, node in paths.named_leaves(call, lambda x: isinstance(x, kinds)):
        if isinstance(node, kinds):
            for path, keys in _leaf_keys(node):
                yield name + paths.spelled(path), name + "".join(map(_spelled, keys))


def _leaf_keys(node: Any) -> Iterator[tuple[paths.Path, paths.Path]]:
    """For each array: JAX's path to it, and the attributes by which the model reaches it."""
    own = _graph_keys(node) if isinstance(node, extract.NodeStates) else None
    for path, variable in jax.tree.leaves_with_path(node, lambda x: isinstance(x, nnx.Variable)):
        keys = graphlib.jax_to_nnx_path(path)
        if own is not None:  # `states`, the state's number, and the variable's
            keys = (*own[keys[1]][keys[2]], *keys[3:])
        elif isinstance(node, extract.TreeState):
            keys = keys[1:]
        for inner, _ in jax.tree.leaves_with_path(variable):  # a variable's first key is `value`
            yield (*path, *inner), (*keys, *graphlib.jax_to_nnx_path(inner[1:]))


def _graph_keys(node: extract.NodeStates) -> list[list[paths.Path]]:
    """The keys of each state's variables. A graph lists its nodes and attributes depth first."""
    nodes, attributes = iter(node.graphdef.nodes), iter(node.graphdef.attributes)

    def walk(keys: paths.Path) -> Iterator[tuple[paths.Path, Any]]:
        if isinstance(each := next(nodes), graphlib.VariableDef):
            yield keys, each.type.from_metadata(None, each.metadata)
        for _ in range(each.num_attributes if isinstance(each, graphlib.NodeDef) else 0):
            key, attribute = next(attributes)
            if isinstance(attribute, graphlib.NodeAttr):
                yield from walk((*keys, key))
            elif not isinstance(attribute, graphlib.Static):
                yield (*keys, key), None

    variables = list(walk(()))
    if not isinstance(node.metadata, nnx.StateSharding):
        return [[keys for keys, _ in variables]]
    states = nnx.FlatState(variables, sort=False).split(*node.metadata.filters, ...)
    return [list(state.paths) for state in states]


def _spelled(key: Any) -> str:
    return f".{key}" if isinstance(key, str) and key.isidentifier() else f"[{key!r}]"


def _is_jitted(function: Any) -> bool:
    return type(function).__module__ == compilation.__name__ and hasattr(function, "jitted_fn")


def _is_stateful(value: Any) -> bool:
    return isinstance(value, nnx.Pytree | nnx.Variable)


def _has_state(tree: Any) -> bool:
    return any(map(_is_stateful, jax.tree.leaves(tree, is_leaf=_is_stateful)))


def _settings(call: Call) -> dict[str, Any]:
    """What was bound and holds no array, such as `train=True`, stays a Python value."""

    def is_setting(value: Any) -> bool:
        leaves = jax.tree.leaves(value, is_leaf=_is_stateful)
        return not any(_is_stateful(x) or isinstance(x, jax.Array | np.ndarray) for x in leaves)

    numbers = [i for i in call.bound if isinstance(i, int) and is_setting(call.args[i])]
    names = [k for k in call.bound if isinstance(k, str) and is_setting(call.kwargs[k])]
    return {"static_argnums": numbers, "static_argnames": names} if call.bound else {}


def _held_state(call: Call, jit: Callable[[Function], Any]) -> dict[str, Any]:
    """The models that a function reaches by itself, by name, if a jit cannot leave them so.

    NNX empties a model that it fails to update, so the attempt is made on copies.
    """
    found = reachable(call.function, lambda x: isinstance(x, nnx.Pytree))
    if not found:
        return {}
    models = [model for _, model in found]
    try:
        with _standing_for(models, nnx.clone(models)):
            jit(call.function).trace(*call.args, **call.kwargs)
    except Exception as error:
        if FRONTEND.refusal(error):
            taken = {*inspect.signature(call.function).parameters, *call.kwargs}
            held: dict[str, Any] = {}
            for name, model in found:
                names = (f"{name}_{n}" if n else name for n in count())
                held[next(x for x in names if x not in taken and x not in held)] = model
            return held
    return {}


def _taking(function: Function, held: Mapping[str, Any]) -> Function:
    """`function`, with the models that it holds as more keyword arguments."""

    def lent(*args: Any, **kwargs: Any) -> Any:
        with _standing_for(list(held.values()), [kwargs.pop(name) for name in held]):
            return function(*args, **kwargs)

    more = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in held]
    parameters = [*inspect.signature(function).parameters.values(), *more]
    signature = inspect.Signature(sorted(parameters, key=lambda each: each.kind))
    vars(lent)["__signature__"] = signature
    lent.__name__ = getattr(function, "__name__", type(function).__name__)
    return lent


@contextmanager
def _standing_for(models: Sequence[Any], twins: Sequence[Any]) -> Iterator[None]:
    """Each model has its twin's attributes for a while, and then its own again."""
    own = [vars(model) for model in models]
    try:
        for model, twin in zip(models, twins, strict=True):
            object.__setattr__(model, "__dict__", vars(twin))
        yield
    finally:
        for model, attributes in zip(models, own, strict=True):
            object.__setattr__(model, "__dict__", attributes)


def _adapter(function: Any) -> Adapter:
    return Adapter(function.jitted_fn, partial(_calling, function))


def _calling(function: Any, run: Function) -> Function:
    twin = copy.copy(function)
    twin.__class__, twin.jitted_fn, twin.original = _twin_class(twin.__class__), run, function
    return twin  # type: ignore[no-any-return]


@cache
def _twin_class(base: type) -> type:
    """NNX files a call's state under its function, so the copy must pass for the original."""
    same = {
        "__hash__": lambda self: hash(self.original),
        "__eq__": lambda self, other: other is self or other is self.original,
    }
    return type(base.__name__, (base,), same)


FRONTEND = _NNX()
