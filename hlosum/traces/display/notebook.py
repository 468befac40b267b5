"""Traces and reports in a notebook: static HTML, short enough to leave in a cell's output."""

from __future__ import annotations

from itertools import islice
from typing import TYPE_CHECKING, Any

from hlosum.traces.display import words
from hlosum.traces.display.summary import Summary
from hlosum.traces.display.templating import templates
from hlosum.traces.record import Record

if TYPE_CHECKING:
    from hlosum.traces.trace import Trace

_ROWS = 20
_GREEN, _RED, _AMBER = "#2f9461", "#d6283b", "#c77c0a"
_COLOURS = {"same": _GREEN, "clean": _GREEN, "inconclusive": _AMBER}


def trace_html(trace: Trace) -> str:
    summary, rows = Summary(trace), list(map(_row, islice(trace.records, _ROWS)))
    more = summary.records - len(rows)
    return templates("hlosum.traces.display").get_template("notebook.html").render(
        title="Trace", colour="inherit", answer="", facts=summary.facts(), rows=rows,
        more=more and f"{more:,}",
    )  # fmt: skip


def report_html(verdict: str, answer: str, culprit: Record | None) -> str:
    return templates("hlosum.traces.display").get_template("notebook.html").render(
        title=verdict, colour=_COLOURS.get(verdict, _RED), answer=answer,
        facts=(), rows=[_row(culprit)] if culprit else [], more=0,
    )  # fmt: skip


def _row(record: Record) -> dict[str, Any]:
    known = bool(record.dtype)
    cells = {
        "site": record.site,
        "trip": words.trips(record.iteration),
        "op": record.op,
        "type": f"{record.dtype}{list(record.shape or ())}" if known else "-",
        "checksum": f"{record.checksum:0{16 if known else 8}x}",
        "min": words.number(record.min),
        "max": words.number(record.max),
        "nan": words.number(record.nan_count),
        "inf": words.number(record.inf_count),
        "source": words.source_of(record),
        "name": record.name,
    }
    return {"cells": cells, "alarm": record.nan_count}
