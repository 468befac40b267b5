"""Mending what XLA's conversion of HLO to StableHLO leaves behind, or loses."""

from __future__ import annotations

import math
import re
from collections import Counter

from jax.extend.mlir import ir

from hlosum.dialects.mlir import module as mlir
from hlosum.dialects.origins import place_of

_BY_RESULT = ("mhlo.input_output_alias", "mhlo.xla_entry_computation_", "mhlo.spmd_output_sharding")
_ENDS_MANUAL = ("xla.sdy.LocalToGlobalShape", "SPMDShardToFullShape")


def is_converted(module: ir.Module) -> bool:
    """Whether it is as the conversion left it, here or in TensorFlow or PyTorch/XLA."""
    return any(name.startswith(_BY_RESULT) for name in module.operation.attributes)


def mend(module: ir.Module) -> None:
    with module.context:
        _number_namesakes(mlir.entry(module))
        _restore_partitions(module)
    _drop_copies(module)
    # These describe the entry function's results one by one, and the log would be missing. They
    # say where values lie in memory, and change none.
    for name in mlir.attributes(module.operation):
        if name.startswith(_BY_RESULT):
            del module.operation.attributes[name]


def restore_replicas(module: ir.Module, text: str) -> None:
    """Only the HLO's text says how many there are. They matter if they exchange values."""
    stated = re.search(r"^HloModule [^\n]*?\breplica_count=([1-9]\d{0,8})\b", text, re.MULTILINE)
    if stated and any(map(is_collective, mlir.walk(module.operation))):
        count = ir.Attribute.parse(f"{stated[1]} : i32", module.context)
        module.operation.attributes["mhlo.num_replicas"] = count


def is_collective(op: ir.Operation) -> bool:
    return "replica_groups" in op.attributes or "source_target_pairs" in op.attributes


def _drop_copies(module: ir.Module) -> None:
    """A copy only moves a value in memory. StableHLO has none, so no bundle could hold it."""
    for op in mlir.walk(module.operation):
        if op.name == "mhlo.copy" and op.result.type == op.operands[0].type:
            op.result.replace_all_uses_with(op.operands[0])
            op.erase()


def _number_namesakes(function: ir.Operation) -> None:
    """TensorFlow calls every argument `XLA_Args`, and PyTorch/XLA `xla__device_data`."""
    arguments = list(mlir.body(function).arguments)
    names = [place_of(argument.location).name for argument in arguments]
    counts = Counter(filter(None, names))
    for i, (argument, name) in enumerate(zip(arguments, names, strict=True)):
        if counts[name] > 1:
            argument.set_location(ir.Location.name(f"arg{i}", argument.location))


def _restore_partitions(module: ir.Module) -> None:
    """The conversion forgets their number, so XLA assumes one. That is right for shardings, which
    only say where values lie, and wrong for a manual section, whose values are pieces."""
    ops, marks = mlir.walk(module.operation), module.operation.attributes
    if "mhlo.num_partitions" in marks or not any(
        mlir.call_target(op) in _ENDS_MANUAL for op in ops
    ):
        return
    holders = ("mhlo.sharding", "mhlo.frontend_attributes", "arg_attrs", "mesh")
    texts = {str(op.attributes[name]) for op in ops for name in holders if name in op.attributes}
    # Such as `devices=[2,4]`, `mesh['x'=2,'y'=4]` and `mesh<["x"=2, "y"=4]>`.
    grids = re.findall(r"(?:devices=|mesh<?)\[([^\]]*)\]", "\n".join(texts))
    sizes = (re.findall(r"(?:^|[,=])(\d{1,9})(?=,|$)", grid) for grid in grids)
    count = min(max((math.prod(map(int, each)) for each in sizes), default=1), 2**31 - 1)
    marks["mhlo.num_partitions"] = ir.Attribute.parse(f"{max(count, 1)} : i32")
