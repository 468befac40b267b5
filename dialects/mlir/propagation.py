"""How the partitioner will split each observed value, found by running its propagation early."""

from __future__ import annotations

import math
import re
from typing import NamedTuple

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlosum.dialects import compat
from hlosum.dialects.mlir import builder, contract, meshes
from hlosum.dialects.mlir import module as mlir

Splits = tuple[tuple[str, ...], ...]
"""For each dimension, the quoted names of the mesh axes that it is split over, major first."""

# Shardings do not pass through CHLO ops or composites, which XLA takes apart first.
_PIPELINE = (
    "func.func(chlo-legalize-to-stablehlo,stablehlo-legalize-composite-to-call),"
    "sdy-propagation-pipeline"
)


class Layout(NamedTuple):
    mesh: meshes.Mesh
    sizes: dict[str, int]
    splits: dict[int, Splits]
    """By site. A value that is not cut into equal pieces along whole axes of `mesh` is absent."""

    def pieces(self, splits: Splits) -> list[int]:
        return [math.prod(self.sizes[axis] for axis in axes) for axes in splits]


def layout_of(instrumented: ir.Module) -> Layout | None:
    """None for a module that does not use Shardy. The answer steers only speed: a value that is
    split otherwise in the end is moved between devices, and has the same record."""
    module = mlir.clone(instrumented)
    if not any(op.name == "sdy.mesh" for op in mlir.operations(module.body)):
        return None
    for op in mlir.walk(module.operation):
        if (mlir.attribute(op, "name") if mlir.callee(op) else op.name) in compat.OPAQUE_TO_SHARDY:
            with module.context, op.location, ir.InsertionPoint(op):
                opaque = builder.Tensor(op.operands[0]).apply("custom_call", call_target_name="")
            op.result.replace_all_uses_with(opaque.value)
            op.erase()
    stablehlo.register_stablehlo_passes()
    try:
        mlir.run_passes(module, _PIPELINE)
    except ir.MLIRError:  # XLA first imports the shardings that are still in its older form
        return None
    for op in mlir.operations(module.body):
        definition = str(op.attributes["mesh"]) if op.name == "sdy.mesh" else ""
        sizes = meshes.axes_of(definition)
        if math.prod(sizes.values()) == mlir.partitions(module):
            mesh = meshes.Mesh(
                definition.removeprefix("#sdy."), ", ".join(sizes), mlir.partitions(module)
            )
            return _read(module, mlir.attribute(op, "sym_name"), Layout(mesh, sizes, {}))
    return None


def _read(module: ir.Module, mesh_name: str, layout: Layout) -> Layout:
    for op in mlir.walk(module.operation):
        if mlir.call_target(op) != contract.CHECKSUM:
            continue
        shape, text = op.operands[1].type.shape, _sharding(op.operands[1])
        dimensions = re.findall(r"\{(.*?)\}", text.partition("[")[2].partition("]")[0])
        splits = tuple(tuple(re.findall(r'"[^"]*"', each)) for each in dimensions)
        if "unreduced" in text or '":(' in text:
            continue
        if not any(splits):
            splits = ((),) * len(shape)
        elif f"@{mesh_name}," not in text:
            continue
        if not any(size % n for size, n in zip(shape, layout.pieces(splits), strict=True)):
            layout.splits[mlir.attribute(op, contract.SITE)] = splits
    return layout


def _sharding(value: ir.Value) -> str:
    if (op := mlir.producer(value)) is None:
        marks = mlir.attributes(value.owner.owner.operation).get("arg_attrs")
        own = marks[value.arg_number] if marks else {}
        return str(own["sdy.sharding"]) if "sdy.sharding" in own else ""
    for name in ("sdy.sharding", "out_shardings", "sharding", "out_sharding"):
        if name in op.attributes:
            each = re.findall(r"<@[^<>]*>", str(op.attributes[name]))
            return str(each[value.result_number]) if each else ""
    return ""
