"""Writing a module, with its locations."""

from __future__ import annotations

import os

import jax
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlosum.dialects import compat
from hlosum.dialects.loading import resources
from hlosum.dialects.mlir import module as mlir
from hlosum.errors import InputError, one_line
from hlosum.formats.files import StrPath, atomic_write

FORMS = ("text", "bytecode", "vhlo")
_BY_SUFFIX = {".mlirbc": "bytecode", ".bc": "bytecode", ".vhlo": "vhlo"}


def serialise(module: ir.Module, form: str) -> bytes:
    if form == "text":
        return bytes(module.operation.get_asm(binary=True, enable_debug_info=True)) + b"\n"
    if form == "bytecode":
        return mlir.bytecode(module)
    if form == "vhlo":
        resources.inline(module := mlir.clone(module))
        try:
            return compat.serialize_artifact(module, stablehlo.get_current_version())
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            raise InputError(
                f"VHLO cannot hold this module ({one_line(error, 200)}): write text or bytecode"
            ) from None
    raise InputError(f"unknown module format {form!r}: choose from {', '.join(FORMS)}")


def write(module: ir.Module, path: StrPath, form: str | None = None) -> None:
    """Without `form`, the file's suffix chooses, and text is the default."""
    data = serialise(module, form or _BY_SUFFIX.get(os.path.splitext(path)[1], "text"))
    with atomic_write(path) as file:
        file.write(data)
