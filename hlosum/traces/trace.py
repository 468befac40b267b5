"""A trace: records, sites and provenance."""

from __future__ import annotations

__lazy_modules__ = ["hlosum.traces.display.notebook"]

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import NDArray

from hlosum import progress
from hlosum.errors import InputError
from hlosum.formats.files import StrPath
from hlosum.formats.sites import Kind, SiteTable, Skip
from hlosum.traces import folders, order, rows, storage
from hlosum.traces.display.notebook import trace_html
from hlosum.traces.missed import Missed
from hlosum.traces.part import Part
from hlosum.traces.record import Records
from hlosum.traces.selection import Selection
from hlosum.traces.tally import Tally
from hlosum.traces.xla import logs as xla_log


class Skipped(NamedTuple):
    """A value that has no records, and why."""

    site: int
    op: str
    file: str | None
    line: int | None
    reason: str


class Trace:
    """What one run logged. Nothing is fetched from the device or decoded until it is asked for."""

    def __init__(
        self,
        parts: Sequence[Part],
        provenance: Mapping[str, str],
        *,
        finished: bool = True,
        missed: Sequence[Missed] = (),
    ) -> None:
        self.missed = missed
        """The calls that a recording was asked for, and lacks."""
        self.parts = parts
        """In order of execution, then of device."""
        self.provenance = provenance
        self.finished = finished
        """False for a recording that is still running, or was cut off after its last step."""

    @cached_property
    def records(self) -> Records:
        return Records(self.parts)

    @cached_property
    def tables(self) -> list[SiteTable]:
        """The site table of each program that ran."""
        return list(dict.fromkeys(part.table for part in self.parts))

    @cached_property
    def lost(self) -> int:
        """How many rows did not fit in their logs."""
        return sum(part.lost for part in self.each_part())

    @property
    def watched(self) -> bool:
        """Whether `watch` wrote it."""
        return any(table.watched for table in self.tables)

    @property
    def complete(self) -> bool:
        """False when records were lost, or calls were missed."""
        return self.finished and not self.missed and not self.lost

    @cached_property
    def selection(self) -> Selection:
        """Which calls a recording was asked for."""
        stored = self.provenance.get("selection")
        return Selection.from_json(stored) if stored else Selection()

    @cached_property
    def tally(self) -> Tally[Part]:
        tally, previous = Tally[Part](), None
        for part in self.each_part("Reading"):
            tally.add(part, part, leading=part.call != previous)
            previous = part.call
        for missed in self.missed:
            tally.add_missed(missed)
        for kind, first in tally.first_non_finite.items():
            execution = [part for part in self.parts if part.call == first.call]
            tally.first_non_finite[kind] = order.first_non_finite(execution, kind)
        return tally

    def each_part(self, title: str = "") -> Iterator[Part]:
        """One part in memory at a time. With a `title`, a long pass has a progress bar."""
        for part in progress.shown(self.parts, title) if title else self.parts:
            yield part
            if len(self.parts) > 1:
                part.release()

    @cached_property
    def skipped(self) -> list[Skipped]:
        return [
            Skipped(i, s.origin.op, s.origin.file or None, s.origin.line or None, s.skip)
            for table in self.tables
            for i, s in enumerate(table.sites)
            if s.skip not in (Skip.NOT, Skip.HANDED_ON) and not s.is_marker and s.kind != Kind.CARRY
        ]

    def save(self, path: StrPath) -> None:
        """Write a `.hsum` file. If that fails, a file already at `path` stays as it was."""
        storage.save(path, self.parts, self.provenance, self.finished, self.missed)

    def to_numpy(self) -> dict[str, NDArray[Any]]:
        """The records as columns: `function`, and the main fields of a `Record`.

        Where a record has `None`, `device` and `line` are -1, and `min` and `max` NaN. What the
        trace does not hold at all, such as ranges in a dump of XLA's, has no column.
        """
        return rows.to_numpy(self.tables, self.records.by_part())

    def to_pandas(self) -> Any:
        """`to_numpy()` as a data frame, with missing values in place of -1."""
        try:
            import pandas
        except ImportError:
            raise InputError("a data frame needs pip install pandas; or use to_numpy()") from None
        frame = pandas.DataFrame(self.to_numpy())
        for name in {"device", "line"} & set(frame):
            frame[name] = frame[name].astype("Int64").mask(frame[name] < 0)
        return frame

    def _repr_html_(self) -> str:
        return trace_html(self)

    def __repr__(self) -> str:
        names = ", ".join(dict.fromkeys(f"{t.name} at {t.level} level" for t in self.tables))
        state = "" if self.complete else ", incomplete"
        return f"<Trace of {names or 'nothing'}: {len(self.records)} records{state}>"


def load(path: StrPath) -> Trace:
    """Read a `.hsum` file, a folder that `hlosum record` wrote, or XLA's checksum logs: an
    `xla_dump_to` folder, or one log in it."""
    if xla_log.holds_logs(Path(path)):
        return Trace(*xla_log.read(Path(path)))
    return _whole(folders.Run(path))


def _whole(run: folders.Run) -> Trace:
    items = list(run.items())
    parts = [item for item in items if isinstance(item, Part)]
    missed = [item for item in items if isinstance(item, Missed)]
    return Trace(parts, run.provenance, finished=run.finished, missed=missed)


class _Skimmed(Trace):
    """A recording of which only the index has been read. `each_part` streams from the disk."""

    def __init__(self, run: folders.Run) -> None:
        self._run, self.provenance = run, run.provenance
        self.tally, self.tables = run.skim()
        self.finished, self.lost = run.finished, self.tally.lost

    def __getattr__(self, name: str) -> Any:
        if name not in ("parts", "missed"):
            raise AttributeError(name)
        whole = _whole(self._run)
        self.parts, self.missed = whole.parts, whole.missed
        return getattr(self, name)

    def each_part(self, title: str = "") -> Iterator[Part]:
        return (item for item in self._run.items() if isinstance(item, Part))


def skim(path: StrPath) -> Trace:
    """Like `load`, but in time and memory that do not depend on a recording's length."""
    if xla_log.holds_logs(Path(path)):
        return load(path)
    run = folders.Run(path)
    return _Skimmed(run) if run.is_recording else _whole(run)
