"""A trace: records, sites and provenance."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import NDArray

from hlosum.errors import InputError
from hlosum.formats.files import StrPath
from hlosum.formats.sites import Kind, SiteTable, Skip
from hlosum.traces import rows, storage
from hlosum.traces.missed import Missed
from hlosum.traces.part import Part
from hlosum.traces.record import Records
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
        total = 0
        for part in self.parts:
            total += part.lost
            if len(self.parts) > 1:
                part.release()
        return total

    @property
    def complete(self) -> bool:
        """False when records were lost."""
        return self.finished and not self.lost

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
        storage.save(path, self.parts, self.provenance, self.finished)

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
        return str(import_module("hlosum.exports.notebook").trace_html(self))

    def __repr__(self) -> str:
        names = ", ".join(dict.fromkeys(f"{t.name} at {t.level} level" for t in self.tables))
        state = "" if self.complete else ", incomplete"
        return f"<Trace of {names or 'nothing'}: {len(self.records)} records{state}>"


def load(path: StrPath) -> Trace:
    """Read a `.hsum` file, a folder that `hlosum record` wrote, or XLA's checksum logs: an
    `xla_dump_to` folder, or one log in it."""
    if xla_log.holds_logs(Path(path)):
        return Trace(*xla_log.read(Path(path)))
    parts, provenance, finished = storage.read(path)
    return Trace(parts, provenance, finished=finished)
