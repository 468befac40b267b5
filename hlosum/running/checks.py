"""Letting a program run past its own checks, `equinox.error_if` and `checkify.check`.

A check that raises would lose the results and the log, and with them the NaN that it tripped on.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlosum.dialects import compat, effects
from hlosum.dialects.mlir import module as mlir
from hlosum.errors import InputError
from hlosum.frontends import frameworks

_Message = Callable[..., str | None]


def disarmed(lowering: compat.Lowering, failed: Callable[[str], None]) -> compat.Lowering:
    """`lowering` with checks that give their message to `failed`, and let their values through."""
    callbacks = effects.callbacks_of(lowering)
    checks = {i: found for i, each in enumerate(callbacks) if (found := _message_of(each))}
    if not checks:
        return lowering
    for i, message in checks.items():
        callbacks[i] = partial(_report, message, failed, effects.result_avals(callbacks[i]))
    module = mlir.clone(lowering.stablehlo())
    guards = (op.parent for op in mlir.walk(module.operation) if _callback_index(op) in checks)
    for guard in dict.fromkeys(op for op in guards if _is_guard(op, checks)):
        _let_through(guard)
    return effects.with_callbacks(compat.with_module(lowering, module), callbacks)


def silenced(lowering: compat.Lowering) -> compat.Lowering:
    """`lowering` with its checks disarmed, and no callback left that anyone would notice."""
    given, lowering = effects.callbacks_of(lowering), disarmed(lowering, lambda _: None)
    callbacks = effects.callbacks_of(lowering)
    for i, callback in enumerate(given):
        if callbacks[i] is not callback or effects.pure_callback_function(callback):
            continue
        if effects.result_avals(callback):
            raise InputError("the program takes values from an io_callback, which cannot run twice")
        callbacks[i] = partial(_nothing, effects.takes_token(callback))
    return effects.with_callbacks(lowering, callbacks)


def _nothing(tokens: int, *operands: Any) -> tuple[Any, ...]:
    return operands[:tokens]


def _message_of(callback: effects.Callback) -> _Message | None:
    if function := effects.pure_callback_function(callback):
        return frameworks.check_message(function)
    return effects.checkify_message(callback)


def _report(
    message: _Message, failed: Callable[[str], None], avals: Any, *operands: Any
) -> tuple[Any, ...]:
    if text := message(*operands):
        failed(text)
    return tuple(np.zeros(aval.shape, aval.dtype) for aval in avals)


def _callback_index(op: ir.Operation) -> int | None:
    if not mlir.call_target(op).startswith("xla_ffi_python_"):
        return None
    return int(op.attributes["mhlo.backend_config"]["index"].value)


def _is_guard(op: ir.Operation, checks: dict[int, _Message]) -> bool:
    """`cond(failed, raise, lambda: x)`. A check with no results guards no value."""
    if op.name != "stablehlo.case" or len(op.regions) != 2:
        return False
    failing = mlir.operations(mlir.body(op, 1))
    return any(_callback_index(each) in checks and len(each.results) for each in failing)


def _let_through(guard: ir.Operation) -> None:
    """The failing branch gives what the other would. It picks that over the callbacks' results by
    a condition that XLA cannot fold, so XLA keeps them, and fuses as it does in the real program.
    """
    end, spare = mlir.terminator(mlir.body(guard, 1)), guard.clone(ip=False).operation
    passed = list(mlir.terminator(mlir.body(spare, 0)).operands)
    list(mlir.splice(mlir.body(spare, 0), [], end))
    with guard.context, guard.location, ir.InsertionPoint(end):
        failed = stablehlo.convert(
            ir.RankedTensorType.get([], ir.IntegerType.get_signless(1)), guard.operands[0]
        )
        pairs = zip(passed, end.operands, strict=True)
        chosen = [
            stablehlo.select(failed, x, y) if isinstance(x.type, ir.RankedTensorType) else y
            for x, y in pairs
        ]
    mlir.set_operands(end, chosen)
    spare.erase()
