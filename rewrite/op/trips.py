"""Trip counts of StableHLO loops, and the constants that they are made of."""

from __future__ import annotations

from typing import Any

import numpy as np
from jax.extend.mlir import ir

from hlosum.dialects.mlir import builder
from hlosum.dialects.mlir import module as mlir
from hlosum.formats.dtypes import DType


def splat_of(op: ir.Operation, dtype: DType) -> Any:
    """The one value that a real constant repeats, as a NumPy scalar array; otherwise None."""
    value = op.attributes["value"] if dtype.parts == 1 else None
    if not (isinstance(value, ir.DenseElementsAttr) and value.is_splat):
        return None
    number = value.get_splat_value().value
    if dtype.is_float or dtype.bits == 1:
        return np.array(number).astype(dtype.numpy)
    return np.array(number & dtype.mask, f"u{dtype.stored_bits // 8}").view(dtype.numpy)


def invariant(loop: ir.Operation) -> list[bool]:
    """Which of a loop's values its body hands on unchanged."""
    block = mlir.body(loop, 1)
    return [a == b for a, b in zip(block.arguments, mlir.terminator(block).operands, strict=True)]


def trip_count(loop: ir.Operation) -> int | None:
    """For `i = a; while i < b: i += c` with constants `a`, `b` and `c`; otherwise None."""
    condition, block = mlir.body(loop, 0), mlir.body(loop, 1)
    test = mlir.producer(mlir.terminator(condition).operands[0])
    if test is None or test.name != "stablehlo.compare":
        return None
    if any(
        op.name not in ("stablehlo.constant", test.name) for op in mlir.operations(condition)[:-1]
    ):
        return None
    state, (counter, bound) = list(condition.arguments), test.operands
    if not str(test.attributes["comparison_direction"]).endswith("LT>") or counter not in state:
        return None
    if bound in state and invariant(loop)[state.index(bound)]:
        bound = loop.operands[state.index(bound)]
    slot = state.index(counter)
    update = mlir.producer(mlir.terminator(block).operands[slot])
    if (
        update is None
        or update.name != "stablehlo.add"
        or update.operands[0] != block.arguments[slot]
    ):
        return None
    start, stop, step = map(_integer, (loop.operands[slot], bound, update.operands[1]))
    described = builder.describe(counter.type)
    if start is None or stop is None or step is None or step <= 0 or described is None:
        return None
    wraps = stop - 1 + step > described[1].mask ^ described[1].sign
    return None if wraps else len(range(start, stop, step))


def _integer(value: ir.Value) -> int | None:
    op, described = mlir.producer(value), builder.describe(value.type)
    if op is None or described is None or described[1].is_float:
        return None
    if op.name == "stablehlo.convert" and op.operands[0].type == value.type:
        return _integer(op.operands[0])
    number = splat_of(op, described[1]) if op.name == "stablehlo.constant" else None
    return None if number is None else int(number)
