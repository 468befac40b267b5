"""A site table as compressed protobuf: the form embedded in modules and stored in traces."""

from __future__ import annotations

import base64
import zlib
from collections.abc import Hashable, Iterable, Sequence
from itertools import chain
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from hlosum.errors import InputError, LimitError, later_version
from hlosum.formats import limits, protos
from hlosum.formats.sites import NONE, Capture, Kind, Origin, Site, SiteTable, Skip, Traits
from hlosum.formats.stored_sites import StoredOrigins, StoredSites

VERSION = 2

_PB = protos.messages(
    "hlosum.sites",
    {
        "Ints": "repeated int64 values = 1",
        "Capture": "int64 site = 1; int64 word = 2; int32 stored_bits = 3;"
        "repeated int32 minor_to_major = 4",
        "Traits": "bool calls_python = 1; repeated Ints axes = 2; string narrow_dtype = 3;"
        "uint32 narrow_op = 4",
        "SiteTable": "uint32 version = 1; string name = 2; string level = 3;"
        "repeated sint64 results = 4; uint64 capacity = 5; bool exact = 6; string fingerprint = 7;"
        "string schedule = 8; string options = 9; string algorithm = 10;"
        "repeated Capture captures = 11; uint64 capture_rows = 12; repeated string strings = 13;"
        "repeated Ints shapes = 14; repeated Ints fusions = 15; repeated bytes rows = 16;"
        "bytes origins = 17; bytes sites = 18; bytes operands = 19;"
        "repeated string skips = 20; repeated Traits traits = 21",
    },
)
_SCALARS = (
    *("name", "level", "capacity", "exact", "fingerprint"),
    *("schedule", "options", "algorithm", "capture_rows"),
)


def encode(table: SiteTable) -> bytes:
    strings: dict[str, int] = {}
    origins: dict[Origin, int] = {}
    shapes: dict[tuple[int, ...], int] = {}
    fusions: dict[tuple[Origin, ...], int] = {}
    rows: dict[bytes, int] = {}
    pools: dict[str, Any] = {"origin": origins, "shape": shapes, "fused": fusions, "known": rows}
    pools |= {"replicas": shapes} | dict.fromkeys(("dtype", "attributes"), strings)
    skips: dict[Skip, int] = {}
    traits: dict[Traits, int] = {}
    pools |= {"skip": skips, "traits": traits}
    columns: dict[str, Any] = _transpose(Site._fields, table.sites)
    operands = list(chain.from_iterable(columns["operands"]))
    columns["operands"] = list(map(len, columns["operands"]))
    columns |= {name: _intern(pool, columns[name]) for name, pool in pools.items()}
    fused = [_PB.Ints(values=_intern(origins, fusion)) for fusion in fusions]
    origin_columns = [
        column if name == "line" else _intern(strings, column)
        for name, column in _transpose(Origin._fields, origins).items()
    ]
    message = _PB.SiteTable(
        version=VERSION,
        **{name: getattr(table, name) for name in _SCALARS},
        results=table.results,
        captures=[_PB.Capture(**capture._asdict()) for capture in table.captures],
        strings=[text.encode(errors="replace") for text in strings],
        shapes=[_PB.Ints(values=shape) for shape in shapes],
        fusions=fused,
        rows=list(rows),
        skips=[skip.name for skip in skips],
        traits=[
            each._asdict() | {"axes": [{"values": axes} for axes in each.axes]} for each in traits
        ],
        origins=np.array(origin_columns, "<i4").tobytes(),
        sites=np.array(list(columns.values()), "<i4").tobytes(),
        operands=np.array(operands, "<i4").tobytes(),
    )
    return zlib.compress(message.SerializeToString(), 1)


def decode(data: bytes) -> SiteTable:
    try:
        inflater = zlib.decompressobj()
        raw = inflater.decompress(data, limits.FILE_BYTES)
        if inflater.unconsumed_tail:
            raise LimitError(f"the site table is over the limit of {limits.FILE_BYTES} bytes")
        if not inflater.eof:
            raise InputError("the site table is cut short")
        message = _PB.SiteTable.FromString(raw)
        if message.version > VERSION:
            raise later_version("the site table", message.version, VERSION)
        if not message.version:
            raise ValueError("it has no version")
        return _from_message(message)
    except InputError:
        raise
    except (zlib.error, DecodeError, ValueError, LookupError) as error:
        raise InputError(f"the site table is damaged ({error})") from None


def to_text(table: SiteTable) -> str:
    return base64.b64encode(encode(table)).decode()


def from_text(text: str) -> SiteTable:
    try:
        data = base64.b64decode(text, validate=True)
    except ValueError as error:
        raise InputError(f"the site table is damaged ({error})") from None
    return decode(data)


def _transpose(fields: Sequence[str], items: Iterable[tuple[Any, ...]]) -> dict[str, Any]:
    return dict(zip(fields, list(zip(*items, strict=True)) or [()] * len(fields), strict=True))


def _intern[T: Hashable](pool: dict[T, int], values: Iterable[T]) -> list[int]:
    return [pool.setdefault(value, len(pool)) for value in values]


def _from_message(message: Any) -> SiteTable:
    if len(message.sites) > 4 * len(Site._fields) * limits.SITES:
        raise LimitError(f"the site table is over the limit of {limits.SITES} sites")
    strings, shapes = tuple(message.strings), [tuple(shape.values) for shape in message.shapes]
    origins = StoredOrigins(_columns(message.origins, Origin._fields), strings)
    pools: dict[str, Any] = {
        "kind": list(Kind),
        "origin": origins,
        "fused": [tuple(origins[i] for i in fusion.values) for fusion in message.fusions],
        "known": list(message.rows),
        **dict.fromkeys(("shape", "replicas"), shapes),
        **dict.fromkeys(("dtype", "attributes"), strings),
        **dict.fromkeys(("per_device", "conditional", "collective"), (False, True)),
    }
    edges = np.frombuffer(message.operands, "<i4")
    columns, own = _READERS[message.version](message)
    sites = StoredSites(columns, pools | own, edges)
    table = SiteTable(
        sites=sites,
        results=tuple(message.results),
        captures=tuple(
            Capture(c.site, c.word, c.stored_bits, tuple(c.minor_to_major))
            for c in message.captures
        ),
        **{name: getattr(message, name) for name in _SCALARS},
    )
    sites.check(table.rows, measured=table.measured)
    if not all(NONE <= result < len(sites) for result in table.results):
        raise ValueError("a result is not a site")
    return table


def _read_version_2(message: Any) -> tuple[Any, dict[str, Any]]:
    """The sites' columns, and the pools that differ between versions."""
    traits = [
        Traits(
            each.calls_python,
            tuple(tuple(x.values) for x in each.axes),
            each.narrow_dtype,
            each.narrow_op,
        )
        for each in message.traits
    ]
    pools = {"skip": [Skip[name] for name in message.skips], "traits": traits}
    return _columns(message.sites, Site._fields), pools


def _read_version_1(message: Any) -> tuple[Any, dict[str, Any]]:
    """It has a sentence for each skip, and no column of traits."""
    columns = _columns(message.sites, Site._fields[:-1])
    calls_python = np.array(["callback" in text for text in message.strings], np.int32)
    traits = calls_python[columns[Site._fields.index("attributes")]]
    skips = [_VERSION_1_SKIPS.get(text, Skip.NOT_ENTERED) for text in message.strings]
    return np.vstack([columns, traits]), {"skip": skips, "traits": [Traits(), Traits(True)]}


_READERS = {1: _read_version_1, 2: _read_version_2}
_VERSION_1_SKIPS = {
    "": Skip.NOT,
    "left out by a filter": Skip.FILTERED,
    "handed on unchanged by control flow": Skip.HANDED_ON,
    "a small update of a large array in a loop: the array is recorded after the loop": (
        Skip.UPDATED_IN_PLACE
    ),
    "uninitialised memory": Skip.UNINITIALISED,
    "a library call's scratch or unused result": Skip.UNUSED,
    "not an array of known shape and dtype": Skip.NOT_AN_ARRAY,
    "in host memory": Skip.ON_HOST,
    "in flight: its result is recorded when it is done": Skip.IN_FLIGHT,
    "XLA compiled this loop or call into one kernel: its results are recorded": Skip.ONE_KERNEL,
    "the kernel may overwrite this input in place": Skip.MAY_BE_OVERWRITTEN,
    "XLA does not read an input that the thunk overwrites": Skip.UNREAD_BY_XLA,
}


def _columns(data: bytes, fields: Sequence[str]) -> Any:
    return np.frombuffer(data, "<i4").reshape(len(fields), -1)
