"""`hlosum show`: the summary, then a table of records. Or both as JSON."""

from __future__ import annotations

import json
import math
import os
import shutil
import sys
from collections.abc import Iterator
from functools import cache
from typing import Any, TextIO

import numpy as np
from numpy.typing import NDArray

from hlosum.exports.query import Query, Result
from hlosum.formats.sites import NONE, Site, SiteTable
from hlosum.traces.columns import Columns
from hlosum.traces.display import words
from hlosum.traces.display.summary import Summary
from hlosum.traces.part import Part
from hlosum.traces.record import make_records
from hlosum.traces.rows import STATISTICS, Rows, objects
from hlosum.traces.text import printable
from hlosum.traces.trace import Trace

_WIDEST = 40
"""A longer cell pushes the rest of its own row to the right, and no other row."""

BOLD, DIM, RED, YELLOW = "1", "2", "31", "33"
_LABEL_STYLES = {"incomplete": RED, "missed": RED, "NaN": RED, "inf": YELLOW}


class Screen:
    """Standard output, with colour if it is a terminal."""

    def __init__(self, out: TextIO | None = None) -> None:
        self.out = out or sys.stdout
        self.width = shutil.get_terminal_size().columns if self.out.isatty() else None
        plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
        self.coloured = self.out.isatty() and not plain

    def styled(self, text: str, style: str | None) -> str:
        return f"\x1b[{style}m{text}\x1b[0m" if style and self.coloured else text

    def print(self, *lines: str) -> None:
        self.out.write("\n".join(lines) + "\n")

    def summary(self, summary: Summary) -> None:
        for label, text in summary.facts():
            head = self.styled(f"{label:<10}", _LABEL_STYLES.get(label, BOLD))
            self.print(f"{head}  {printable(text)}")
        self.print("")


def alarm(nan_count: int | None, inf_count: int | None) -> str | None:
    return RED if nan_count else YELLOW if inf_count else None


def show(trace: Trace, query: Query | None = None, out: TextIO | None = None) -> None:
    query = query or Query()
    result, summary, screen = Result(trace, query), Summary(trace), Screen(out)
    table, shown = _Table(summary, screen.width), 0
    screen.summary(summary)
    screen.print(screen.styled(table.heading, BOLD))
    for rows in result:
        lines = table.lines(rows)
        if screen.coloured:
            lines = list(
                map(screen.styled, lines, map(alarm, rows["nan_count"], rows["inf_count"]))
            )
        screen.print(*lines)
        shown += len(rows)
    if shown < result.matched:
        total = summary.records if query.keeps_all else result.matched
        known = query.keeps_all or result.read_all
        more = f"{'' if known else 'at least '}{total - shown:,} more"
        screen.print(screen.styled(f"... {more}: --limit 0 shows all", DIM))
    elif not shown:
        screen.print("no record matches" if summary.records else "no records")


class _Table:
    """Columns that would say the same in every row are left out."""

    def __init__(self, summary: Summary, screen_width: int | None) -> None:
        tables, self._measured = summary.trace.tables, summary.measured
        sites = [site for table in tables for site in table.sites if site.has_records]
        steps = {span[-1] for function in summary.functions for span in function.steps}
        names = {printable(function.name) for function in summary.functions}

        def width(title: str, texts: set[str]) -> int:
            return min(max(map(len, {title, *texts})), _WIDEST)

        self._site = width("site", {str(len(table.sites)) for table in tables})
        self._op = width("op", set(map(words.op_of, sites)))
        self._type = width("type", set(map(words.type_of, sites)))
        self._source = width("source", set(map(words.source_of, {s.origin for s in sites})))
        self._count = width("zeros", {str(table.column("size").max(initial=0)) for table in tables})
        self._leading = {
            "function": width("function", names) * (len(names) > 1),
            "step": width("step", set(map(str, steps))) * any(steps),
            "device": len("device") * any(site.per_device for site in sites),
            "trip": summary.longest_iteration and max(len("trip"), summary.longest_iteration),
        }
        self._leading = {title: size for title, size in self._leading.items() if size}
        self._texts = cache(self._site_texts)
        lead = "".join(f"{title:>{size}}  " for title, size in self._leading.items())
        self._numbers = "  %10s" * 3 + f"  %{self._count}s" * 3
        numbers = self._numbers % ("min", "max", "rms", "nan", "inf", "zeros") * self._measured
        left, right = self._around("site", "op", "type", "source")
        start = f"{lead}{left}{'checksum':<{16 if self._measured else 8}}{numbers}{right}"
        self.heading = start + "name"
        self._room = screen_width and max(screen_width - len(start), 24)

    def _around(self, site: str, op: str, kind: str, source: str) -> tuple[str, str]:
        left = f"{site:>{self._site}}  {op:<{self._op}}  "
        if not self._measured:
            return left, "  "
        return f"{left}{kind:<{self._type}}  ", f"  {source:<{self._source}}  "

    def _site_texts(self, table: SiteTable, i: int) -> tuple[str, str]:
        site: Site = table.sites[i]
        texts = words.op_of(site), words.type_of(site), words.source_of(site.origin)
        left, right = self._around(str(i), *map(printable, texts))
        name = printable(site.origin.name).removeprefix(f"jit({table.name})/")
        if self._room and len(name) > self._room:
            name = "..." + name[3 - self._room :]
        return left, (right + name).rstrip()

    def lines(self, rows: Rows) -> list[str]:
        left, right = zip(*rows.by_site(self._texts), strict=True)
        cells = [self._leading_cells(rows, title) for title in self._leading]
        cells += [left, rows["checksum"].tolist()]
        if self._measured:
            cells += [map(words.number, rows[name]) for name in ("min", "max")]
            cells += [map(words.number, _rms(rows))]
            cells += [rows[name].tolist() for name in STATISTICS[:3]]
        line = "".join(f"%{size}s  " for size in self._leading.values())
        line += f"%s%016x{self._numbers}%s" if self._measured else "%s%08x%s"
        return [line % row for row in zip(*cells, right, strict=True)]

    def _leading_cells(self, rows: Rows, title: str) -> Any:
        if title == "function":
            return objects([printable(table.name) for table in rows.tables])[rows["table"]]
        if title == "trip":
            return map(cache(words.trips), rows["iteration"])
        return ["all" if value == NONE else value for value in rows[title].tolist()]


def _rms(rows: Rows) -> list[float | None]:
    return [None if math.isnan(value) else value for value in rows["rms"].tolist()]


def show_json(trace: Trace, query: Query | None = None, out: TextIO | None = None) -> None:
    """The summary's keys, and `records`: a line for each `Record.to_dict()`."""
    result, out = Result(trace, query or Query(), _Unchanging()), out or sys.stdout
    out.write(json.dumps(Summary(trace).to_dict())[:-1] + ', "records": [')
    separator = "\n"
    for rows in result:
        out.write(separator + ",\n".join(_json_lines(rows)))
        separator = ",\n"
    out.write("\n]}\n")


_CHANGING = ("iteration", "device", "step", "checksum", *STATISTICS, "rms")


class _Unchanging:
    """The start of each record's JSON: the fields that its site decides, spelled once a site."""

    def __init__(self) -> None:
        self._starts: dict[SiteTable, NDArray[Any]] = {}

    def __call__(self, part: Part, chosen: Columns) -> dict[str, NDArray[Any]]:
        if part.table not in self._starts:
            self._starts[part.table] = np.full(len(part.table.sites), "", object)
        starts = self._starts[part.table]
        sites, first = np.unique(chosen.site, return_index=True)
        new = first[starts[sites] == ""]
        for record in make_records(part, chosen.take(new)) if len(new) else ():
            fields = {k: v for k, v in record.to_dict().items() if k not in _CHANGING}
            starts[record.site] = json.dumps(fields)[:-1]
        return {"start": starts[chosen.site]}


def _json_lines(rows: Rows) -> Iterator[str]:
    line = "%s" + "".join(f', "{name}": %s' for name in _CHANGING) + "}"
    line = line.replace('"checksum": %s', '"checksum": "%016x"')
    cells: dict[str, Any] = {name: rows[name].tolist() for name in _CHANGING}
    cells["iteration"] = map(cache(lambda trips: str(list(trips))), cells["iteration"])
    cells["device"] = ["null" if device == NONE else device for device in cells["device"]]
    cells["rms"] = ["null" if value is None else value for value in _rms(rows)]
    for name in STATISTICS:
        if rows[name].dtype == object:
            cells[name] = ["null" if value is None else value for value in cells[name]]
    return (line % row for row in zip(rows["start"], *cells.values(), strict=True))
