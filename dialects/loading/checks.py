"""Refusing, with a reason, the modules that would crash jaxlib or be misread by it."""

from __future__ import annotations

import re
from graphlib import CycleError, TopologicalSorter
from typing import Any

from jax.extend.mlir import ir

from hlosum.dialects.loading import from_hlo, optimised, resources, text
from hlosum.dialects.mlir import contract
from hlosum.dialects.mlir import module as mlir
from hlosum.errors import InputError, LimitError, one_line
from hlosum.formats import limits

_PLATFORMS_CALLS = re.compile(
    r"(?P<cuda>__cublas|__cudnn|__cusolver|cusolver_|cublas_|cusparse_|mosaic_gpu)"
    r"|(?P<tpu>tpu_custom_call)"
)


def well_formed(module: ir.Module) -> int:
    """The entry function and all that it calls have bodies, and end. Returns its ops, inlined."""
    _known_attributes(module)
    functions = mlir.functions(module)
    calls: dict[str, list[tuple[str, int]]] = {}
    own: dict[str, tuple[int, int]] = {}
    pending = [mlir.attribute(mlir.entry(module), "sym_name")]
    while pending:
        name = pending.pop()
        if name in own:
            continue
        if name not in functions or not len(functions[name].regions[0].blocks):
            raise InputError(f"function @{name} needs a body of one block: add its definition")
        if len(functions[name].regions[0].blocks) > 1:
            raise InputError(
                f"function @{name} branches between blocks, and XLA needs a body of one block: "
                "use stablehlo.while and stablehlo.case"
            )
        calls[name] = []
        own[name] = _extent(mlir.body(functions[name]), 1, calls[name])
        pending += [callee for callee, _ in calls[name]]
    try:
        graph = {name: [callee for callee, _ in each] for name, each in calls.items()}
        order = list(TopologicalSorter(graph).static_order())
    except CycleError as error:
        raise InputError(
            f"function @{error.args[1][0]} is recursive, which XLA cannot run"
        ) from None
    for name in order:
        size = own[name][0] + sum(own[callee][0] for callee, _ in calls[name])
        depth = max([own[name][1], *(at + own[callee][1] for callee, at in calls[name])])
        within_nesting(depth)
        if size > limits.SITES:
            raise LimitError(f"with its calls inlined, the module is over {limits.SITES} ops")
        own[name] = size, depth
    return size


def _known_attributes(module: ir.Module) -> None:
    for name, value in mlir.attributes(module.operation).items():
        counts = name in ("mhlo.num_partitions", "mhlo.num_replicas")
        if counts and not (isinstance(value, ir.IntegerAttr) and value.value > 0):
            raise InputError(f"the module's {name} must be 1 or more, not {one_line(str(value))}")
        if name in (contract.TABLE, contract.MESH, contract.KERNELS, contract.LOWERED) and not (
            isinstance(value, ir.StringAttr)
            and (name == contract.MESH or value.value_bytes.isascii())
        ):
            raise InputError(f"the module's {name} is damaged: rewrite the original again")


def _extent(block: ir.Block, depth: int, calls: list[tuple[str, int]]) -> tuple[int, int]:
    """The number of ops in a block and the depth of its deepest; its calls go to `calls`."""
    within_nesting(depth)
    size, deepest = 0, depth
    for op in mlir.operations(block):
        size += 1
        if callee := mlir.callee(op):
            calls.append((callee, depth))
        for region in op.regions:
            for inner in region.blocks:
                inner_size, inner_depth = _extent(inner, depth + 1, calls)
                size, deepest = size + inner_size, max(deepest, inner_depth)
    return size, deepest


def within_nesting(depth: int) -> None:
    if depth > limits.NESTING:
        raise LimitError(
            f"regions, calls or tuples nest deeper than the limit of {limits.NESTING}: flatten them"
        )


def runnable(module: ir.Module) -> None:
    """A module from a file needs nothing that only the process which made it had."""
    if mlir.attribute(module.operation, "mhlo.num_replicas", 1) > 1:
        raise InputError(
            "the module has replicas: lower it again with shard_map or today's pmap, "
            "or use `hlosum rewrite` and your own runtime"
        )
    for op in mlir.walk(module.operation):
        dialect, _, name = op.name.partition(".")
        if name == "custom_call":
            target = mlir.call_target(op)
            if target == text.ELIDED:
                raise InputError(resources.ELIDED)
            if "python" in target and "callback" in target:
                raise InputError(
                    "the module calls back into the Python process that made it: "
                    "use hlosum.trace on the function instead"
                )
        elif name in ("infeed", "outfeed") or (
            name in ("send", "recv") and mlir.attribute(op, "is_host_transfer", False)
        ):
            raise InputError(
                f"the module's {name} would wait for a host program that is not here: "
                "use hlosum.trace on the function, or `hlosum rewrite` and your own runtime"
            )
        elif from_hlo.is_collective(op) and _devices_named(op) > mlir.partitions(module):
            raise InputError(optimised.ONE_SHARE)
        elif dialect in ("math", "scf") or (dialect == "arith" and _computes_on_tensors(op)):
            raise InputError(f"XLA cannot run {op.name}: legalise the module to StableHLO first")


def runs_on(module: ir.Module, platform: str) -> None:
    """A module that was lowered or optimised for another platform calls that one's libraries."""
    for target in map(mlir.call_target, mlir.walk(module.operation)):
        if (own := _PLATFORMS_CALLS.match(target)) and own.lastgroup != platform:
            raise InputError(
                f"the module calls {one_line(target, 80)}, which needs {own.lastgroup} and not "
                f"{platform}: run it there, or give it as it was before that was chosen, "
                "such as a dump's before_optimizations file"
            )


def _devices_named(op: ir.Operation) -> int:
    """At least: groups that are given by a mesh's axes count as two."""
    marks = mlir.attributes(op)
    groups: Any = marks.get("replica_groups", marks.get("source_target_pairs"))
    return int(max(groups, default=0)) + 1 if isinstance(groups, ir.DenseElementsAttr) else 2


def _computes_on_tensors(op: ir.Operation) -> bool:
    """XLA does take `arith`'s constants, and its arithmetic on shapes."""
    return op.name not in ("arith.constant", "arith.index_cast") and any(
        isinstance(result.type, ir.RankedTensorType) for result in op.results
    )
