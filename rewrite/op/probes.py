"""Flipping a bit, and copying a value into the log, at one execution of an op-level site."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np
from jax.extend.mlir import ir

from hlosum.dialects.mlir import builder, meshes
from hlosum.dialects.mlir import module as mlir
from hlosum.dialects.mlir.builder import Tensor
from hlosum.errors import InputError
from hlosum.formats import dtypes
from hlosum.formats.options import Fault, Point
from hlosum.formats.sites import Capture, Site
from hlosum.rewrite import elements
from hlosum.rewrite.survey import Survey

_FLIP = "hlosum.flip"


def reroute(value: ir.Value, change: Callable[[Tensor], Tensor]) -> ir.Value:
    """Have everything that reads `value` read `change(value)`."""
    uses = [(use.owner, use.operand_number) for use in value.uses]
    changed = change(Tensor(value)).value
    for owner, number in uses:
        owner.operands[number] = changed
    return changed


def due(point: Point, site: Site, trips: Sequence[ir.Value]) -> Tensor:
    """Whether this execution is the point's, given the counters of the loops around it."""
    now = _on_trip(point, trips)
    if point.device is not None and site.per_device:
        device = builder.emit("partition_id", [], [builder.tensor_type((), "ui32")])
        now &= Tensor(device.result) == point.device
    return now


def _on_trip(point: Point, trips: Sequence[ir.Value]) -> Tensor:
    now = builder.constant(True, "i1")
    for counter, trip in zip(trips, point.iteration, strict=True):
        now &= Tensor(counter) == trip
    return now


def flip(value: Tensor, fault: Fault, site: Site, trips: Sequence[ir.Value]) -> Tensor:
    chosen = builder.where(due(fault, site, trips), _flipped(value, fault), value)
    chosen.value.owner.attributes[_FLIP] = ir.UnitAttr.get()
    return chosen


def spare_other_trips(body: ir.Block, fault: Fault, trips: Sequence[ir.Value]) -> None:
    """Have a loop's other trips run a copy of its body with no flip in it.

    Even a flip that is not due stands between a product and its sum, and so changes how they round.
    """
    end, ops = mlir.terminator(body), mlir.operations(body)[:-1]
    own = {result for op in ops for result in op.results}
    made = [value for value in dict.fromkeys(end.operands) if value in own]
    with ir.InsertionPoint(end):
        now = _on_trip(fault, trips).value
        branch = builder.emit("if", [now], [value.type for value in made], 2)
    arm = branch.regions[0].blocks.append()
    for op in ops:
        arm.append(op)
    with ir.InsertionPoint(arm):
        builder.emit("return", made, [])
    results = dict(zip(made, branch.results, strict=True))
    mlir.set_operands(end, [results.get(value, value) for value in end.operands])
    copy = branch.clone(ip=False).operation
    for op in mlir.walk(copy):
        if _FLIP in op.attributes:
            op.result.replace_all_uses_with(op.operands[2])
    mlir.body(copy).append_to(branch.regions[1])
    copy.erase()


def _flipped(value: Tensor, fault: Fault) -> Tensor:
    dtype, parts = elements.dtype_of(value), elements.parts_of(value)
    if dtype.bits == 6:
        raise InputError(f"a bit of {dtype.name} cannot be flipped at op level")
    chosen = elements.positions(value.shape) == fault.element
    which, bit = divmod(fault.bit, dtype.bits)
    if dtype.bits == 1:
        return value ^ chosen
    code = parts[which].bitcast(f"ui{dtype.bits}")
    mask = code.like(
        builder.constant(np.uint64(1 << bit), f"ui{dtype.lane_bits}").convert(code.element)
    )
    parts[which] = builder.where(chosen, code ^ mask, code).bitcast(dtype.part.mlir)
    return parts[0] if dtype.parts == 1 else parts[0].apply("complex", parts[1], element=dtype.mlir)


def stored(number: int, survey: Survey) -> Capture:
    """A captured part takes a word or two, whatever its width."""
    site = survey.sites[number]
    row_major = tuple(reversed(range(len(site.shape))))
    return Capture(number, 0, dtypes.BY_NAME[site.dtype].lane_bits, row_major)


def capture(
    mesh: meshes.Mesh | None, the_log: Tensor, value: Tensor, now: Tensor, place: Capture
) -> Tensor:
    def copy(the_log: Tensor, value: Tensor, now: Tensor) -> Tensor:
        size, words = int(np.prod(value.shape)), []
        for part in elements.parts_of(value):
            code = elements.code_of(part, place.stored_bits).reshape(size, 1)
            words += [(code >> shift).convert("ui32") for shift in range(0, place.stored_bits, 32)]
        new = builder.concatenate(words, 1).reshape(size * len(words))
        flat = the_log.reshape(math.prod(the_log.shape))
        new = builder.where(now, new, flat.slice([place.word], new.shape))
        return flat.update(new, [place.word]).reshape(*the_log.shape)

    return the_log if 0 in value.shape else meshes.on_each_log(mesh, the_log, [value, now], copy)
