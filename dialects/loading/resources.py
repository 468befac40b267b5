"""Constants kept as `dense_resource` blobs, as torch-mlir writes weights. XLA takes none."""

from __future__ import annotations

import math
import re

import numpy as np
from jax.extend.mlir import ir

from hlosum.dialects.mlir import builder
from hlosum.dialects.mlir import module as mlir
from hlosum.errors import InputError

ELIDED = (
    "the module's large constants were left out when it was printed, so it can be rewritten but "
    "not run: export it again as bytecode, as an HLO proto, or as text with all its constants"
)

_CONSTANTS = {"stablehlo.constant", "arith.constant", "mhlo.constant"}
_BLOB = re.compile(rb'\{-#.*?: "0x[0-9A-F]{8}', re.DOTALL)  # those digits are its alignment


def inline(module: ir.Module) -> None:
    """Make each an ordinary constant, in place."""
    for op in mlir.walk(module.operation):
        if op.name in _CONSTANTS and _is_resource(mlir.attributes(op).get("value")):
            with module.context, op.location:
                op.attributes["value"] = _dense(op.attributes["value"], op.result.type)


def _is_resource(value: ir.Attribute | None) -> bool:
    if value is None or isinstance(value, ir.DenseElementsAttr):
        return False
    return str(value).startswith("dense_resource<")


def _dense(value: ir.Attribute, kind: ir.Type) -> ir.Attribute:
    # The bindings cannot read a blob, but they print those of a module after it.
    holder = ir.Module.create()
    holder.operation.attributes["hlosum.blob"] = value
    printed = holder.operation.get_asm(binary=True)
    if not (start := _BLOB.search(printed)):
        raise InputError(ELIDED)
    digits = printed[start.end() : printed.index(b'"', start.end())].decode()
    shape, dtype = builder.describe(kind) or ((), None)
    if dtype is None or len(digits) != 2 * math.prod(shape) * dtype.numpy.itemsize:
        raise InputError(f"{value} has {len(digits) // 2} bytes, which do not fit: export it again")
    if dtype.name == "bool":  # releases disagree on whether a hexadecimal literal packs them
        bits = np.frombuffer(bytes.fromhex(digits), np.uint8).reshape(shape) != 0
        return ir.Attribute.parse(f"dense<{str(bits.tolist()).lower()}> : {kind}")
    return ir.Attribute.parse(f'dense<"0x{digits}"> : {kind}')
