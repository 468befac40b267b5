"""A trace in the format of XLA's checksum tracing, for the tools that read it.

Each site is a thunk, whose id is the site's plus one. Its inputs are its operands' records.
XLA's field has 32 bits, and takes one word of the checksum.
"""

from __future__ import annotations

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from hlosum.errors import InputError
from hlosum.exports.edges import edges_of
from hlosum.exports.view import View
from hlosum.formats.files import StrPath, atomic_write
from hlosum.formats.sites import ARGUMENT, Kind, SiteTable
from hlosum.traces.display import words
from hlosum.traces.part import Part
from hlosum.traces.trace import Trace
from hlosum.traces.xla import schema as schema


def write_text(view: View, path: StrPath) -> None:
    _write(view.trace, path, binary=Path(path).suffix == ".pb")


def write_binary(view: View, path: StrPath) -> None:
    _write(view.trace, path, binary=True)


def _write(trace: Trace, path: StrPath, *, binary: bool) -> None:
    """A path with a log's suffix gets one log, and any other a folder of logs and thunk names."""
    if not all(table.measured for table in trace.tables):
        raise InputError("this trace was read from XLA's format: copy its files instead")
    if os.fspath(path) != "-" and Path(path).suffix not in schema.SUFFIXES:
        _write_folder(_files(trace, binary), Path(path))
    elif len(trace.parts) == 1:
        with atomic_write(path) as file:
            file.write(_log(trace, trace.parts[0], binary))
    else:
        raise InputError(f"a file holds one log, and there are {len(trace.parts)}: name a folder")


def _write_folder(files: Iterator[tuple[str, bytes]], folder: Path) -> None:
    # Logs that are there already would be read as further executions.
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} exists and is not an empty folder: name a new one")
    target = folder.resolve()
    target.mkdir(exist_ok=True)
    draft = Path(tempfile.mkdtemp(prefix=".hlosum-", dir=target))
    try:
        for name, contents in files:
            (draft / name).write_bytes(contents)
        for file in sorted(draft.iterdir()):
            file.rename(target / file.name)
    finally:
        shutil.rmtree(draft)


def _files(trace: Trace, binary: bool) -> Iterator[tuple[str, bytes]]:
    suffix, several = "pb" if binary else "txt", any(part.device for part in trace.parts)
    numbers: dict[tuple[SiteTable, int], int] = {}
    taken: set[tuple[int, int]] = set()
    for part in trace.parts:
        is_new = (part.table, part.device) not in numbers
        number, execution = numbers.setdefault((part.table, part.device), len(numbers)), part.step
        name = re.sub(r"[^A-Za-z0-9_-]", "_", part.table.name)[:100]
        module = f"module_{number:04}.{name}{f'.device{part.device}' * several}"
        if is_new:
            thunks = schema.serialised(_thunks(part.table), binary=binary)
            yield f"{module}.thunk_metadata.{suffix}", thunks
        while (number, execution) in taken:
            execution += 1
        taken.add((number, execution))
        yield (
            f"{module}.buffer_debug_log.execution_{execution:04}.{suffix}",
            _log(trace, part, binary),
        )
        part.release()


def _thunks(table: SiteTable) -> Any:
    message = schema.PB.ThunkMetadataListProto()
    for i, site in enumerate(table.sites):
        if site.has_records:
            label = f"{site.origin.op} {words.source_of(site.origin)}".strip()
            info = {"thunk_id": i + 1, "profile_annotation": label.encode(errors="replace")}
            message.thunk_metadata.add(thunk_info=info, thunk_kind="kKernel")
    return message


def _log(trace: Trace, part: Part, binary: bool) -> bytes:
    columns, sites = part.columns, part.table.sites
    algorithm, shift = schema.EXPORTED[part.table.rows.version]
    edges, checksums = edges_of(columns), (columns.checksum >> shift).astype(np.uint32).tolist()
    bounds = edges.user.searchsorted(np.arange(len(columns) + 1)).tolist()
    operands, runs = edges.operand.tolist(), [0] * len(sites)
    message = schema.PB.BufferDebugLogProto()
    unseen = set(columns.site[edges.unseen].tolist())
    for n, i in enumerate(columns.site.tolist()):
        site, inputs = sites[i], [checksums[k] for k in operands[bounds[n] : bounds[n + 1]]]
        if site.origin.op == ARGUMENT or site.kind in (Kind.BEFORE, Kind.AFTER):
            inputs, outputs = [checksums[n]], 0
        else:  # XLA lists an input that it could not read, being overwritten, as a second output
            outputs = 2 if i in unseen or site.collective else 1
        reads = [(2 + k, checksum, True) for k, checksum in enumerate(inputs)]
        for buffer, checksum, is_input in reads + [
            (k, checksums[n], False) for k in range(outputs)
        ]:
            message.entries.add(
                thunk_id=i + 1, buffer_idx=buffer, checksum=checksum, is_input_buffer=is_input,
                execution_id=runs[i], check_type=schema.CHECK_TYPE_CHECKSUM,
            )  # fmt: skip
        runs[i] += 1
    note = schema.Exported(algorithm, trace.finished and not (trace.missed or part.lost))
    return schema.serialised(message, binary=binary, log=note)
