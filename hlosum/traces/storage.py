"""The `.hsum` file: a magic number, then checked frames of protobuf. See docs/formats.md.

A saved trace and a recording are the same format. A recording is appended to as it runs, so it
may end in the middle of a frame; in a saved trace that is damage.
"""

from __future__ import annotations

import io
import os
import struct
import zlib
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from google.protobuf.message import DecodeError

from hlosum.errors import InputError, later_version
from hlosum.formats import log, protos, site_codec
from hlosum.formats.files import StrPath, atomic_write, seekable, size_of
from hlosum.formats.sites import SiteTable
from hlosum.traces.part import Part, Span

MAGIC = b"\x89HSUM\r\n\x1a"
VERSION = 2
SUFFIX = ".hsum"

_LENGTHS = struct.Struct("<IQII")  # the message's and the payload's size, then their CRC-32s
_PREFIX = _LENGTHS.size + 4  # followed by a CRC-32 of themselves
_PB = protos.messages(
    "hlosum.trace",
    {
        "Entry": "string key = 1; string value = 2",
        "Header": "uint32 version = 1; repeated Entry provenance = 2; bool recording = 3",
        "Span": "string name = 1; int64 start_ns = 2; int64 duration_ns = 3",
        "Part": "uint32 table = 1; uint32 device = 2; uint64 step = 3; uint64 call = 4;"
        "uint32 process = 5; string device_name = 6; repeated Span spans = 7;"
        "repeated bytes plain = 8",
        "End": "bool finished = 1",
        "Frame": "Header header = 1; bytes table = 2; Part part = 3; End end = 4",
    },
)
_PART_FIELDS = ("device", "step", "call", "process", "device_name")

# Two runs of one program share a table, which is then decoded once and compares by identity.
_table = lru_cache(maxsize=4)(site_codec.decode)


class Writer:
    """Appends parts to an open file."""

    def __init__(self, file: BinaryIO, provenance: Mapping[str, str], *, recording: bool) -> None:
        self._file = file
        self._tables: dict[SiteTable, int] = {}
        entries = [{"key": k, "value": v.encode(errors="replace")} for k, v in provenance.items()]
        file.write(MAGIC)
        self._frame(header=_PB.Header(version=VERSION, provenance=entries, recording=recording))

    def add(self, part: Part) -> None:
        if part.table not in self._tables:
            self._frame(table=site_codec.encode(part.table))
            self._tables[part.table] = len(self._tables)
        words = part.words if part.table.captures else part.words[: log.HEAD + len(part.rows)]
        message = _PB.Part(
            table=self._tables[part.table],
            spans=[span._asdict() for span in part.spans],
            plain=[] if part.plain is None else [part.plain.tobytes()],
            **{name: getattr(part, name) for name in _PART_FIELDS},
        )
        self._frame(np.ascontiguousarray(words, "<u4").data.cast("B"), part=message)

    def end(self, *, finished: bool = True) -> None:
        self._frame(end=_PB.End(finished=finished))

    def _frame(self, payload: bytes | memoryview = b"", **content: Any) -> None:
        message = _PB.Frame(**content).SerializeToString()
        sizes = _LENGTHS.pack(len(message), len(payload), zlib.crc32(message), zlib.crc32(payload))
        self._file.write(sizes + zlib.crc32(sizes).to_bytes(4, "little") + message)
        self._file.write(payload)


def save(
    path: StrPath, parts: Sequence[Part], provenance: Mapping[str, str], finished: bool
) -> None:
    for part in parts[:1]:  # wait for the device now: a kill while waiting leaves no draft behind
        len(part.words)
    with atomic_write(path) as file:
        writer = Writer(file, provenance, recording=False)
        for part in parts:
            writer.add(part)
            part.release()
        writer.end(finished=finished)


def fresh_folder(path: StrPath, process: int | None = None) -> Path:
    """A folder for a recording, which must not hold one yet, or none by this `process`."""
    folder = Path(path).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    if any(folder.glob(f"*{SUFFIX}" if process is None else f"process-{process}{SUFFIX}")):
        raise InputError(f"{path} already holds a recording: name a new folder, or delete it")
    if not os.access(folder, os.W_OK):
        raise InputError(f"{path} cannot be written to: name another folder")
    return folder


def new_file(folder: Path, process: int) -> BinaryIO:
    """A process's file in a recording. A command may start several unrelated ones."""
    try:
        return open(folder / f"process-{process}{SUFFIX}", "xb")
    except FileExistsError:
        return open(folder / f"process-{process}-pid{os.getpid()}{SUFFIX}", "xb")


def read(path: StrPath) -> tuple[list[Part], dict[str, str], bool]:
    """The parts, the provenance and whether the run finished, of a file or a folder of them."""
    if not os.path.isdir(path):
        return _read_file(Path(path), lazy=False)
    files = [_read_file(file, lazy=True) for file in sorted(Path(path).glob(f"*{SUFFIX}"))]
    if not files:
        raise InputError(f"{path} has no {SUFFIX} files: name a folder that `hlosum record` wrote")
    provenance = files[0][1]
    ranks = {each.get("process") for _, each, _ in files}
    if len(ranks) < len(files):
        raise InputError(f"{path} holds traces of separate runs: name one of its {SUFFIX} files")
    parts = sorted((p for each, _, _ in files for p in each), key=lambda p: (p.call, p.device))
    everyone = provenance.get("processes", "1") == str(len(files))
    return parts, provenance, everyone and all(finished for _, _, finished in files)


def _read_file(path: Path, *, lazy: bool) -> tuple[list[Part], dict[str, str], bool]:
    with seekable(path) as file:
        if file.read(len(MAGIC)) != MAGIC:
            raise InputError(f"{path} is not an hlosum trace: make one with `hlosum run`")
        frames = _frames(file, path)
        header = next(frames, (_PB.Frame(),))[0].header
        if header.version > VERSION:
            raise later_version(path, header.version, VERSION)
        if not header.version:
            raise _damaged(path, "it has no header")
        provenance = {entry.key: entry.value for entry in header.provenance}
        tables: list[SiteTable] = []
        parts: list[Part] = []
        for frame, *payload in frames:
            if frame.HasField("end"):
                if file.read(1):
                    raise _damaged(path, "it has data after its end")
                return parts, provenance, frame.end.finished
            if frame.table:
                tables.append(_table(frame.table))
            elif frame.HasField("part") and frame.part.table < len(tables):
                table = tables[frame.part.table]
                source: Any = partial(_read_log_later, path.absolute(), table, *payload)
                if isinstance(file, io.BytesIO) or not (lazy or header.recording):
                    source = partial(np.asarray, _read_log(file, path, table, *payload))
                if max(frame.part.step, frame.part.call) >= 2**63:
                    raise _damaged(path, "a step's number makes no sense")
                spans = [Span(s.name, s.start_ns, s.duration_ns) for s in frame.part.spans]
                identity = {name: getattr(frame.part, name) for name in _PART_FIELDS}
                plain = _plain(frame.part.plain, path, table)
                parts.append(Part(table, source, spans=spans, plain=plain, **identity))
            else:
                raise _damaged(path, "a frame makes no sense")
    if not header.recording:
        raise _damaged(path, "it is cut short")
    return parts, provenance, False


def _frames(file: BinaryIO, path: Path) -> Iterator[tuple[Any, int, int, int]]:
    """Each whole frame's message, and its payload's offset, size and CRC."""
    end = size_of(file)
    while len(prefix := file.read(_PREFIX)) == _PREFIX:
        if zlib.crc32(prefix[:-4]) != int.from_bytes(prefix[-4:], "little"):
            raise _damaged(path, f"byte {file.tell() - _PREFIX} does not start a frame")
        size, payload_size, crc, payload_crc = _LENGTHS.unpack(prefix[:-4])
        offset = file.tell() + size
        if offset + payload_size > end:
            return
        message = file.read(size)
        if zlib.crc32(message) != crc:
            raise _damaged(path, f"the frame that ends at byte {offset} fails its CRC")
        try:
            frame = _PB.Frame.FromString(message)
        except DecodeError as error:
            raise _damaged(path, str(error)) from None
        file.seek(offset + payload_size)
        yield frame, offset, payload_size, payload_crc


def _plain(stored: Sequence[bytes], path: Path, table: SiteTable) -> log.Words | None:
    if not stored:
        return None
    if len(stored[0]) != 4 * len(table.results) * table.rows.words:
        raise _damaged(path, "its plain results do not fit its program")
    return np.frombuffer(stored[0], "<u4").reshape(-1, table.rows.words)


def _read_log_later(path: Path, table: SiteTable, *payload: int) -> log.Words:
    with open(path, "rb") as file:
        return _read_log(file, path, table, *payload)


def _read_log(
    file: Any, path: Path, table: SiteTable, offset: int, size: int, crc: int
) -> log.Words:
    data = np.zeros(size, np.uint8)
    file.seek(offset)
    file.readinto(data)
    if zlib.crc32(data.data) != crc or size % (4 * table.rows.words) or not size:
        raise _damaged(path, f"the log at byte {offset} fails its CRC")
    words = data.view("<u4").reshape(-1, table.rows.words)
    if len(words) < log.HEAD + min(int(words[0, log.CURSOR]), table.capacity):
        raise _damaged(path, f"the log at byte {offset} lacks rows")
    return words


def _damaged(path: Path, how: str) -> InputError:
    return InputError(f"{path} is damaged ({how}): copy or record it again")
