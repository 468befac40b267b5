"""Decoding one log into columns, without a Python step per record."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hlosum.errors import InputError
from hlosum.formats import dtypes, log, mixer, reference
from hlosum.formats.sites import NONE, Kind, SiteTable

Ints = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class Frames:
    """The trips that ran, in order. Frame 0 is the program outside its loops.

    A loop of `n` trips has `n + 1` frames: in the last, only its condition runs.
    """

    loop: Ints
    parent: Ints
    trip: Ints

    def iteration(self, frame: int) -> tuple[int, ...]:
        trips = []
        while frame:
            trips.append(int(self.trip[frame]))
            frame = int(self.parent[frame])
        return tuple(reversed(trips))

    @cached_property
    def iterations(self) -> Ints:
        """A row for each frame: its trips, outermost first, padded with `NONE`."""
        inner_first, frame = [], np.arange(len(self.trip))
        while frame.any():
            inner_first.append(np.where(frame > 0, self.trip[frame], NONE))
            frame = self.parent[frame]
        trips = np.array(inner_first, np.int64).reshape(-1, len(frame)).T
        source = (trips != NONE).sum(axis=1, keepdims=True) - 1 - np.arange(trips.shape[1])
        return np.where(source >= 0, np.take_along_axis(trips, np.maximum(source, 0), 1), NONE)


@dataclass(frozen=True, eq=False)
class Columns:
    """The records of one log, in program order."""

    table: SiteTable
    frames: Frames
    site: Ints
    frame: Ints
    _logged: log.Words
    _known: log.Words
    _row: Ints
    """An index into `_logged`, or where negative, into `_known` from its end."""

    def __len__(self) -> int:
        return len(self.site)

    def take(self, index: Any) -> Columns:
        """The records at a slice, an index array or a mask."""
        site, frame, row = self.site[index], self.frame[index], self._row[index]
        return Columns(self.table, self.frames, site, frame, self._logged, self._known, row)

    @cached_property
    def checksum(self) -> NDArray[np.uint64]:
        return self._field(log.CHECKSUM)

    @cached_property
    def nan_count(self) -> Ints:
        return self._field(log.NAN).view(np.int64)

    @cached_property
    def inf_count(self) -> Ints:
        return self._field(log.INF).view(np.int64)

    @cached_property
    def zero_count(self) -> Ints:
        return self._field(log.ZERO).view(np.int64)

    @cached_property
    def min(self) -> NDArray[np.float64]:
        """NaN where no element is finite. Integers past 2**53 are rounded; a `Record`'s are not."""
        return self.extreme(log.MIN_KEY, np.float64)

    @cached_property
    def max(self) -> NDArray[np.float64]:
        return self.extreme(log.MAX_KEY, np.float64)

    @cached_property
    def sketch(self) -> NDArray[np.float32]:
        """Weighted sums of the elements, from which the distance of two values is estimated."""
        return self._gather(self.table.rows.sketch.of)

    @cached_property
    def size(self) -> Ints:
        return self.table.column("size")[self.site]

    @cached_property
    def dtype(self) -> Ints:
        """Positions in `dtypes.ALL`."""
        return self.table.column("dtype_number")[self.site]

    @cached_property
    def largest(self) -> NDArray[np.float64]:
        """The largest finite magnitude, or 0."""
        return np.nan_to_num(np.maximum(abs(self.min), abs(self.max)))

    @cached_property
    def set_aside(self) -> NDArray[np.uint32]:
        """A checksum of the elements that the sketch leaves out. Version 1 has none."""
        return self._gather(log.SET_ASIDE.of)[:, 0]

    @cached_property
    def rms(self) -> NDArray[np.float64]:
        """Of the finite elements. NaN where there are none, or the row does not tell."""
        if log.SUM_OF_SQUARES not in self.table.rows.fields:
            return np.full(len(self), np.nan)
        squares = self._gather(log.SUM_OF_SQUARES.of)[:, 0]
        fits = (self.largest == 0) | ((self.largest > 1e-150) & np.isfinite(squares))
        with np.errstate(all="ignore"):
            rms = np.sqrt(squares / (self.size - self.nan_count - self.inf_count))
        return np.where(fits & np.isfinite(rms), rms, np.nan)

    @property
    def rows(self) -> log.Words:
        return self._gather(np.asarray)

    def extreme(self, word: int, result: Any) -> NDArray[Any]:
        """The minimum or the maximum, as `result`: float64, or `object` for exact numbers."""
        keys = ~self._field(word) if word == log.MIN_KEY else self._field(word)
        values = np.full(len(self), None if result is object else np.nan, result)
        if not self.table.measured:
            return values
        finite = self.size > self.nan_count + self.inf_count
        for i in np.flatnonzero(np.bincount(self.dtype)).tolist():
            dtype, chosen = dtypes.ALL[i].part, finite & (self.dtype == i)
            codes = mixer.code_of_key(reference.NUMPY, dtype, keys[chosen] & dtype.mask)
            exact = np.float64 if dtype.is_float else np.int64 if dtype.signed else np.uint64
            values[chosen] = numbers = reference.numbers(codes, dtype).astype(exact)
            if not np.isfinite(numbers).all():
                raise InputError("the log has a range that is not finite: it is damaged")
        return values

    def _field(self, word: int) -> NDArray[np.uint64]:
        return self._gather(lambda rows: log.field(rows, word))

    def _gather(self, pick: Any) -> NDArray[Any]:
        values = pick(self._logged)[np.maximum(self._row, 0)]
        known = np.flatnonzero(self._row < 0)
        values[known] = pick(self._known)[self._row[known]]
        return np.asarray(values)


def of_rows(table: SiteTable, sites: Sequence[int] | Ints, rows: log.Words) -> Columns:
    """Records that come from no log: one row for each of `sites`, which are outside any loop."""
    frames = Frames(*np.array([[NONE], [0], [0]]))
    site, frame = np.array(sites, np.int64), np.zeros(len(sites), np.int64)
    return Columns(table, frames, site, frame, rows, rows[:0], np.arange(len(sites)))


def decode(table: SiteTable, rows: log.Words) -> Columns:
    """Decode the rows that a log kept, without its header."""
    site = rows[:, log.TAG].astype(np.int64) - 1
    kind, follows = table.column("kind"), table.column("follows")
    marks = (kind == Kind.ENTER) | (kind == Kind.NEXT)
    logs = marks | ((table.column("has_records") > 0) & (follows == NONE))
    if len(site) and not (0 <= site.min() <= site.max() < len(kind) and logs[site].all()):
        raise InputError("the log has rows of unknown sites: it is damaged, or of another module")
    is_marker = marks[site]
    frames, frame = _frames(table, site, is_marker)
    row = np.arange(len(site))

    followers = np.flatnonzero((follows != NONE) & (table.column("has_records") > 0))
    followers = followers[np.argsort(follows[followers], kind="stable")]
    known = [table.sites[i].known for i in followers.tolist()]
    if known:
        count = np.bincount(follows[followers], minlength=len(kind))
        row = np.repeat(row, 1 + count[site])
        rank = np.arange(len(row)) - np.repeat(np.cumsum(1 + count[site]), 1 + count[site])
        rank += count[site][row]  # -1 for the row itself, then 0, 1, ... for its followers
        extra = np.flatnonzero(rank >= 0)
        follower = (np.cumsum(count) - count)[site[row[extra]]] + rank[extra]
        # Between two markers the ids only rise, which restores program order.
        stretch, site, frame = np.cumsum(is_marker)[row], site[row], frame[row]
        site[extra] = followers[follower]
        is_known = np.array(list(map(bool, known)))[follower]
        row[extra[is_known]] = follower[is_known] - len(known)
        order = np.argsort(stretch * len(kind) + site, kind="stable")
        site, frame, row = site[order], frame[order], row[order]
    words = table.rows.words
    known_rows = np.frombuffer(b"".join(k or bytes(4 * words) for k in known), np.uint32)
    columns = Columns(table, frames, site, frame, rows, known_rows.reshape(-1, words), row)
    return columns.take(~marks[site])


def _frames(table: SiteTable, site: Ints, is_marker: NDArray[np.bool_]) -> tuple[Frames, Ints]:
    """Each marker row opens a frame, and a row lies in the latest frame of its depth."""
    enters = table.column("kind") == Kind.ENTER
    loop_of = np.where(enters, np.arange(len(enters)), table.column("loop"))
    at = np.flatnonzero(is_marker)
    loop = np.concatenate([[NONE], loop_of[site[at]]])
    parent, trip = np.zeros_like(loop), np.zeros_like(loop)
    frame = np.zeros(len(site), np.int64)
    depth = (table.depth + enters)[site]
    latest_outer = frame.copy()
    for level in range(1, int(depth.max(initial=0)) + 1):
        opened = np.flatnonzero(depth[at] == level)
        rank = np.arange(len(opened))
        trip[opened + 1] = rank - np.maximum.accumulate(rank * enters[site[at[opened]]])
        parent[opened + 1] = latest_outer[at[opened]]
        latest_outer = np.zeros_like(frame)
        latest_outer[at[opened]] = opened + 1
        np.maximum.accumulate(latest_outer, out=latest_outer)
        np.copyto(frame, latest_outer, where=depth == level)
    if (loop[frame] != loop_of[site]).any():
        raise InputError("the log has rows outside their loops: it is damaged")
    return Frames(loop, parent, trip), frame
