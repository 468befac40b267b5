"""Reading only what a kernel wrote, where it updates a little of a large array in place.

A scan stacks its outputs that way, and computes the update inside the same kernel. Reading the
whole array on every trip would make the loop quadratic.
"""

from __future__ import annotations

from typing import NamedTuple

from hlosum.dialects import hlo
from hlosum.rewrite import survey

_UPDATE_OPERAND = {"dynamic-update-slice": 1, "scatter": -1}
_LONGEST_INDEX = 32


class Window(NamedTuple):
    shape: hlo.Shape
    fusion: hlo.Instruction
    operands: list[hlo.Instruction]
    """The fusion's, as the scheduled computation has them."""
    update: hlo.Instruction
    """The `dynamic-update-slice` inside the fusion."""
    start: list[hlo.Instruction]
    """What computes where it starts, operands first."""


def _kernel(
    module: hlo.Module, computation: hlo.Computation, op: hlo.Instruction
) -> tuple[hlo.Computation, hlo.Instruction, list[hlo.Instruction]]:
    """What wrote `op`'s result, where that is, and its operands. A GPU may run it on the side."""
    operands = computation.operands(op)
    if op.opcode != "async-done" or operands[0].opcode != "async-start":
        return computation, op, operands
    (wrapped,) = module.called(operands[0])
    outer = computation.operands(operands[0])
    return (
        wrapped,
        wrapped.root,
        [outer[p.parameter_number] for p in wrapped.operands(wrapped.root)],
    )


def _behind(computation: hlo.Computation, op: hlo.Instruction) -> hlo.Instruction:
    while op.opcode == "bitcast":
        op = computation.operands(op)[0]
    return op


def updates_little(
    module: hlo.Module, computation: hlo.Computation, op: hlo.Instruction, path: tuple[int, ...]
) -> bool:
    computation, op, _ = _kernel(module, computation, op)
    if op.opcode == "fusion":
        (computation,) = module.called(op)
        op = computation.root
        if path and op.opcode == "tuple":
            op = computation.operands(op)[path[0]]
        op = _behind(computation, op)
    if op.opcode not in _UPDATE_OPERAND:
        return False
    operands = computation.operands(op)
    whole, update = operands[0].shape, operands[_UPDATE_OPERAND[op.opcode]].shape
    return survey.is_small_update(hlo.size(whole), hlo.size(update))


def window(module: hlo.Module, computation: hlo.Computation, op: hlo.Instruction) -> Window | None:
    """The part that a fusion wrote, if where it lies can be worked out again afterwards."""
    _, op, operands = _kernel(module, computation, op)
    if op.opcode != "fusion":
        return None
    (fused,) = module.called(op)
    update = _behind(fused, fused.root)
    if update.opcode != "dynamic-update-slice":
        return None
    whole, written, *pending = fused.operands(update)
    needed: set[int] = set()
    while pending and len(needed) <= _LONGEST_INDEX:
        if (step := pending.pop()).id not in needed:
            needed.add(step.id)
            pending += fused.operands(step)
    index = [step for step in fused.order if step.id in needed]
    if (
        pending
        or _behind(fused, whole).id in needed
        or any(s.called_computation_ids for s in index)
    ):
        return None
    shape = hlo.PB.Shape()
    shape.CopyFrom(update.shape)
    shape.dimensions[:] = written.shape.dimensions
    return Window(shape, op, operands, update, index)


def read(
    module: hlo.Module, computation: hlo.Computation, op: hlo.Instruction, window: Window
) -> hlo.Instruction:
    """Schedule a kernel that slices the window out of `op`'s result."""
    (source,) = module.called(window.fusion)
    fused, operands = module.add_fused_computation(), [op]
    whole = fused.add("bitcast", window.update.shape, [fused.add("parameter", op.shape)])
    copies: dict[int, hlo.Instruction] = {}
    for step in window.start:
        copy = fused.add(step.opcode, step.shape)
        name, id = copy.name, copy.id
        copy.CopyFrom(step)
        copy.name, copy.id = name, id
        copy.ClearField("control_predecessor_ids")
        copy.ClearField("metadata")
        copy.operand_ids[:] = [copies[each.id].id for each in source.operands(step)]
        if step.opcode == "parameter":
            copy.parameter_number = len(operands)
            operands.append(window.operands[step.parameter_number])
        copies[step.id] = copy
    start = [copies[each.id] for each in source.operands(window.update)[2:]]
    sizes = window.shape.dimensions
    fused.add("dynamic-slice", window.shape, [whole, *start], dynamic_slice_sizes=sizes)
    return computation.add("fusion", window.shape, operands, **module.finish_fusion(fused))
