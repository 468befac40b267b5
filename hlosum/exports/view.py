"""What an export shows: a trace's records, each with its comparison and its mark if it has one."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hlosum.analysis.diff.traces import diff
from hlosum.analysis.executions import as_trace
from hlosum.analysis.links import UNMATCHED
from hlosum.analysis.report import Report
from hlosum.analysis.training.watched import find_saved_nan
from hlosum.errors import InputError
from hlosum.exports.marks import found_in, marks_of
from hlosum.formats.files import StrPath
from hlosum.traces.columns import Columns, Ints
from hlosum.traces.part import Part
from hlosum.traces.rows import Rows
from hlosum.traces.trace import Trace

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
    a: Trace
    b: Trace | None = None
    report: Report | None = None

    @classmethod
    def of(cls, subject: Trace | Report | StrPath, against: Trace | StrPath | None = None) -> View:
        if isinstance(subject, Report):
            if against is not None:
                raise InputError("a report is a comparison already: leave out `against`")
            report = subject.in_full(subject) if subject.in_full else subject
        elif against is not None:
            report = replace(diff(subject, against), sides=(_name(subject), _name(against)))
        else:
            trace = as_trace(subject)
            measured = trace.parts and all(table.measured for table in trace.tables)
            given = subject if trace.watched else trace  # with its incidents
            return cls(trace, None, find_saved_nan(given) if measured else None)
        return cls(report.a or Trace([], {}), report.b, report)

    @property
    def is_diff(self) -> bool:
        return self.b is not None

    @property
    def trace(self) -> Trace:
        """For a format that holds one run: the first, unless only the second has the culprit."""
        return self.b if self.b and self._is_b else self.a

    @property
    def _is_b(self) -> bool:
        return bool(self.report and self.report.causes and self.report.causes[0].in_b)

    def pieces(self) -> Iterator[Piece]:
        """Of `trace`. One part is in memory at a time."""
        marks = marks_of(self.report)
        for part, chosen in self.trace.records.by_part("Exporting"):
            index = np.arange(len(chosen))
            if len(chosen) < len(part.columns):
                index = np.flatnonzero(part.table.column("per_device")[part.columns.site])
            beside = {"mark": np.full(len(part.columns), "", object)}
            for mark, at in found_in(part, reversed(marks), in_b=self._is_b):
                beside["mark"][at] = mark.label
            beside |= self._compared(part) if self.is_diff else {}
            yield Piece(part, index, chosen, {name: each[index] for name, each in beside.items()})

    def rows(self, piece: Piece) -> Iterator[Rows]:
        """In chunks, with the columns of `Piece.beside`, and `index`."""
        beside = piece.beside | {"index": piece.positions}
        for begin in range(0, len(piece.positions), Rows.CHUNK):
            chunk = slice(begin, begin + Rows.CHUNK)
            rows = Rows.of(self.trace.tables, piece.part, piece.chosen.take(chunk))
            yield rows.having(**{name: each[chunk] for name, each in beside.items()})

    def _compared(self, part: Part) -> Arrays:
        count = len(part.columns)
        status, error = np.full(count, UNMATCHED, np.uint8), np.full(count, np.nan)
        checksum = np.zeros(count, np.uint64)
        if self.report and self.report.links and (links := self.report.links(part)):
            at, other, theirs = links.index_a, links.b, links.index_b
            if self._is_b:
                at, other, theirs = links.index_b, links.a, links.index_a
            status[at], error[at] = links.status, links.error
            checksum[at] = other.columns.checksum[theirs]
            other.release()
        return {"status": status, "error": error, "other": checksum}


def _name(given: Trace | StrPath) -> str:
    return "" if isinstance(given, Trace) else os.fspath(given)
