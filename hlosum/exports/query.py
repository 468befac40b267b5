"""Filtering and sorting a trace's records, a part at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hlosum.errors import InputError
from hlosum.formats.options import Options
from hlosum.formats.sites import Site, SiteTable
from hlosum.traces.columns import Columns
from hlosum.traces.part import Part
from hlosum.traces.rows import Rows
from hlosum.traces.tally import added_by
from hlosum.traces.trace import Trace

BY_SITE: dict[str, Callable[[Site], Any]] = {
    "op": lambda site: site.origin.op,
    "name": lambda site: site.origin.name,
    "source": lambda site: (site.origin.file, site.origin.line),
}
_BY_RECORD: dict[str, Callable[[Columns], NDArray[Any]]] = {
    "site": lambda chosen: chosen.site,
    "size": lambda chosen: -chosen.table.column("size")[chosen.site],
    "nan": lambda chosen: -chosen.nan_count,
    "inf": lambda chosen: -chosen.inf_count,
    "zeros": lambda chosen: -chosen.zero_count,
    "min": lambda chosen: chosen.min,
    "max": lambda chosen: -chosen.max,
    "magnitude": lambda chosen: -np.maximum(-chosen.min, chosen.max),
}
SORTS = (*BY_SITE, *_BY_RECORD)

Extra = Callable[[Part, Columns], dict[str, NDArray[Any]]]


@dataclass(frozen=True)
class Query:
    """Which records to show. A sort by a number puts the most extreme first."""

    filters: Options = Options()  # noqa: RUF009
    steps: Sequence[int] = ()
    devices: Sequence[int] = ()
    """A record of a whole array belongs to every device."""
    non_finite: bool = False
    sort: str | None = None
    reverse: bool = False
    limit: int | None = None
    _wanted: dict[SiteTable, NDArray[Any]] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        if self.sort is not None and self.sort not in SORTS:
            raise InputError(f"cannot sort by {self.sort!r}: choose from {', '.join(SORTS)}")
        if self.reverse and self.sort is None:
            raise InputError("--reverse turns a sort around: give --sort too")

    def check(self, trace: Trace) -> None:
        """Refuse a question that the trace cannot answer, since no rows would read as "none"."""
        needs_numbers = self.non_finite or self.sort not in (None, "site", "op", "name")
        if needs_numbers and not all(table.measured for table in trace.tables):
            raise InputError("XLA's format holds checksums only: filter and sort by op or site")

    def selections(self, trace: Trace) -> Iterator[tuple[Part, Columns]]:
        """Each part with its records that pass the filters, in program order."""
        self.check(trace)
        return self._selections(trace)

    def _selections(self, trace: Trace) -> Iterator[tuple[Part, Columns]]:
        previous = None
        for part in trace.each_part():
            if not self.steps or part.step in self.steps:
                yield part, self.chosen(part, added_by(part, leading=part.call != previous))
            previous = part.call

    @property
    def keeps_all(self) -> bool:
        return not (self.steps or self.devices or self.non_finite) and self.filters == Options()

    def chosen(self, part: Part, shown: Columns) -> Columns:
        if part.table not in self._wanted:
            keeps, sites = self.filters.selector(), enumerate(part.table.sites)
            self._wanted[part.table] = np.array([keeps(i, (s.origin, *s.fused)) for i, s in sites])
        keep = self._wanted[part.table][shown.site].astype(bool)
        if self.devices and part.device not in self.devices:
            keep &= part.table.column("per_device")[shown.site] == 0
        if self.non_finite:
            keep &= shown.nan_count + shown.inf_count > 0
        return shown if keep.all() else shown.take(keep)


class Result:
    """The rows of a query, in chunks. Memory is bounded by one part, except for a sort without a
    limit. Without a sort, reading stops at the step that passes the limit."""

    def __init__(self, trace: Trace, query: Query, extra: Extra | None = None) -> None:
        query.check(trace)
        self._trace, self._query, self._extra = trace, query, extra
        self.matched = 0
        """How many rows have been seen to match, those past the limit too."""
        self.read_all = True

    def __iter__(self) -> Iterator[Rows]:
        return self._sorted() if self._query.sort else self._in_order()

    def _rows(self, part: Part, chosen: Columns) -> Rows:
        rows = Rows.of(self._trace.tables, part, chosen)
        return rows.having(**self._extra(part, chosen)) if self._extra else rows

    def _in_order(self) -> Iterator[Rows]:
        limit = self._query.limit
        for part, chosen in self._query.selections(self._trace):
            room = len(chosen) if limit is None else min(len(chosen), limit - self.matched)
            self.matched += len(chosen)
            for begin in range(0, room, Rows.CHUNK):
                yield self._rows(part, chosen.take(slice(begin, min(begin + Rows.CHUNK, room))))
            if limit is not None and self.matched > limit and self._is_long:
                self.read_all = False
                return

    @property
    def _is_long(self) -> bool:
        return sum(ran.step_count for ran in self._trace.tally.ran.values()) > 1

    def _sorted(self) -> Iterator[Rows]:
        key_of, limit = self._key(), self._query.limit
        kept: list[Rows] = []

        def best() -> Rows:
            rows = Rows.joined(kept)
            return rows.take(np.argsort(rows["key"], kind="stable")[:limit])

        for part, chosen in self._query.selections(self._trace):
            self.matched += len(chosen)
            key = key_of(chosen) * (-1.0 if self._query.reverse else 1.0)
            order = np.argsort(key, kind="stable")[:limit]
            kept.append(self._rows(part, chosen.take(order)).having(key=key[order]))
            if limit is not None and sum(map(len, kept)) > 2 * limit:
                kept = [best()]
        yield from best().chunks() if kept else ()

    def _key(self) -> Callable[[Columns], NDArray[Any]]:
        if self._query.sort in _BY_RECORD:
            return _BY_RECORD[self._query.sort]
        get = BY_SITE[str(self._query.sort)]
        texts = {table: list(map(get, table.sites)) for table in self._trace.tables}
        rank = {text: i for i, text in enumerate(sorted(set().union(*texts.values())))}
        ranks = {table: np.array([rank[t] for t in each], int) for table, each in texts.items()}
        return lambda chosen: ranks[chosen.table][chosen.site]
