"""Reading a module in any of the forms that StableHLO and HLO travel in."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from functools import partial

import jax
from google.protobuf.message import DecodeError
from jax.extend.mlir import ir
from jax.interpreters import mlir as jax_mlir

from hlosum.dialects import compat, hlo
from hlosum.dialects.loading import (
    checks,
    exported,
    from_hlo,
    isolation,
    optimised,
    text,
    variables,
)
from hlosum.dialects.mlir import module as mlir
from hlosum.errors import InputError, LimitError, one_line
from hlosum.formats import files, limits

type Source = str | bytes | os.PathLike[str] | ir.Module | jax.export.Exported | jax.stages.Lowered

_BYTECODE = b"ML\xefR"
_OWN_NAME = re.compile(r"%(?!(?:arg)?\d+\b)([\w$.-]+)", re.ASCII)
_UNKNOWN_DIALECT = re.compile(
    r"dialect '(\w+)' is unknown|Dialect `(\w+)' not found"
    r'|[!#]"(\w+)"<.* with unregistered dialect'
)
_MISTAKEN = {
    (b"\xff\xfe", b"\xfe\xff"): ("UTF-16 text", "save it as UTF-8"),
    (b"\x89HSUM",): ("a trace", "`hlosum show` prints it"),
    (b"PK\x03\x04",): ("a zip archive", "arrays go after --inputs, a bundle to `hlosum replay`"),
    (b"\x93NUMPY",): ("an array", "it goes after --inputs"),
    (b"\x1f\x8b",): ("compressed with gzip", "unpack it"),
}


def read(source: Source) -> ir.Module:
    """A checked module. It is the caller's own if the caller gave one, so clone it to change it.

    A string is the module's text if it has a brace or a line break in it and names no file.
    `-` is standard input.
    """
    if isinstance(source, jax.stages.Lowered):
        source = source.compiler_ir("stablehlo")
    elif isinstance(source, jax.export.Exported):
        source = _from_exported(source, jax_mlir.make_ir_context())
    if isinstance(source, ir.Module):
        checks.well_formed(source)
        if from_hlo.is_converted(source):
            from_hlo.mend(source := mlir.clone(source))
        return source
    if isinstance(source, bytes | bytearray | memoryview):
        return _parse(bytes(source), "the module")
    if isinstance(source, str) and ("{" in source or "\n" in source) and not os.path.exists(source):
        return _parse(source.encode(errors="replace"), "the module")
    if isinstance(source, str | os.PathLike):
        name = os.fsencode(source).decode(errors="replace")
        return _parse(_contents(source, name), "standard input" if name == "-" else name)
    raise InputError(f"a module is a path, text, bytes or an ir.Module, not {type(source)}")


def _contents(path: files.StrPath, name: str) -> bytes:
    if os.path.isdir(path):
        raise InputError(f"{name} is a folder: name one module in it")
    with files.seekable(path, limits.FILE_BYTES) as file:
        _within_limit(files.size_of(file), name)
        return file.read()


def _within_limit(size: int, name: str) -> None:
    if size > limits.FILE_BYTES:
        raise LimitError(
            f"{name} is over the limit of {limits.FILE_BYTES} bytes for a module: "
            "pass its weights as arguments"
        )


def _parse(data: bytes, name: str) -> ir.Module:
    _within_limit(len(data), name)
    try:
        module = _by_form(data, name)
        checks.well_formed(module)
        if from_hlo.is_converted(module):
            from_hlo.mend(module)
        return module
    except InputError:
        raise
    except Exception as error:  # the readers raise whatever a damaged file leads them to
        if dialect := _unknown_dialect(str(error), data):
            raise InputError(_foreign(name, dialect)) from None
        raise InputError(f"{name} does not parse: {_reason(error)}") from None


def _unknown_dialect(error: str, data: bytes) -> str | None:
    if named := _UNKNOWN_DIALECT.search(error):
        return next(filter(None, named.groups()))
    if at := re.search(r":(\d+):\d+: operation being parsed with an unregistered", error):
        line = b"".join(data.split(b"\n", int(at[1]))[int(at[1]) - 1 : int(at[1])])
        return generic[1].decode() if (generic := re.search(rb'"(\w+)\.', line)) else None
    return None


def _foreign(name: str, dialect: str) -> str:
    if dialect in ("ml_program", "util"):
        return (
            f"{name} uses IREE's {dialect} dialect, of which only loads and stores of global "
            "tensors are read, in text as iree-opt prints it: give that, or make them arguments"
        )
    return f"{name} uses the {dialect} dialect, which XLA cannot run: legalise it to StableHLO"


def _reason(error: Exception) -> str:
    said = re.sub(r"^Unable to parse \w+ assembly:\s*(error: )?", "", str(error))
    return one_line(said.partition(" note: ")[0]) or type(error).__name__


def _by_form(data: bytes, name: str) -> ir.Module:
    def tried(reader: Callable[[ir.Context], ir.Module]) -> ir.Module:
        if not isolation.survives(partial(_rehearse, reader), len(data)):
            raise InputError(
                f"{name} is damaged or nests too deeply, and would crash jaxlib: export it again"
            )
        return reader(jax_mlir.make_ir_context())

    if data.startswith(_BYTECODE):
        return tried(partial(_from_bytecode, data))
    if _is_exported(data):
        return tried(partial(_from_exported, jax.export.deserialize(bytearray(data))))
    for start, (what, way_out) in _MISTAKEN.items():
        if data.startswith(start):
            raise InputError(f"{name} is {what}, not a module: {way_out}")
    if proto := _hlo_proto(data):
        return tried(lambda context: _from_hlo(proto, context))
    try:
        source = data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(
            f"{name} is not UTF-8 text, MLIR bytecode, a jax.export file or an HLO proto"
        ) from None
    if re.match(r"(?:\s++|//[^\n]*+|/\*.*?\*/)*+(?:HloModule|ENTRY)\s", source, re.DOTALL):
        marked = text.with_elided_constants_marked(source)
        module = tried(lambda context: _from_hlo(compat.hlo_text_to_proto(marked), context))
        from_hlo.restore_replicas(module, source)
        return module
    return _from_text(source, name)


def _rehearse(reader: Callable[[ir.Context], ir.Module]) -> None:
    """Some damage shows only when the module is printed, or asked for its names."""
    context = jax_mlir.make_ir_context()
    context.enable_multithreading(False)
    module = reader(context)
    printed = module.operation.get_asm(enable_debug_info=True, large_elements_limit=16)
    if text.with_decodable_names(printed) != printed:
        os.abort()


def _from_text(source: str, name: str) -> ir.Module:
    """An op that has no location of its own is placed at its line in the file."""
    if "!quant." in source and re.search(r"^[^\n\"/]*!quant\.", source, re.MULTILINE):
        raise InputError(
            f"{name} has quantized types, which jaxlib cannot read: "
            "run stablehlo-opt --stablehlo-legalize-quant-to-math on it first"
        )
    text.check_mlir(source, name)
    source = text.with_parsable_locations(text.with_decodable_names(source))
    if not variables.are_in(source):
        return _parse_text(source, name)
    module = _parse_text(variables.respelled(source), name)
    checks.well_formed(module)
    variables.replace(module)
    return module


def _parse_text(source: str, name: str) -> ir.Module:
    context = jax_mlir.make_ir_context()
    if not re.search(r'^[ \t]*(module\b|builtin.module\b|"builtin.module")', source, re.MULTILINE):
        if re.search(r"^([#!]\w+ =|{-#)", source, re.MULTILINE):  # these cannot go inside a module
            return ir.Module.parse(source, context)
        source = f"module {{{source}\n}}"
    module = mlir.adopt(ir.Operation.parse(source, source_name=name, context=context).operation)
    _name_arguments(module, source, name)
    return module


def _name_arguments(module: ir.Module, source: str, file: str) -> None:
    """The parser forgets that an argument was written `%bias`, but not where."""
    blocks = mlir.entry(module).regions[0].blocks
    placed = [
        each
        for each in (blocks[0].arguments if len(blocks) else ())
        if isinstance(each.location, ir.FileLineColLoc)
    ]
    lines = source.split("\n", max((each.location.start_line for each in placed), default=0))
    for argument in placed:
        at = argument.location
        line = "".join(lines[at.start_line - 1 : at.start_line]) if at.filename == file else ""
        if spelled := _OWN_NAME.match(line, at.start_col - 1):
            argument.set_location(ir.Location.name(spelled[1], at, module.context))


def _from_bytecode(data: bytes, context: ir.Context) -> ir.Module:
    if b"StableHLO_v" in data[:32]:  # the producer's name, which follows the version
        return compat.deserialize_artifact(data, context)
    return ir.Module.parse(data, context)


def _from_exported(function: jax.export.Exported, context: ir.Context) -> ir.Module:
    module = _from_bytecode(function.mlir_module_serialized, context)
    return exported.note_convention(module, function)


def _is_exported(data: bytes) -> bool:
    """A flatbuffer starts with its root's offset, and this one has MLIR bytecode inside."""
    return data[1:4] == b"\0\0\0" and _BYTECODE in data


def _hlo_proto(data: bytes) -> bytes | None:
    """The `HloModuleProto` that `data` is, or that it holds as XLA's dumps do."""
    for unwrap in (bytes, lambda wrapped: hlo.PB.Hlo.FromString(wrapped).hlo_module):
        try:
            proto = unwrap(data)
            if hlo.PB.Module.FromString(proto).entry_computation_name:
                return proto
        except DecodeError:
            continue
    return None


def _from_hlo(proto: bytes, context: ir.Context) -> ir.Module:
    return _from_bytecode(compat.hlo_to_stablehlo(optimised.undone(proto)), context)
