"""Flax NNX, whose steps update their models and optimizers in place."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from functools import cache, partial
from typing import Any

import jax
import numpy as np
from flax import nnx
from flax.nnx.transforms import compilation

from hlosum.dialects import compat, effects
from hlosum.frontends.frontend import Adapter, Call, Frontend, Function


class _NNX(Frontend):
    def adapter(self, call: Call, jit_options: Mapping[str, Any]) -> Adapter | None:
        function = call.function
        if not _is_jitted(function) or jit_options:
            if not _has_state((call.args, call.kwargs)) or compat.is_jitted(function):
                return None
            function = nnx.jit(function, **(jit_options or _bound_settings(call)))
        return Adapter(function.jitted_fn, partial(_calling, function))

    def unbound(self, function: Any) -> Call | None:
        if isinstance(function, nnx.Module):
            return Call(type(function).__call__, (function,), {})
        held = effects.captured(function)
        if {"f", "cached_args"} <= held.keys():  # from `nnx.cached_partial`
            return Call(held["f"], held["cached_args"], {})
        return None


def _is_jitted(function: Any) -> bool:
    return type(function).__module__ == compilation.__name__ and hasattr(function, "jitted_fn")


def _is_stateful(value: Any) -> bool:
    return isinstance(value, nnx.Pytree | nnx.Variable)


def _has_state(tree: Any) -> bool:
    return any(map(_is_stateful, jax.tree.leaves(tree, is_leaf=_is_stateful)))


def _bound_settings(call: Call) -> dict[str, Any]:
    """What was bound and holds no array, such as `train=True`, stays a Python value."""

    def is_setting(value: Any) -> bool:
        leaves = jax.tree.leaves(value, is_leaf=_is_stateful)
        return not any(_is_stateful(x) or isinstance(x, jax.Array | np.ndarray) for x in leaves)

    numbers = [i for i in call.bound if isinstance(i, int) and is_setting(call.args[i])]
    names = [k for k in call.bound if isinstance(k, str) and is_setting(call.kwargs[k])]
    return {"static_argnums": numbers, "static_argnames": names}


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
