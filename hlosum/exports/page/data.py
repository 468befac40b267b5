"""All that the page's scripts read: the rows that it keeps, their sites, and totals of all rows."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from hlosum.errors import LimitError
from hlosum.exports.marks import Mark
from hlosum.exports.page import heat, packing
from hlosum.exports.page.keeping import Kept
from hlosum.exports.page.pairing import Paired, Series, paired
from hlosum.exports.page.rows import FLAGS, Rows
from hlosum.exports.page.run import Run, Trips
from hlosum.exports.page.sites import Sites
from hlosum.exports.page.totals import Totals
from hlosum.exports.view import Arrays, View
from hlosum.formats.sites import NONE, SiteTable
from hlosum.traces.text import printable

_OF_EXECUTION = ("series", "step", "a.step", "b.step", "places")


class PageData:
    def __init__(self, view: View, marks: Sequence[Mark], expected: int) -> None:
        """`expected` is about how many rows there will be."""
        tables = [*view.a.tables, *(view.b.tables if view.b else ())]
        self._marks = marks
        self._measured = all(table.measured for table in tables)
        self._sites, self._trips = Sites(tables), Trips()
        self._kept, totals = Kept(expected), Totals()
        self._executions: list[tuple[int, ...]] = []
        self._turns = Counter[Series]()
        self._tables: dict[Series, dict[SiteTable, None]] = defaultdict(dict)
        self._marked: dict[Mark, int] = {}
        self._linked = False
        for number, each in enumerate(paired(view)):
            totals.add(number, self._add(number, each))
        self.mode = "diff" if view.b else "replicas" if self._linked else "single"
        self.has_steps = len(self._executions) > 1
        self.totals = totals.columns()
        self._rows = self._kept.finish()
        self.notes: list[str] = []
        try:
            self._heat = list(heat.maps(view))
        except LimitError as error:
            self._heat, self.notes = [], [f"There is no map of layers by steps: {error}."]
        ids = self._rows[0]["id"] if self._rows else np.zeros(0)
        self.held, self.rows = len(ids), self._kept.seen
        self.row_of = {mark: int(ids.searchsorted(at)) for mark, at in self._marked.items()}

    def _add(self, number: int, each: Paired) -> Rows:
        a = Run(each.a, self._sites, self._trips) if each.a else None
        b = a if each.b is each.a else Run(each.b, self._sites, self._trips) if each.b else None
        rows, self._linked = Rows(a, b, each.links, self._marks), self._linked or bool(each.links)
        for mark, row in rows.marks.items():
            self._marked.setdefault(mark, self._kept.seen + row)
        turn, away = self._turns[each.series], math.inf
        if self._marks and self._marks[0].function in ("", each.series.function.name):
            away = abs(each.step - self._marks[0].record.step) or math.inf
        self._kept.add(rows, number, 0 if each.is_last else turn, away)
        self._turns[each.series] += 1
        self._tables[each.series] |= dict.fromkeys(part.table for part in (*each.a, *each.b))
        steps = (run[0].step if run else NONE for run in (each.a, each.b))
        places = int(rows.columns["place"].max(initial=NONE)) + 1
        self._executions.append((list(self._turns).index(each.series), each.step, *steps, places))
        return rows

    def total(self, flag: str) -> int:
        """How many rows of the whole trace have it."""
        return int(self.totals[flag][self.totals["device"] == NONE].sum())

    def executions_with(self, flag: str) -> int:
        return int(np.count_nonzero(self.totals[flag][self.totals["device"] == NONE]))

    def to_dict(self) -> dict[str, Any] | None:
        if self._rows is None:
            return None
        rows, (user, operand, crosses) = dict(self._rows[0]), self._rows[1]
        for series, programs in self._tables.items():
            self._sites.follow(list(programs) if self._turns[series] > 1 else [])
        used = np.unique(np.concatenate([[0], rows["a.site"], rows["b.site"]]))
        sites, texts = self._sites.described(used)
        rows |= {name: used.searchsorted(rows[name]) for name in ("a.site", "b.site")}
        trips, trip_texts = self._trips.described(np.stack([rows["trip"], rows["b.trip"]]))
        rows["trip"], rows["b.trip"] = trips
        rows |= {name: packing.rounded(rows[name]) for name in ("error", "a.rms", "b.rms")}
        executions: Arrays = dict(zip(_OF_EXECUTION, np.array(self._executions).T, strict=True))
        executions["begin"] = rows.pop("execution").searchsorted(range(len(self._executions) + 1))
        rows["operands"] = np.bincount(user, minlength=len(rows.pop("id")))
        if self.mode == "single":
            rows = {name: x for name, x in rows.items() if name[:2] != "b." and name != "error"}
        tables = {"rows": rows, "sites": sites, "executions": executions, "totals": self.totals}
        tables["edges"] = {"back": user - operand, "crosses": crosses}
        labels: dict[int, str] = {}
        for mark in (each for each in self._marks if each.label and each in self.row_of):
            labels.setdefault(self.row_of[mark], mark.label)
        return {
            "mode": self.mode,
            "measured": self._measured,
            "flags": FLAGS,
            "series": [
                {"label": printable(each.label), "function": printable(each.function.label)}
                for each in self._turns
            ],
            "heat": self._heat,
            "texts": texts,
            "trips": trip_texts,
            "marks": list(labels.items()),
            "tables": {name: packing.packed(columns) for name, columns in tables.items()},
        }
