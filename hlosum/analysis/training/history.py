"""A function's records as series: a row for each step, and a column for each value."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hlosum import progress
from hlosum.analysis import executions
from hlosum.analysis.executions import Execution
from hlosum.analysis.pairing.counterparts import function_of
from hlosum.errors import InputError, LimitError
from hlosum.formats import dtypes, limits, log
from hlosum.formats.sites import NONE, Kind, Site, SiteTable
from hlosum.traces import columns
from hlosum.traces.columns import Ints
from hlosum.traces.function import Function
from hlosum.traces.record import Record, make_records
from hlosum.traces.trace import Trace

Floats = NDArray[np.floating[Any]]
Mask = NDArray[np.bool_]

_CHUNK_ROWS, _CELL_BYTES = 2**15, 48
_IS_FLOAT = np.array([dtype.is_float for dtype in dtypes.ALL])


def histories(trace: Trace) -> Iterator[History]:
    """One for each function, in the order of their first calls. Each is read when asked for."""
    by_function: dict[Function, list[Execution]] = defaultdict(list)
    for execution in executions.executions(trace):
        by_function[function_of(execution)].append(execution)
    return (History(function, ran) for function, ran in by_function.items())


class Values:
    """A column for each value of one function. It keeps its column if the function is compiled
    again, as for a shorter batch, as long as its op, name and line stay the same."""

    def __init__(self, tables: Iterable[SiteTable]) -> None:
        self.sites: list[Site] = []
        """Of each column, from the first program that has it."""
        known: dict[Any, int] = {}
        self.columns = {table: self._columns(table, known) for table in dict.fromkeys(tables)}
        """For each program, each site's column, or `NONE`."""
        self.is_float = _IS_FLOAT[[site.dtype_number for site in self.sites]]
        self.is_scalar = np.array([site.size == 1 for site in self.sites], bool)

    def _columns(self, table: SiteTable, known: dict[Any, int]) -> Ints:
        if not table.measured:
            raise InputError("the trace holds only checksums, and no ranges: use hlosum record")
        found, seen = np.full(len(table.sites), NONE), Counter[Any]()
        logged = (table.column("has_records") > 0) & (table.column("follows") == NONE)
        for i in np.flatnonzero(logged & (table.column("kind") < Kind.BEFORE)).tolist():
            site = table.sites[i]
            seen[key := (site.origin, site.result)] += 1
            found[i] = known.setdefault((key, seen[key]), len(known))
            if found[i] == len(self.sites):
                self.sites.append(site)
        return found


class History(Values):
    """A value's trips and devices are pooled."""

    def __init__(self, function: Function, ran: Sequence[Execution]) -> None:
        super().__init__(part.table for each in ran for part in each)
        self.function, self.executions = function, ran
        self.steps, self._rows = np.unique([each[0].step for each in ran], return_inverse=True)
        self.lost = False
        """Whether a log overflowed. Known once `sums` has been asked for."""

    def at(self, row: int) -> list[Execution]:
        return [self.executions[i] for i in np.flatnonzero(self._rows == row).tolist()]

    def table_at(self, row: int) -> SiteTable:
        return self.at(row)[0][0].table

    def records(self, row: int, column: int) -> list[Record]:
        """One for each trip and device."""
        return [
            record
            for part in chain(*self.at(row))
            for record in make_records(
                part, part.columns.take(self.columns[part.table][part.columns.site] == column)
            )
        ]

    @cached_property
    def sums(self) -> Sums:
        shape = len(self.steps), len(self.sites)
        if shape[0] * shape[1] * _CELL_BYTES > limits.MEMORY:
            raise LimitError(
                f"{shape[0]:,} steps of {shape[1]:,} values do not fit in memory: "
                "record fewer, with --every or --include"
            )
        sums, held = Sums(*shape), 0
        waiting: dict[SiteTable, list[tuple[int, log.Words]]] = defaultdict(list)
        shown = progress.shown(self.executions, "Reading")
        for row, execution in zip(self._rows.tolist(), shown, strict=True):
            for part in execution:
                waiting[part.table].append((row, rows := part.rows))
                self.lost |= bool(part.lost)
                part.release()
                held += len(rows)
            if held >= _CHUNK_ROWS or execution is self.executions[-1]:
                for table, logs in waiting.items():
                    sums.add(table, self.columns[table], logs)
                waiting, held = defaultdict(list), 0
        return sums


class Sums:
    """Each is an array of steps by columns."""

    def __init__(self, *shape: int) -> None:
        self.squares = np.zeros(shape)
        self.finite, self.zeros, self.largest = (np.zeros(shape, np.float32) for _ in range(3))
        self.negative, self.non_finite = np.zeros(shape, bool), np.zeros(shape, bool)

    def of(self, rows: Ints) -> Sums:
        chosen = Sums()
        vars(chosen).update({name: each[rows] for name, each in vars(self).items()})
        return chosen

    def joined(self, later: Sums) -> Sums:
        both = Sums()
        vars(both).update({k: np.concatenate([v, vars(later)[k]]) for k, v in vars(self).items()})
        return both

    def rms(self, columns: Any = slice(None), rows: Any = slice(None)) -> Floats:
        """Of the finite elements, or NaN. Rows of version 1 give their largest magnitude."""
        with np.errstate(invalid="ignore"):
            return np.sqrt(self.squares[rows][:, columns] / self.finite[rows][:, columns])

    def add(self, table: SiteTable, column_of: Ints, logs: list[tuple[int, log.Words]]) -> None:
        rows = np.concatenate([rows for _, rows in logs])
        site = rows[:, log.TAG].astype(np.int64) - 1
        if len(site) and not 0 <= site.min() <= site.max() < len(column_of):
            raise InputError("the log has rows of unknown sites: it is damaged")
        kept = column_of[site] != NONE
        step = np.repeat([row for row, _ in logs], [len(rows) for _, rows in logs])
        at = (step * self.squares.shape[1] + column_of[site])[kept]
        records = columns.of_rows(table, site[kept], rows[kept])
        finite = records.size - records.nan_count - records.inf_count
        rms = np.where(np.isnan(records.rms), records.largest, records.rms)
        with np.errstate(over="ignore"):
            for merge, total, values in (
                (np.add, self.squares, rms * rms * finite),
                (np.add, self.finite, finite),
                (np.add, self.zeros, records.zero_count),
                (np.maximum, self.largest, records.largest),
                (np.logical_or, self.negative, records.min < 0),
                (np.logical_or, self.non_finite, finite < records.size),
            ):
                merge.at(total.reshape(-1), at, values.astype(total.dtype))
