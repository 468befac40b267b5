"""A bundle as a file: a module, its inputs, and what they gave. See docs/formats.md."""

from __future__ import annotations

import json
import math
import os
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.mlir import ir

from hlosum.analysis.diff.results import arrays_of
from hlosum.dialects import compat
from hlosum.dialects.loading import checks
from hlosum.dialects.loading.read import read
from hlosum.dialects.loading.write import serialise
from hlosum.dialects.mlir import module as mlir
from hlosum.errors import InputError, LimitError, later_version, one_line
from hlosum.formats import array_files, dtypes, limits
from hlosum.formats.files import StrPath, atomic_write
from hlosum.running.state import Arrays
from hlosum.traces.trace import Trace, load

FORMAT, VERSION = "hlosum-bundle", 2
_MANIFEST, _MODULE, _TRACE = "manifest.json", "module.vhlo", "expected.hsum"
_MANIFEST_BYTES = 2**20
_OLDEST_STABLEHLO = "1.20.0"  # what the oldest supported jax reads
_TEXT_OPTIONS = ("xla_disable_hlo_passes", "xla_enable_hlo_passes_only", "xla_cpu_max_isa")


class Bundle(NamedTuple):
    module: ir.Module
    inputs: Arrays
    options: dict[str, Any]
    """The compiler's."""
    trace: Trace
    results: Arrays | None
    """The plain program's. Version 1 has none."""


def is_bundle(given: object) -> bool:
    """No module is a zip archive."""
    return (
        isinstance(given, str | os.PathLike) and os.path.isfile(given) and zipfile.is_zipfile(given)
    )


def opened(bundle: StrPath) -> Bundle:
    with explained(bundle, "bundle"), zipfile.ZipFile(bundle) as archive:
        members = _Members(archive, os.path.getsize(bundle))
        manifest = manifest_in(members.read(_MANIFEST, _MANIFEST_BYTES), VERSION)
        if manifest["format"] != FORMAT:
            raise ValueError("its manifest is another program's")
        options = harmless(manifest["compiler_options"])
        artifact = members.read(_MODULE, limits.FILE_BYTES)
        inputs = members.arrays("inputs", manifest["inputs"])
        results = (
            members.arrays("results", manifest["results"]) if manifest["version"] > 1 else None
        )
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, _TRACE).write_bytes(members.read(_TRACE))
            expected = load(Path(scratch, _TRACE))
            for part in expected.parts:  # a recording is read lazily, and the file is about to go
                part.source = partial(np.asarray, part.words)
        results = results and _typed(results, expected)
    module = read(artifact)
    compat.request_cpu_devices(mlir.partitions(module))
    return Bundle(module, inputs, options, expected, results)


def serialised(module: ir.Module) -> bytes:
    checks.runnable(module)
    try:
        return compat.serialize_artifact(mlir.clone(module), _OLDEST_STABLEHLO)
    except (jax.errors.JaxRuntimeError, ValueError):  # it has an op that came later
        return serialise(module, "vhlo")


def write(
    to: StrPath,
    module: ir.Module,
    inputs: Arrays,
    results: Arrays,
    trace: Trace,
    options: dict[str, Any],
) -> None:
    """`results` are the plain program's, and `options` the compiler's."""
    artifact, options = serialised(module), harmless(options)
    manifest = {
        "format": FORMAT,
        "version": VERSION,
        "inputs": len(inputs),
        "results": len(results),
    }
    with tempfile.TemporaryDirectory() as scratch, atomic_write(to) as file:
        trace.save(Path(scratch, _TRACE))
        with zipfile.ZipFile(file, "w") as bundle:
            bundle.writestr(_MANIFEST, json.dumps(manifest | {"compiler_options": options}))
            bundle.writestr(_MODULE, artifact)
            bundle.write(Path(scratch, _TRACE), _TRACE)
            for folder, members in (("inputs", inputs), ("results", results)):
                for i, array in enumerate(members):
                    array_files.write_member(bundle, f"{folder}/{i}.npy", array)


def _typed(results: Arrays, trace: Trace) -> Arrays:
    """An .npy file does not name NumPy's foreign dtypes."""
    sites = (trace.tables[0].sites[i] for i in arrays_of(trace.tables[0]))
    return [
        array_files.named(x, dtypes.BY_NAME[site.dtype])
        for x, site in zip(results, sites, strict=True)
    ]


def harmless(options: dict[str, Any]) -> dict[str, Any]:
    """An option whose value is text can name a file for XLA to write, so few of those travel."""
    for name, value in options.items():
        if "dump" in name or not (isinstance(value, bool | int | float) or name in _TEXT_OPTIONS):
            raise InputError(f"a bundle cannot hold the option {name!r}: give it to replay instead")
    return dict(options)


def manifest_in(data: bytes, version: int) -> dict[str, Any]:
    manifest = json.loads(data)
    if manifest["version"] > version:
        raise later_version("it", manifest["version"], version)
    return dict(manifest)


@contextmanager
def explained(path: StrPath, what: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise type(error)(f"{os.fspath(path)}: {error}") from None
    except (FileNotFoundError, PermissionError):
        raise
    except (
        zipfile.BadZipFile, zlib.error, EOFError, OSError, KeyError, TypeError, ValueError,
        AttributeError, RuntimeError,
    ) as error:  # fmt: skip
        raise InputError(
            f"{os.fspath(path)} is not an hlosum {what}, or is damaged ({one_line(error, 120)}): "
            "copy or make it again"
        ) from None


class _Members:
    """Members are read by name into memory. No name in the archive ever becomes a path."""

    def __init__(self, archive: zipfile.ZipFile, size: int) -> None:
        self._archive = archive
        if sum(each.file_size for each in archive.infolist()) > size + limits.FILE_BYTES:
            raise LimitError(f"it grows by over {limits.FILE_BYTES} bytes when decompressed")

    def arrays(self, folder: str, count: int) -> Arrays:
        listed = [self._archive.getinfo(f"{folder}/{i}.npy") for i in range(count)]
        return array_files.read_members(self._archive, listed)

    def read(self, name: str, limit: float = math.inf) -> bytes:
        if self._archive.getinfo(name).file_size > limit:
            raise LimitError(f"its {name} is over the limit of {limit} bytes")
        with self._archive.open(name) as member:
            return member.read(self._archive.getinfo(name).file_size + 1)
