"""Turning HLO that XLA has optimised back into a program that it will compile.

A fusion becomes a call, and a bitcast, whose meaning lies in two layouts, what it does to values.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import count
from typing import Any

from hlosum.dialects import hlo
from hlosum.errors import InputError

ONE_SHARE = (
    "the module is one device's share of a program: give the whole program, "
    "such as the dump's before_optimizations file"
)

_ACROSS_DEVICES = ("all-", "collective-", "reduce-scatter", "partition-id", "ragged-all")


def undone(proto: bytes) -> bytes:
    module = hlo.PB.Module.FromString(proto)
    opcodes = {each.opcode for c in module.computations for each in c.instructions}
    if module.HasField("schedule") and any(each.startswith(_ACROSS_DEVICES) for each in opcodes):
        raise InputError(ONE_SHARE)
    if not opcodes & {"fusion", "bitcast"}:
        return proto
    module.ClearField("schedule")
    for computation in module.computations:
        computation.is_fusion = False
        old = [
            hlo.PB.Instruction.FromString(i.SerializeToString()) for i in computation.instructions
        ]
        shapes = {each.id: each.shape for each in old}
        ids = count(max(shapes, default=0) + 1)
        del computation.instructions[:]
        for each in old:
            if each.opcode == "fusion":
                each.opcode, each.fusion_kind = "call", ""
                for name in ("backend_config", "backend_config_payload", "aliases"):
                    each.ClearField(name)
            elif each.opcode == "bitcast":
                computation.instructions.extend(_by_values(each, shapes[each.operand_ids[0]], ids))
            computation.instructions.append(each)
    return bytes(module.SerializeToString())


def _by_values(bitcast: hlo.Instruction, source: hlo.Shape, ids: Iterator[int]) -> list[Any]:
    """Make `bitcast` the last of: transpose to the stored order, reshape, transpose back."""
    target = bitcast.shape
    before, after = (list(reversed(shape.layout.minor_to_major)) for shape in (source, target))
    stored = [target.dimensions[axis] for axis in after]
    steps = [
        ("transpose", source.element_type, [source.dimensions[axis] for axis in before], before),
        ("reshape", source.element_type, stored, []),
    ]
    if source.element_type != target.element_type:
        steps.append(("bitcast-convert", target.element_type, stored, []))
    added = []
    for opcode, element, sizes, axes in steps:
        layout = hlo.PB.Layout(minor_to_major=reversed(range(len(sizes))))
        added.append(
            hlo.PB.Instruction(
                name=f"{bitcast.name}.{opcode}", opcode=opcode, id=next(ids), dimensions=axes,
                shape=hlo.PB.Shape(element_type=element, dimensions=sizes, layout=layout,
                                   is_dynamic=[False] * len(sizes)),
                operand_ids=bitcast.operand_ids, metadata=bitcast.metadata,
            )
        )  # fmt: skip
        bitcast.operand_ids[:] = [added[-1].id]
    bitcast.opcode = "transpose"
    bitcast.dimensions[:] = [after.index(axis) for axis in range(len(after))]
    return added
