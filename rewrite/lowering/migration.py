"""Bringing a stored module's native calls up to date. Its log keeps its format.

    custom_call @hlosum_append(old plan, ...)    ->    custom_call @hlosum_append_1(new plan, ...)

Only calls for the CPU need this: those for CUDA carry their own kernels.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
from jax.extend.mlir import ir

from hlosum.dialects.mlir import builder, contract
from hlosum.dialects.mlir import module as mlir
from hlosum.dialects.mlir.builder import Tensor
from hlosum.errors import InputError
from hlosum.formats import dtypes, plan
from hlosum.formats.plan import Axis, Batch, Kernels, Read

_OLD_KERNELS, _APPEND, _MEASURE = "hlosum.kernels", "hlosum_append", "hlosum_measure"
_ENTRY_WORDS, _AXIS_WORDS, _START, _FLAGS = 5, 5, 4, 16


def update_calls(module: ir.Module, kernels: Kernels) -> None:
    if _OLD_KERNELS not in module.operation.attributes:
        return
    used = set[int]()
    for op in mlir.walk(module.operation):
        if mlir.call_target(op) in (_APPEND, _MEASURE):
            with module.context, op.location, ir.InsertionPoint(op):
                try:
                    used |= _update(op, kernels)
                except (ValueError, IndexError, KeyError, AttributeError, AssertionError):
                    raise InputError("a call's plan is damaged: rewrite the original") from None
    del module.operation.attributes[_OLD_KERNELS]
    contract.set_text(module, contract.KERNELS, plan.spell(used))


def _update(op: ir.Operation, kernels: Kernels) -> set[int]:
    old = constant = op.operands[0]
    while (made := constant.owner.operation).name == "stablehlo.add":  # a piece's own start
        constant = made.operands[0]
    capacity, _, *words = np.array(made.attributes["value"]).tolist()
    starts, reads = zip(*_entries(words), strict=True)
    call = kernels.append(Batch(reads), capacity)
    if mlir.call_target(op) == _MEASURE:
        call = kernels.measure(reads[0]) or call
    new = builder.constant(call.plan, "i64")
    for source, entry in (
        zip(starts, plan.entries(call.plan), strict=True) if old != constant else ()
    ):
        new = new.update(Tensor(old).slice([2 + source], [1]), [entry + plan.START])
    op.operands[0] = new.value
    op.attributes["call_target_name"] = ir.StringAttr.get(call.target)
    return {read.kernel for read in reads}


def _entries(words: Sequence[int]) -> Iterator[tuple[int, Read]]:
    """Each read of a version-1 plan, and where the plan has its first position."""
    at = 0
    while at < len(words):
        tag, number, _, rank, _ = words[at : at + _ENTRY_WORDS]
        end = at + _ENTRY_WORDS + _AXIS_WORDS * rank
        axes = [Axis(*words[i + 2 : i + 5]) for i in range(at + _ENTRY_WORDS, end, _AXIS_WORDS)]
        read = Read(tag - 1, ready=number == plan.READY)
        if number >= plan.FIRST_VARIANT:
            view = plan.merged(sorted(axes, key=lambda axis: -axis.stride))
            read = Read(tag - 1, dtypes.ALL[(number - plan.FIRST_VARIANT) // _FLAGS], view)
        yield at + _START, read
        at = end
