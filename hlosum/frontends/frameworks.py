"""The frontends of the frameworks that this process has imported, asked in turn."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from importlib import import_module
from typing import Any

import jax

from hlosum.dialects import compat
from hlosum.frontends.frontend import Adapter, Call, Frontend, Function

_FILES = {"flax.nnx": "nnx", "equinox": "equinox", "keras": "keras"}


def loaded() -> Iterator[Frontend]:
    for framework, file in _FILES.items():
        if framework in sys.modules:
            yield import_module(f"hlosum.frontends.{file}").FRONTEND


def adapter(call: Call, jit_options: Mapping[str, Any]) -> Adapter:
    """How to run a function, which is `jax.jit`'s way unless a framework has its own."""
    function = call.function
    # Jitting it again would lose its static arguments, its donation and its shardings.
    if compat.is_jitted(function) and not jit_options:
        return Adapter(function, lambda run: run)
    return _frameworks_adapter(call, jit_options) or Adapter(
        jax.jit(function, **jit_options), lambda run: run
    )


def _frameworks_adapter(call: Call, jit_options: Mapping[str, Any]) -> Adapter | None:
    # Options count the arguments that are left, so with any the function stays bound.
    if not jit_options and (bound := _unbound(call.function)):
        args, kwargs = (*bound.args, *call.args), {**bound.kwargs, **call.kwargs}
        later = (
            where + len(bound.args) if isinstance(where, int) else where for where in call.bound
        )
        whole = Call(bound.function, args, kwargs, (*range(len(bound.args)), *bound.kwargs, *later))
        if inner := _frameworks_adapter(whole, jit_options):
            return Adapter(
                inner.jit, lambda run: partial(inner.around(run), *bound.args, **bound.kwargs)
            )
    return next(filter(None, (each.adapter(call, jit_options) for each in loaded())), None)


def _unbound(function: Any) -> Call | None:
    if isinstance(function, partial):
        return Call(function.func, function.args, function.keywords)
    if inspect.ismethod(function):
        return Call(function.__func__, (function.__self__,), {})
    return next(filter(None, (each.unbound(function) for each in loaded())), None)


def refusal(error: Exception) -> str | None:
    return next(filter(None, (each.refusal(error) for each in loaded())), None)


def check_message(callback: Function) -> Callable[..., str | None] | None:
    return next(filter(None, (each.check_message(callback) for each in loaded())), None)
