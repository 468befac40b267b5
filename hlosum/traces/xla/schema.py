"""The messages that XLA:GPU's checksum tracing dumps, and the names of its files."""

from __future__ import annotations

import codecs
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from google.protobuf import text_format
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from hlosum.errors import InputError, LimitError, one_line
from hlosum.formats import limits, protos

_SCHEMA = {
    "BufferDebugLogProto": "repeated BufferDebugLogEntryProto entries = 1",
    "BufferDebugLogEntryProto": "uint64 thunk_id = 1; uint64 buffer_idx = 2; uint32 checksum = 3;"
    "bool is_input_buffer = 4; uint32 execution_id = 5; CheckType check_type = 6",
    "ThunkMetadataListProto": "repeated ThunkMetadataProto thunk_metadata = 1",
    "ThunkMetadataProto": "ThunkInfoProto thunk_info = 1; string thunk_kind = 2",
    "ThunkInfoProto": "string profile_annotation = 1; int64 thunk_id = 3;"
    "int64 concurrent_region_id = 4",
}
_CHECK_TYPES = "CHECK_TYPE_UNSPECIFIED CHECK_TYPE_CHECKSUM CHECK_TYPE_FLOAT_CHECKS"
PB = protos.messages("xla.gpu", _SCHEMA, {"CheckType": _CHECK_TYPES})
CHECK_TYPE_CHECKSUM = 1

CAPACITY = 8191
"""The entries that fit in XLA's 64 KiB log. It drops the rest, and does not count them."""

XLA = "xla-xor"
EXPORTED = {1: ("hlosum-1-low32", 0), 2: ("hlosum-2-high32", 32)}
"""For each format version: what its checksum is called once cut to 32 bits, and the first bit.
Only a linear checksum's high word depends on every bit of the value."""

SUFFIXES = (".txt", ".pbtxt", ".pb")
LOG_NAME = re.compile(
    r"(?P<module>(?:\d+\.)?module_(?P<id>\d+)\.(?:(?P<name>.*)\.)?)"
    r"buffer_debug_log\.execution_(?P<execution>\d{1,18})\.(?:txt|pb)"
)

# A log that hlosum wrote starts with a note that XLA's readers pass over: a comment in text, and
# in binary an unknown field. So no renaming or copying makes its checksums look like XLA's.
_Note = protos.messages("hlosum.xla", {"Note": "bytes text = 1000"}).Note


class Exported(NamedTuple):
    """What the note says."""

    algorithm: str
    complete: bool


def serialised(message: Any, *, binary: bool, log: Exported | None = None) -> bytes:
    """A file's contents. A log gets the note."""
    note = f"{log.algorithm} {'complete' if log.complete else 'incomplete'}" if log else ""
    if binary:
        return bytes(_Note(text=note.encode()).SerializeToString() + message.SerializeToString())
    return ((note and f"# {note}\n") + text_format.MessageToString(message)).encode()


def _contents(path: Path) -> bytes:
    if path.stat().st_size > limits.FILE_BYTES:
        raise LimitError(f"{path} is over the limit of {limits.FILE_BYTES} bytes: name a trace")
    data = path.read_bytes()
    return data if path.suffix == ".pb" else data.removeprefix(codecs.BOM_UTF8)


def parsed(path: Path, kind: Any) -> Any:
    try:
        if path.suffix == ".pb":
            return kind.FromString(_contents(path))
        return text_format.Parse(_contents(path), kind(), allow_unknown_field=True)
    except LimitError:
        raise
    except (DecodeError, text_format.ParseError, ValueError, RecursionError) as error:
        raise InputError(
            f"{path} is neither an hlosum trace nor XLA's {kind.DESCRIPTOR.name} "
            f"({one_line(error, 100)}): if it is cut short, dump it again"
        ) from None


ENTRY = np.dtype(
    [("thunk", "u8"), ("after", "?"), ("buffer", "u8"), ("run", "u4"), ("checksum", "u4")]
)

# An entry as protobuf prints it, which is how XLA dumps by default. Python's text parser takes
# twenty times as long as this.
_PRINTED = re.compile(
    rb"entries \{\n(?:  thunk_id: ([1-9]\d{0,9})\n)?(?:  buffer_idx: ([1-9]\d{0,9})\n)?"
    rb"(?:  checksum: ([1-9]\d{0,9})\n)?(  is_input_buffer: true\n)?"
    rb"(?:  execution_id: ([1-9]\d{0,9})\n)?(?:  check_type: CHECK_TYPE_CHECKSUM\n)?\}\n"
)


def read_log(path: Path) -> tuple[NDArray[Any], int, Exported | None]:
    """The checksums' entries; the count of all entries; and the note, if hlosum wrote the log."""
    data = _contents(path)
    note = data[:100].partition(b"\n")[0].removeprefix(b"# ").decode(errors="replace").strip()
    body = data.partition(b"\n")[2] if note.startswith("hlosum-") else data
    fields = [
        (int(thunk or 0), not before, int(buffer or 0), int(run or 0), int(checksum or 0))
        for thunk, buffer, checksum, before, run in _PRINTED.findall(body)
    ]
    count = len(fields)
    if _PRINTED.sub(b"", body) or any(max(each) >= 2**32 for each in fields):
        listed = parsed(path, PB.BufferDebugLogProto).entries
        note, count = _note_in_binary(data) if path.suffix == ".pb" else note, len(listed)
        fields = [
            (e.thunk_id, not e.is_input_buffer, e.buffer_idx, e.execution_id, e.checksum)
            for e in listed
            if e.check_type <= CHECK_TYPE_CHECKSUM  # early releases leave it unspecified
        ]
    algorithm, _, state = note.partition(" ")
    exported = Exported(algorithm, state == "complete") if note.startswith("hlosum-") else None
    return np.array(fields, ENTRY), count, exported


def _note_in_binary(data: bytes) -> str:
    return str(_Note.FromString(data).text.decode(errors="replace"))
