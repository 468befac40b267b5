"""JAX's private records of a program's effects: the `jax.Ref`s it updates, and its callbacks."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Sequence
from functools import partial
from types import CellType
from typing import Any

import jax
from jax._src import checkify, config, core
from jax._src.interpreters import pxla

from hlosum.dialects import compat

Callback = Callable[..., Any]

Token = core.Token
checks_as_callbacks = partial(config.xla_runtime_errors, True)
"""A context in which a bare `checkify.check` lowers to a callback. Otherwise JAX refuses it."""


def closed_over_refs(lowering: compat.Lowering) -> Sequence[Any]:
    mutation = lowering.compile_args.get("mut")
    return mutation.in_mut if mutation else ()


def updated_refs(lowering: compat.Lowering, leaves: Sequence[Any]) -> list[Any]:
    """The `jax.Ref`s whose final values are the module's last results, in that order."""
    if not (mutation := lowering.compile_args.get("mut")):
        return []
    arguments = [*compat.module_inputs(lowering, leaves), *mutation.in_mut]
    return [arguments[i] for i in mutation.out_mut if i is not None]


def lost_names(lowering: compat.Lowering) -> list[str]:
    """JAX drops the arguments' names from a module that has a `jax.Ref`. These are those of its
    last arguments; empty for any other module."""
    if not lowering.compile_args.get("mut"):
        return []
    names = lowering.compile_args["all_args_info"].debug_info.arg_names or ()
    kept = [name for i, name in enumerate(names) if i in lowering.compile_args["kept_var_idx"]]
    return [*kept, *[""] * len(closed_over_refs(lowering))]


def without_refs(lowering: compat.Lowering) -> compat.Lowering:
    """The same module as a pure function. It takes an array in place of each `jax.Ref`, those that
    it closes over last, and returns their final values."""
    if not lowering.compile_args.get("mut"):
        return lowering
    given = lowering.compile_args["all_args_info"].in_avals
    avals = [*given, *map(jax.typeof, closed_over_refs(lowering))]
    arrays = tuple(getattr(aval, "inner_aval", aval) for aval in avals)
    names = core.DebugInfo("jit", compat.name_of(lowering), None, None)
    return _changed(
        lowering,
        mut=None,
        kept_var_idx={*lowering.compile_args["kept_var_idx"], *range(len(given), len(avals))},
        all_args_info=pxla.AllArgsInfo(arrays, names),
    )


def callbacks_of(lowering: compat.Lowering) -> list[Callback]:
    """In the order of the `index` by which the module's custom calls name them."""
    return list(lowering.compile_args["host_callbacks"])


def with_callbacks(lowering: compat.Lowering, callbacks: Sequence[Callback]) -> compat.Lowering:
    return _changed(lowering, host_callbacks=list(callbacks))


def result_avals(callback: Callback) -> Sequence[Any]:
    return captured(captured(callback).get("callback_without_token", callback)).get(
        "result_avals", ()
    )


def takes_token(callback: Callback) -> bool:
    """An ordered callback takes a token first, and returns it first."""
    return "callback_without_token" in captured(callback)


def pure_callback_function(callback: Callback) -> Callback | None:
    """The function that was given to `jax.pure_callback`."""
    inner = captured(callback).get("callback")
    if not getattr(inner, "__qualname__", "").startswith("pure_callback"):
        return None
    return getattr(captured(inner).get("callback"), "callback_func", None)


def checkify_message(callback: Callback) -> Callable[..., str | None] | None:
    """For the callback of a `checkify.check`: from its operands to its message, if it fails."""
    inner = captured(callback).get("callback")
    if not isinstance(inner, partial) or inner.func is not checkify.python_err:
        return None
    return lambda *operands: inner.args[0].unflatten(operands).get()


def captured(function: Any) -> dict[str, Any]:
    """The variables that a closure holds, by name."""
    if not inspect.isfunction(function):
        return {}
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells if cell != CellType()}


def _changed(lowering: compat.Lowering, **compile_args: Any) -> compat.Lowering:
    result = copy.copy(lowering)
    result.compile_args, result._executable = lowering.compile_args | compile_args, None
    return result
