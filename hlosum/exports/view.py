"""What an export shows: a trace's records, each with its comparison and its mark if it has one."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hlosum.analysis.diff.pairs import BITS, Pairs
from hlosum.analysis.diff.traces import diff
from hlosum.analysis.executions import as_trace
from hlosum.analysis.nan.search import nan_origin
from hlosum.analysis.report import Report
from hlosum.errors import InputError
from hlosum.formats.files import StrPath
from hlosum.traces.columns import Columns, Ints
from hlosum.traces.flow import Flow
from hlosum.traces.part import Part
from hlosum.traces.record import Record, record_at
from hlosum.traces.rows import Rows
from hlosum.traces.trace import Trace

STATUSES = ("same", "differs", "unmatched", "close")
"""`close` is within the tolerance, or alike by statistics where bits cannot be compared."""
SAME, DIFFERS, UNMATCHED, CLOSE = range(4)

Arrays = dict[str, NDArray[Any]]


class Piece(NamedTuple):
    """The records that one part adds to the trace."""

    part: Part
    positions: Ints
    """In `part.columns`."""
    chosen: Columns
    beside: Arrays
    """For each, its `mark`; and in a diff its `status`, its `error` and the `other` checksum."""


@dataclass(eq=False)
class View:
    trace: Trace
    report: Report | None = None
    other: Trace | None = None
    """The trace that it was compared with."""

    @classmethod
    def of(cls, subject: Trace | Report | StrPath, against: Trace | StrPath | None = None) -> View:
        if isinstance(subject, Report):
            if against is not None:
                raise InputError("a report is a comparison already: leave out `against`")
            if subject.a is None:
                return cls(Trace([], {}), subject)
            report = subject
        elif against is not None:
            report = diff(subject, against)
        else:
            trace = as_trace(subject)
            measured = trace.parts and all(table.measured for table in trace.tables)
            return cls(trace, nan_origin(trace) if measured else None)
        assert report.a is not None
        if report.b and report.causes and report.causes[0].in_b:  # only b has the culprit
            return cls(report.b, report, report.a)
        return cls(report.a, report, report.b)

    @property
    def is_diff(self) -> bool:
        return self.other is not None

    @property
    def _is_b(self) -> bool:
        return self.report is not None and self.report.b is self.trace is not self.report.a

    def marked(self) -> list[tuple[str, Record, str]]:
        """A label, a record and its function. The culprit is first."""
        causes = self.report.causes if self.report else []
        marks = [
            ("root cause" if n else "culprit", cause.record, cause.function)
            for n, cause in enumerate(causes)
            if cause.in_b == self._is_b
        ]
        if causes and causes[0].chain:
            links = causes[0].chain
            marks += [("NaN" if r.nan_count else "inf", r, causes[0].function) for r in links]
        if self.report and (jump := self.report.jump) and not self._is_b:
            marks.append(("first jump", jump.record, jump.function))
        return marks

    def pieces(self) -> Iterator[Piece]:
        """One part is in memory at a time."""
        pairs = self.report.all_pairs() if self.report else iter(())
        waiting: dict[Part, Arrays] = {}
        marks = self.marked()
        for part, chosen in self.trace.records.by_part("Exporting"):
            index = np.arange(len(chosen))
            if len(chosen) < len(part.columns):
                index = np.flatnonzero(part.table.column("per_device")[part.columns.site])
            beside = {"mark": _labels(part, marks)}
            if self.is_diff:
                while part not in waiting and (found := next(pairs, None)) is not None:
                    waiting[found.part_b if self._is_b else found.part_a] = self._compared(found)
                beside |= waiting.pop(part) if part in waiting else _unmatched(len(part.columns))
            yield Piece(part, index, chosen, {name: each[index] for name, each in beside.items()})

    def rows(self, piece: Piece) -> Iterator[Rows]:
        """In chunks, with the columns of `Piece.beside`, and `index`."""
        beside = piece.beside | {"index": piece.positions}
        for begin in range(0, len(piece.positions), Rows.CHUNK):
            chunk = slice(begin, begin + Rows.CHUNK)
            rows = Rows.of(self.trace.tables, piece.part, piece.chosen.take(chunk))
            yield rows.having(**{name: each[chunk] for name, each in beside.items()})

    def _compared(self, pairs: Pairs) -> Arrays:
        columns, at, other = (pairs.columns_a, pairs.index_a, pairs.b)
        if self._is_b:
            columns, at, other = (pairs.columns_b, pairs.index_b, pairs.a)
        arrays = _unmatched(len(columns))
        equal = (pairs.how == BITS) & ~pairs.unequal
        arrays["status"][at] = np.where(pairs.differs, DIFFERS, np.where(equal, SAME, CLOSE))
        arrays["error"][at], arrays["other"][at] = pairs.error, other.checksum
        return arrays


def _unmatched(count: int) -> Arrays:
    return {
        "status": np.full(count, UNMATCHED, np.uint8),
        "error": np.full(count, np.nan),
        "other": np.zeros(count, np.uint64),
    }


def _labels(part: Part, marks: list[tuple[str, Record, str]]) -> NDArray[Any]:
    labels, flow = np.full(len(part.columns), "", object), Flow(part.columns)
    for label, record, function in reversed(marks):
        if (
            (record.step, record.device) in ((part.step, None), (part.step, part.device))
            and function in ("", part.table.name)
            and record.site < len(part.table.sites)
            and (node := flow.at(record.site, record.iteration))
            and (index := flow.index(node)) is not None
            and record_at(part, index).checksum == record.checksum
        ):
            labels[index] = label
    return labels
