"""The `hlosum.*` custom calls and module attributes. docs/pipeline.md is the specification.

%log1 = stablehlo.custom_call @hlosum.checksum(%log0, %value) {hlosum.site = 7 : i64}
%log2 = stablehlo.custom_call @hlosum.mark(%log1) {hlosum.site = 8 : i64}
"""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from jax.extend.mlir import ir

from hlosum.dialects.mlir import builder
from hlosum.dialects.mlir import module as mlir
from hlosum.errors import InputError
from hlosum.formats import site_codec
from hlosum.formats.plan import NativeCall
from hlosum.formats.sites import SiteTable

CHECKSUM, MARK, SITE = "hlosum.checksum", "hlosum.mark", "hlosum.site"
LOG, STAMP = "hlosum.log", "hlosum.stamp"
"""The name of the log as a result; and at kernel level, the attribute of the log as an argument."""

TABLE, LOWERED, KERNELS, MESH = "hlosum.sites", "hlosum.lowered", "hlosum.variants", "hlosum.mesh"
STAGED = "hlosum.staged"
"""On a module lowered for CUDA whose barriers make multi-output fusion safe for its memory."""

LOWERINGS = ("cpu", "cuda", "portable")


def observe(log: ir.Value, site: int, value: ir.Value | None = None) -> ir.Value:
    """Append the record of `value`, or a loop's marker."""
    operands = [log] if value is None else [log, value]
    attributes = {"call_target_name": MARK if value is None else CHECKSUM, SITE: site}
    return builder.emit("custom_call", operands, [log.type], 0, **attributes).result


def native(
    call: NativeCall, operands: Sequence[ir.Value], result: ir.Type, *, in_place: bool
) -> ir.Value:
    """Emit a native call on row-major buffers, of which the first is its plan.

    `in_place` makes its result its last operand.
    """
    fill = [operands[0]] * (call.buffers + 2 - len(operands))
    operands = [*operands[:-1], *fill, operands[-1]]
    ranks = tuple(operand.type.rank for operand in operands)
    attributes = _native_attributes(ir.Context.current, call.target, call.config)
    attributes = attributes | _buffer_attributes(ir.Context.current, ranks, result.rank, in_place)
    return ir.Operation.create("stablehlo.custom_call", [result], operands, attributes).result


@lru_cache(maxsize=256)
def _native_attributes(context: ir.Context, target: str, config: str) -> dict[str, ir.Attribute]:
    return {
        "call_target_name": ir.StringAttr.get(target, context),
        "api_version": ir.Attribute.parse("4 : i32", context),
        "backend_config": ir.Attribute.parse(config, context),
    }


@lru_cache(maxsize=256)
def _buffer_attributes(
    context: ir.Context, ranks: tuple[int, ...], result_rank: int, in_place: bool
) -> dict[str, ir.Attribute]:
    def layouts(each: Sequence[int]) -> ir.Attribute:
        orders = (np.arange(rank - 1, -1, -1, dtype=np.int64) for rank in each)
        return ir.ArrayAttr.get(
            [ir.DenseElementsAttr.get(o, type=ir.IndexType.get()) for o in orders]
        )

    attributes = {"operand_layouts": layouts(ranks), "result_layouts": layouts([result_rank])}
    if in_place:
        attributes["output_operand_aliases"] = ir.Attribute.parse(
            "[#stablehlo.output_operand_alias<output_tuple_indices = [], "
            f"operand_index = {len(ranks) - 1}, operand_tuple_indices = []>]",
            context,
        )
    return attributes


def is_instrumented(module: ir.Module) -> bool:
    return TABLE in module.operation.attributes


def set_text(module: ir.Module, name: str, text: str) -> None:
    module.operation.attributes[name] = ir.StringAttr.get(text, module.context)


def table_of(module: ir.Module) -> SiteTable:
    if not is_instrumented(module):
        raise InputError("the module has no site table: name the output of `hlosum rewrite`")
    return site_codec.from_text(mlir.attribute(module.operation, TABLE))


def stamp(table_text: str) -> int:
    """The header word that ties a log to the module that wrote it."""
    return zlib.crc32(table_text.encode())


def add_result(function: ir.Operation, log: ir.Value, sharding: str | None = None) -> None:
    """Return the log after the function's own results."""
    end = mlir.terminator(mlir.body(function))
    existing = mlir.attributes(function).get("res_attrs")
    marks = list(existing) if existing else [ir.DictAttr.get({})] * len(end.operands)
    mark = {"jax.result_info": ir.StringAttr.get(LOG)}
    if sharding:
        mark["sdy.sharding"] = ir.Attribute.parse(f"#sdy.sharding{sharding}")
    function.attributes["res_attrs"] = ir.ArrayAttr.get([*marks, ir.DictAttr.get(mark)])
    mlir.set_operands(end, [*end.operands, log])
    mlir.retype(function)


def pass_through(function: ir.Operation, kind: ir.Type, trailing: int, stamp: str) -> None:
    """Take the log before the function's `trailing` arguments, and return it in the same memory."""
    block = mlir.body(function)
    old = list(block.arguments)
    at, result = len(old) - trailing, len(mlir.terminator(block).operands)
    marks = list(mlir.attributes(function).get("arg_attrs") or [ir.DictAttr.get({})] * len(old))
    stamped = f'mhlo.frontend_attributes = {{{STAMP} = "{stamp}"}}'
    marks.insert(at, ir.Attribute.parse(f"{{tf.aliasing_output = {result} : i32, {stamped}}}"))
    function.attributes["arg_attrs"] = ir.ArrayAttr.get(marks)
    the_log = block.add_argument(kind, ir.Location.unknown())
    for value in old[at:]:
        value.replace_all_uses_with(block.add_argument(value.type, value.location))
        block.erase_argument(at)
    add_result(function, the_log)
