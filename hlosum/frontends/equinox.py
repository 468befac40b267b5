"""Equinox, whose models hold functions and settings beside their arrays."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import equinox as eqx
import jax
from equinox import _errors, _jit

from hlosum.dialects import compat, effects
from hlosum.errors import InputError
from hlosum.frontends import paths
from hlosum.frontends.frontend import Adapter, Call, Frontend, Function


class _Equinox(Frontend):
    def adapter(self, call: Call, jit_options: Mapping[str, Any]) -> Adapter | None:
        function = call.function
        if not isinstance(function, _jit._JitWrapper):
            if jit_options or compat.is_jitted(function) or not _needs_filtering(call):
                return None
            function = eqx.filter_jit(function)
        elif jit_options:
            raise InputError(f"filter_jit decides {min(jit_options)} itself: leave it out")
        return Adapter(function._cached, partial(_calling, function))

    def unbound(self, function: Any) -> Call | None:
        if isinstance(function, eqx.Partial):
            return Call(function.func, function.args, function.keywords)
        if isinstance(function, eqx.Module) and not isinstance(function, _jit._JitWrapper):
            if hasattr(function, "__func__"):  # a method of a module is a module too
                return Call(function.__func__, (function.__self__,), {})  # type: ignore[attr-defined]
            return Call(type(function).__call__, (function,), {})
        return None

    def names(self, call: Call) -> Mapping[str, str]:
        """`filter_jit` passes tuples of arrays, and their structure as its static argument."""
        if getattr(getattr(call.function, "__code__", None), "co_filename", "") != _jit.__file__:
            return {}
        parts = {}
        for holder, groups in paths.parameters(call)[:2]:
            for group, arrays in groups.items():
                labels = [_Label(f"{holder}[{group!r}][{i}]") for i in range(len(arrays))]
                static = call.args[2][("fun", "first", "rest").index(group)]
                parts[group] = _jit.hashable_combine(labels, static)
        function, (rest, kwargs) = parts["fun"], parts["rest"]
        given = Call(function, (parts["first"], *rest)[:-1], kwargs)
        own = paths.named_leaves(
            Call(lambda self: None, (getattr(function, "__self__", function),), {})
        )
        return {
            x.name: name for name, x in (*own, *paths.named_leaves(given)) if isinstance(x, _Label)
        }

    def check_message(self, callback: Function) -> Callable[..., str | None] | None:
        """`error_if` calls `raises`, and then `tpu_msg` in case that came back."""
        if getattr(callback, "__module__", None) != _errors.__name__:
            return None
        if callback.__name__ == "raises":
            return lambda index: str(effects.captured(callback)["msgs"][int(index)])
        return (lambda *operands: None) if callback.__name__ == "tpu_msg" else None


@dataclass(frozen=True)
class _Label:
    """Stands in a model for one of its arrays."""

    name: str


def _is_module(value: Any) -> bool:
    return isinstance(value, eqx.Module)


def _needs_filtering(call: Call) -> bool:
    """Whether a model is the function's own, or comes with what `jax.jit` would get wrong."""
    if call.bound and _is_module(call.args[0] if call.args else None):
        return True
    given = jax.tree.leaves((call.args, call.kwargs), is_leaf=_is_module)
    models = list(filter(_is_module, given))
    has_settings = not all(map(eqx.is_array, jax.tree.leaves(models)))
    return bool(models) and (
        has_settings or not all(map(eqx.is_array_like, jax.tree.leaves(given)))
    )


def _calling(function: Any, run: Function) -> Function:
    twin = object.__new__(type(function))  # a module is frozen
    vars(twin).update(vars(function), _cached=run)
    return twin  # type: ignore[no-any-return]


FRONTEND = _Equinox()
