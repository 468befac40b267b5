"""The `.hsum` file: a magic number, then checked frames of protobuf. See docs/formats.md.

A saved trace and a recording are the same format. A recording is appended to as it runs, so it
may end in the middle of a frame; in a saved trace that is damage.
"""

from __future__ import annotations

import hashlib
import heapq
import io
import weakref
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import dropwhile
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError

from hlosum.errors import InputError, later_version
from hlosum.formats import log, protos, site_codec
from hlosum.formats.files import StrPath, atomic_write, seekable, size_of
from hlosum.formats.sites import SiteTable
from hlosum.traces import frames, order
from hlosum.traces.frames import damaged
from hlosum.traces.function import Function
from hlosum.traces.missed import Missed, Why
from hlosum.traces.part import Part, Span
from hlosum.traces.tally import Tally

MAGIC = b"\x89HSUM\r\n\x1a"
VERSION = 2
SUFFIX = ".hsum"

_PB = protos.messages(
    "hlosum.trace",
    {
        "Entry": "string key = 1; string value = 2",
        "Header": "uint32 version = 1; repeated Entry provenance = 2; bool recording = 3;"
        "string run = 4; bool worker = 5",
        "Span": "string name = 1; int64 start_ns = 2; int64 duration_ns = 3",
        "Part": "uint32 table = 1; uint32 device = 2; uint64 step = 3; uint64 call = 4;"
        "uint32 process = 5; string device_name = 6; repeated Span spans = 7;"
        "repeated bytes plain = 8; uint32 function = 9",
        "Function": "string name = 1; string file = 2; uint32 line = 3; string program = 4;"
        "uint32 number = 5; sint32 rank = 6; uint32 pid = 7",
        "Missed": "string function = 1; uint64 step = 2; uint64 call = 3; string why = 4;"
        "string detail = 5",
        "Moment": "int64 time_ns = 1; uint64 joint = 2; bool local = 3",
        "Index": "string tally = 1; repeated uint64 tables = 2; repeated uint64 functions = 3",
        "Batch": "repeated Part kinds = 1; bytes entries = 2",
        "End": "bool finished = 1",
        "Frame": "Header header = 1; bytes table = 2; Part part = 3; End end = 4;"
        "Function function = 5; Missed missed = 6; Index index = 7; Moment moment = 8;"
        "Batch batch = 9",
    },
)
_PART_FIELDS = ("device", "step", "call", "process", "device_name")
_INDEX_EVERY_FRAMES, _INDEX_EVERY_BYTES = 128, 2**21

# Two runs of one program share a table, which is then decoded once and compares by identity.
_decoded: weakref.WeakValueDictionary[bytes, SiteTable] = weakref.WeakValueDictionary()


class Moment(NamedTuple):
    """What orders the calls of several processes."""

    time_ns: int = 0
    joint: int = 0
    """How many calls that span processes had begun, this one included. Ranks agree on it."""
    local: bool = False
    """Whether this process ran the call alone."""


Entry = tuple[Moment, Part | Missed]
Logged = tuple[Part, tuple[int, int, int, bool], log.Words]
"""A part that may serve many logs; the step, the call, `Moment.joint` and `local`; and the log."""
_BATCH_FIELDS = 7


def _encodable(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {k: v.encode(errors="replace") if isinstance(v, str) else v for k, v in fields.items()}


def _leads(part: Part) -> bool:
    """In a recording, where the first part of an execution may be in another process's file."""
    return not part.device


class Writer:
    """Appends parts to an open file. With the `run` that it belongs to, it is a recording."""

    def __init__(
        self, file: BinaryIO, provenance: Mapping[str, str], run: str = "", *, worker: bool = False
    ) -> None:
        self._file, self.size = file, file.write(MAGIC)
        self._tables: weakref.WeakKeyDictionary[SiteTable, int] = weakref.WeakKeyDictionary()
        self._digests: dict[bytes, int] = {}
        self._functions: dict[Function | None, int] = {None: 0}
        self._index, self._tally = _PB.Index(), Tally[int]() if run else None
        self._indexed_at = self._unindexed = 0
        entries = [_encodable({"key": key, "value": value}) for key, value in provenance.items()]
        self._frame(
            header=_PB.Header(
                version=VERSION, provenance=entries, recording=bool(run), run=run, worker=worker
            )
        )

    def add(self, item: Part | Missed, moment: Moment | None = None) -> None:
        when = moment and moment._asdict()
        if isinstance(item, Missed):
            self._frame(missed=_encodable(item._asdict()), moment=when)
            if self._tally:
                self._tally.add_missed(item)
        else:
            words = item.words if item.table.captures else item.words[: log.HEAD + len(item.rows)]
            payload = np.ascontiguousarray(words, "<u4").data.cast("B")
            offset = self._frame(payload, part=self._part(item), moment=when)
            if self._tally:
                self._tally.add(item, offset, leading=_leads(item))
        self._unindexed += 1
        size = self.size - self._indexed_at
        due = self._unindexed >= _INDEX_EVERY_FRAMES or size >= _INDEX_EVERY_BYTES
        if due and size >= 8 * len(self._index.tally):
            self._write_index()

    def add_many(self, batch: Sequence[Logged], time_ns: int) -> None:
        """In one frame. The file then has no index, since a tally costs more than all the rest."""
        self._tally, kinds = None, dict[Part, int]()
        entries = [
            (kinds.setdefault(kind, len(kinds)), *place, words.nbytes, zlib.crc32(words.data))
            for kind, place, words in batch
        ]
        stored = {"kinds": [*map(self._part, kinds)], "entries": np.array(entries, "<u8").tobytes()}
        payload = b"".join([words.data for _, _, words in batch])
        self._frame(payload, batch=stored, moment={"time_ns": time_ns})

    def end(self, *, finished: bool = True) -> None:
        self._write_index()
        self._frame(end=_PB.End(finished=finished))

    def _part(self, part: Part) -> Any:
        if part.table not in self._tables:
            encoded = site_codec.encode(part.table)
            if (digest := hashlib.sha256(encoded).digest()) not in self._digests:
                self._index.tables.append(self._frame(table=encoded))
                self._digests[digest] = len(self._digests)
            self._tables[part.table] = self._digests[digest]
        if part.function and part.function not in self._functions:
            self._index.functions.append(self._frame(function=_encodable(part.function._asdict())))
            self._functions[part.function] = len(self._functions)
        return _PB.Part(
            table=self._tables[part.table],
            function=self._functions[part.function],
            spans=[span._asdict() for span in part.spans],
            plain=[] if part.plain is None else [part.plain.tobytes()],
            **{name: getattr(part, name) for name in _PART_FIELDS},
        )

    def _write_index(self) -> None:
        if self._tally:
            self._index.tally = self._tally.to_json()
            self._frame(frames.signpost(self.size), index=self._index)
            self._indexed_at, self._unindexed = self.size, 0

    def _frame(self, payload: bytes | memoryview = b"", **content: Any) -> int:
        """Returns its offset."""
        offset = self.size
        self.size += frames.write(self._file, _PB.Frame(**content).SerializeToString(), payload)
        return offset


def save(
    path: StrPath,
    parts: Sequence[Part],
    provenance: Mapping[str, str],
    finished: bool,
    missed: Sequence[Missed] = (),
) -> None:
    for part in parts[:1]:  # wait for the device now: a kill while waiting leaves no draft behind
        len(part.words)
    with atomic_write(path) as file:
        writer = Writer(file, provenance)
        items: list[Part | Missed] = [*parts]
        for item in heapq.merge(items, missed, key=lambda each: each.call):
            writer.add(item)
            if isinstance(item, Part):
                item.release()
        writer.end(finished=finished)


class _Named(NamedTuple):
    """The offsets of the frames that parts name by number."""

    tables: list[int]
    functions: list[int]


class Reader:
    """A `.hsum` file as it was when opened. The logs of a recording stay on disk until asked for.

    In a folder, a file without a whole header is that of a process that was stopped at once.
    """

    def __init__(self, path: Path, *, in_folder: bool = False) -> None:
        self.path, self._absolute = path, path.absolute()
        self.finished = False
        """Known once `entries` or `skim` has reached the end."""
        self._made: dict[int, Any] = {}
        with seekable(path) as file:
            self._held = file if isinstance(file, io.BytesIO) else None
            self.size, magic = size_of(file), file.read(len(MAGIC))
            if magic != MAGIC and not (in_folder and MAGIC.startswith(magic)):
                raise InputError(f"{path} is not an hlosum trace: make one with `hlosum run`")
            first = next(frames.read(file, path, len(MAGIC), self.size), None)
        self._start = first.end if first else self.size
        self.header = self._parsed(first).header if first else _PB.Header(recording=in_folder)
        if self.header.version > VERSION:
            raise later_version(path, self.header.version, VERSION)
        if not self.header.version and (first or not in_folder):
            raise damaged(path, "it has no header")
        self.provenance: dict[str, str] = {e.key: e.value for e in self.header.provenance}
        self._lazy = not self._held and (in_folder or self.header.recording)

    def entries(self) -> Iterator[Entry]:
        return (entry for _, entry in self._scan(self._start, _Named([], [])))

    def skim(self) -> tuple[Tally[Entry], list[SiteTable]]:
        """The totals and the tables, from the last index and the few frames after it."""
        start, named, tally = self._start, _Named([], []), Tally[int]()
        with self._open() as file:
            last = frames.last_signposted(file, self.path, self.size) if self.header.run else None
        if last:
            index = self._parsed(last).index
            start, named = last.end, _Named([*index.tables], [*index.functions])
            try:
                tally = Tally.from_json(index.tally)
            except (TypeError, ValueError, KeyError, RecursionError):
                raise damaged(self.path, "its index makes no sense") from None
        previous = None
        for offset, (_, item) in self._scan(start, named):
            if isinstance(item, Missed):
                tally.add_missed(item)
            else:
                shared = self.header.run or self.provenance.get("processes", "1") != "1"
                tally.add(item, offset, leading=_leads(item) if shared else item.call != previous)
                previous = item.call
        found = Tally[Entry]()
        found.add_totals(tally)
        for kind, offset in tally.first_non_finite.items():
            parts = self._first_call_with(kind, offset, named)
            first = order.first_non_finite(list(parts), kind)
            found.first_non_finite[kind] = parts[first], first
        with self._open() as file:
            return found, [self._table(file, offset) for offset in named.tables]

    def _first_call_with(self, kind: str, offset: int, named: _Named) -> dict[Part, Moment]:
        """From `offset` on: the first part with a NaN or an inf, and its call's later devices."""
        parts: dict[Part, Moment] = {}
        entries = (x for _, x in self._scan(offset, _Named([*named.tables], [*named.functions])))
        for moment, item in dropwhile(lambda entry: not _has(entry[1], kind), entries):
            if not isinstance(item, Part) or item.call != next(iter(parts), item).call:
                break
            parts[item] = moment
        if not parts:
            raise damaged(self.path, "its index makes no sense")
        return parts

    def _open(self) -> AbstractContextManager[BinaryIO]:
        return nullcontext(self._held) if self._held else open(self._absolute, "rb")

    def _scan(self, at: int, named: _Named) -> Iterator[tuple[int, Entry]]:
        """The file is open only for a batch at a time: a folder may have thousands."""
        ended = False
        while not ended:
            batch, ended = list[tuple[int, Entry]](), True
            with self._open() as file:
                for frame in frames.read(file, self.path, at, self.size):
                    message, at = self._parsed(frame), frame.end
                    if message.HasField("end"):
                        if at < self.size:
                            raise damaged(self.path, "it has data after its end")
                        self.finished, at = message.end.finished, -1
                    elif message.table:
                        named.tables.append(frame.offset)
                    elif message.HasField("function"):
                        named.functions.append(frame.offset)
                    elif not message.HasField("index"):
                        entries = self._entries(file, frame, message, named)
                        batch += [(frame.offset, entry) for entry in entries]
                    if len(batch) >= 32 and at >= 0:
                        ended = False
                        break
            batch.reverse()
            while batch:
                yield batch.pop()
        if at >= 0 and not self.header.recording:
            raise damaged(self.path, "it is cut short")
        if at >= 0:  # a worker writes each step before it returns, and is often killed when idle
            self.finished = self.header.worker and at == self.size

    def _entries(
        self, file: BinaryIO, frame: frames.Frame, message: Any, named: _Named
    ) -> list[Entry]:
        moment = Moment(message.moment.time_ns, message.moment.joint, message.moment.local)
        if (missed := message.missed).why in list(Why):
            why = Why(missed.why)
            return [(moment, Missed(missed.function, missed.step, missed.call, why, missed.detail))]
        if message.HasField("part"):
            return [(moment, self._part(file, message.part, frame.payload, named))]
        stored, kinds, at = message.batch.entries, message.batch.kinds, frame.payload.offset
        if not stored or len(stored) % (8 * _BATCH_FIELDS):
            raise damaged(self.path, "a frame makes no sense")
        entries: list[Entry] = []
        rows = np.frombuffer(stored, "<u8").reshape(-1, _BATCH_FIELDS).tolist()
        for kind, step, call, joint, local, size, crc in rows:
            if kind >= len(kinds) or at + size > frame.end:
                raise damaged(self.path, "a frame makes no sense")
            kinds[kind].step, kinds[kind].call = step, call
            part = self._part(file, kinds[kind], frames.Payload(at, size, crc), named)
            entries.append((Moment(moment.time_ns, joint, bool(local)), part))
            at += size
        return entries

    def _part(self, file: BinaryIO, part: Any, payload: frames.Payload, named: _Named) -> Part:
        known = part.table < len(named.tables) and part.function <= len(named.functions)
        if not known:
            raise damaged(self.path, "a frame makes no sense")
        if max(part.step, part.call) >= 2**63:
            raise damaged(self.path, "a step's number makes no sense")
        table = self._table(file, named.tables[part.table])
        source: Any = partial(_read_log_later, self._absolute, table, payload)
        if not self._lazy:
            source = partial(np.asarray, _read_log(file, self.path, table, payload))
        return Part(
            table,
            source,
            spans=[Span(s.name, s.start_ns, s.duration_ns) for s in part.spans],
            plain=_plain(part.plain, self.path, table),
            function=self._function(file, named.functions[part.function - 1])
            if part.function
            else None,
            **{name: getattr(part, name) for name in _PART_FIELDS},
        )

    def _table(self, file: BinaryIO, offset: int) -> SiteTable:
        if offset not in self._made:
            encoded = self._parsed(self._frame_at(file, offset)).table
            digest = hashlib.sha256(encoded).digest()
            table = _decoded.get(digest) or site_codec.decode(encoded)
            self._made[offset] = _decoded[digest] = table
        return self._made[offset]

    def _function(self, file: BinaryIO, offset: int) -> Function:
        if offset not in self._made:
            stored = self._parsed(self._frame_at(file, offset)).function
            self._made[offset] = Function(*(getattr(stored, name) for name in Function._fields))
        return self._made[offset]

    def _frame_at(self, file: BinaryIO, offset: int) -> frames.Frame:
        if frame := next(frames.read(file, self.path, offset, self.size), None):
            return frame
        raise damaged(self.path, "its index makes no sense")

    def _parsed(self, frame: frames.Frame) -> Any:
        try:
            return _PB.Frame.FromString(frame.message)
        except DecodeError as error:
            raise damaged(self.path, str(error)) from None


def _has(item: Part | Missed, kind: str) -> bool:
    return isinstance(item, Part) and bool(getattr(item.columns, f"{kind}_count").any())


def _plain(stored: Sequence[bytes], path: Path, table: SiteTable) -> log.Words | None:
    if not stored:
        return None
    if len(stored[0]) != 4 * len(table.results) * table.rows.words:
        raise damaged(path, "its plain results do not fit its program")
    return np.frombuffer(stored[0], "<u4").reshape(-1, table.rows.words)


def _read_log_later(path: Path, table: SiteTable, payload: frames.Payload) -> log.Words:
    with open(path, "rb") as file:
        return _read_log(file, path, table, payload)


def _read_log(file: Any, path: Path, table: SiteTable, payload: frames.Payload) -> log.Words:
    offset, size, crc = payload
    data = np.zeros(size, np.uint8)
    file.seek(offset)
    file.readinto(data)
    if zlib.crc32(data.data) != crc or size % (4 * table.rows.words) or not size:
        raise damaged(path, f"the log at byte {offset} fails its CRC")
    words = data.view("<u4").reshape(-1, table.rows.words)
    if len(words) < log.HEAD + min(int(words[0, log.CURSOR]), table.capacity):
        raise damaged(path, f"the log at byte {offset} lacks rows")
    return words
