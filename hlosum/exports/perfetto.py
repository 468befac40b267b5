"""Chrome's trace event JSON, for Perfetto, laid out as a profiler would write it.

The host's spans were measured. Records were not: a device's axis is their order, in equal ticks.
"""

from __future__ import annotations

import json
import math
import time
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from itertools import accumulate, islice
from typing import Any

from hlosum.analysis.links import STATUSES
from hlosum.exports.view import View
from hlosum.formats.files import StrPath, atomic_write
from hlosum.formats.sites import NONE, SiteTable
from hlosum.traces.display import words
from hlosum.traces.display.summary import Summary
from hlosum.traces.part import Part, Span
from hlosum.traces.rows import STATISTICS, Rows

ORDER_ONLY = "order only, not time"

_HOST, _DEVICE = 1, 100_000
"""The first process ids: hosts, then devices."""
_STEPS, _OVERHEAD = 1, 1000
"""The first thread ids of a host."""
_SPAN_NAMES = {"dispatch": "run"}
_IN_STEP = ("rewrite", "compile", "dispatch")


def write(view: View, path: StrPath) -> None:
    trace = view.trace
    durations = [_time_to_decode(part) for part in trace.parts]
    spans = [span for part in trace.parts for span in part.spans]
    origin = min((span.start_ns for span in spans), default=0)
    length = max((span.start_ns + span.duration_ns for span in spans), default=0) - origin
    starts = accumulate(durations, initial=origin + length)
    decodes = [Span("decode", *each) for each in zip(starts, durations, strict=False)]
    summary = Summary(trace)
    # Long enough that records can be seen beside the host's spans, and round so as to look made up.
    tick = 10 ** max(0, math.floor(math.log10(max(1, length / 1000 / max(1, summary.records)))))
    devices = {part.device: part.device_name for part in trace.parts}
    head = {
        "schemaVersion": 1,
        "displayTimeUnit": "ms",
        "baseTimeNanoseconds": origin,
        "deviceProperties": [
            {"id": device, "name": name or trace.provenance.get("device", "unknown")}
            for device, name in devices.items()
        ],
        "metadata": {
            **trace.provenance,
            "device_time": f"{ORDER_ONLY}: each record takes one tick of {tick} us",
            "complete": summary.complete,
            "summary": [f"{label}: {text}" for label, text in summary.facts()],
            **({"verdict": view.report.verdict} if view.report else {}),
        },
    }
    with atomic_write(path) as file:
        file.write((json.dumps(head)[:-1] + ', "traceEvents": [\n').encode())
        file.write(",\n".join(_host(view, decodes, origin)).encode())
        events = _devices(view, devices, tick, summary.complete)
        while chunk := list(islice(events, 2**14)):
            file.write((",\n" + ",\n".join(chunk)).encode())
        file.write(b"\n]}\n")


def _event(phase: str, name: str, pid: int, tid: int, ts: float = 0, **fields: Any) -> str:
    return json.dumps({"ph": phase, "name": name, "pid": pid, "tid": tid, "ts": ts, **fields})


def _named(kind: str, name: str, pid: int, tid: int) -> list[str]:
    return [
        _event("M", f"{kind}_name", pid, tid, args={"name": name}),
        _event("M", f"{kind}_sort_index", pid, tid, args={"sort_index": tid or pid}),
    ]


def _time_to_decode(part: Part) -> int:
    """A log is decoded when it is looked at, which is now."""
    part.release()
    len(part.words)
    begin = time.perf_counter_ns()
    len(part.columns)
    duration = time.perf_counter_ns() - begin
    part.release()
    return duration


def _host(view: View, decodes: list[Span], origin: int) -> Iterator[str]:
    groups = []  # a span, its category and the spans inside it, by process and first thread
    for part, decode in zip(view.trace.parts, decodes, strict=True):
        if inside := [span for span in part.spans if span.name in _IN_STEP]:
            start = min(span.start_ns for span in inside)
            end = max(span.start_ns + span.duration_ns for span in inside)
            step = Span(f"{part.table.name} step {part.step}", start, end - start)
            groups.append((step, part, _STEPS, inside))
        own = [span for span in (*part.spans, decode) if span.name not in ("compile", "dispatch")]
        groups += [(span, part, _OVERHEAD, []) for span in own]
    for process in sorted({part.process for part in view.trace.parts} or {0}):
        yield from _named("process", f"host {process} (measured time)", _HOST + process, 0)
    ends: dict[tuple[int, int], list[int]] = defaultdict(list)
    for span, part, first, inside in sorted(groups, key=lambda group: group[0].start_ns):
        # Calls from several threads overlap, and the slices of one track must not.
        pid, lanes = _HOST + part.process, ends[part.process, first]
        lane = next((i for i, end in enumerate(lanes) if end <= span.start_ns), len(lanes))
        if lane == len(lanes):
            yield from _named("thread", "steps" if inside else "hlosum overhead", pid, first + lane)
        lanes[lane : lane + 1] = [span.start_ns + span.duration_ns]
        for each in (span, *inside):
            category = "overhead" if not inside else "step" if each is span else "host"
            args = {"function": part.table.name, "step": part.step, **_REMARKS.get(each.name, {})}
            name, ts = _SPAN_NAMES.get(each.name, each.name), (each.start_ns - origin) / 1000
            duration = each.duration_ns / 1000
            yield _event("X", name, pid, first + lane, ts, dur=duration, cat=category, args=args)


_REMARKS = {
    "dispatch": {"note": "until the call returned; the device may finish later"},
    "decode": {"note": "measured during the export, and placed after the run"},
}


def _devices(view: View, devices: dict[int, str], tick: int, complete: bool) -> Iterator[str]:
    for device, name in devices.items():
        title = " ".join(filter(None, (f"device {device}", name and f"[{name}]")))
        yield from _named("process", f"{title} ({ORDER_ONLY})", _DEVICE + device, 0)
        yield from _named(
            "thread", "records" + ", incomplete" * (not complete), _DEVICE + device, 1
        )
    describe, call, start, end = cache(_describe), None, 0, 0
    for piece in view.pieces():
        if (part := piece.part).call != call:
            call, start = part.call, end
        end = max(end, start + (len(part.columns) + 1) * tick)
        yield from _Track(part, tick).events(
            rows.having(ts=start + rows["index"] * tick, site_text=rows.by_site(describe))
            for rows in view.rows(piece)
        )


def _describe(table: SiteTable, i: int) -> tuple[list[str | int], str]:
    """The scopes around a site, where a number stands for the trip of the loop at that depth; and
    the start of its records' events."""
    site, chain = table.sites[i], [i]
    while table.sites[chain[0]].loop != NONE:
        chain.insert(0, table.sites[chain[0]].loop)
    path: list[str | int] = []
    outer = [f"jit({table.name})"]
    for depth, each in enumerate(chain):
        scopes = words.scopes_of(table.sites[each].origin.name)
        own = scopes[len(outer) :] if scopes[: len(outer)] == outer else scopes
        path += own[bool(depth and own and own[0] in ("body", "cond")) : -1]
        path += [f"while #{each}", depth] if each != i else []
        outer = scopes
    args = {"site": i, "name": site.origin.name, "type": words.type_of(site)}
    args |= {"file": site.origin.file, "line": site.origin.line or "", "source": site.origin.text}
    fields = {"ph": "X", "cat": "record", "name": words.op_of(site), "tid": 1}
    known = {name: value for name, value in args.items() if value != ""}
    return path, json.dumps(fields | {"args": known})[:-2]


class _Track:
    """The events of one execution on one device."""

    def __init__(self, part: Part, tick: int) -> None:
        self._part, self._tick, self._pid = part, tick, _DEVICE + part.device
        self._open: list[tuple[str, int]] = []
        self._counters: dict[str, str] = {}

    def events(self, chunks: Iterator[Rows]) -> Iterator[str]:
        end = 0
        for rows in chunks:
            yield from self._records(rows)
            end = int(rows["ts"][-1]) + self._tick
        yield from self._enter([], end)

    def _records(self, rows: Rows) -> Iterator[str]:
        part, tick, last = self._part, self._tick, None
        execution, digits = f"{part.table.name} step {part.step}", 16 if part.table.measured else 8
        names = ("site_text", "iteration", "ts", "checksum", *STATISTICS, "mark")
        diff = zip(
            *(rows[n].tolist() for n in ("status", "error") if n in rows.columns), strict=True
        )
        for row in zip(*(rows[name].tolist() for name in names), strict=True):
            (path, start), trips, ts, checksum, nan, inf, zero, low, high, mark = row
            if last != (last := (path, trips)):
                scopes = [f"trip {trips[s]}" if isinstance(s, int) else s for s in path]
                yield from self._enter([execution, *scopes], ts)
            args = f', "checksum": "{checksum:0{digits}x}", "step": {part.step}'
            args += f', "iteration": "{words.trips(trips)}"' if trips else ""
            if nan is not None:
                args += f', "nan_count": {nan}, "inf_count": {inf}, "zero_count": {zero}'
                yield from self._count("non-finite", f'"NaN": {nan}, "inf": {inf}', ts)
            if low is not None:
                args += ", " + (extremes := f'"min": {low}, "max": {high}')
                yield from self._count("range", extremes, ts)
            if compared := next(diff, None):
                status, error = compared
                args += f', "status": "{STATUSES[status]}"'
                if math.isfinite(error):
                    args += ", " + (estimate := f'"relative_error": {error:.3g}')
                    yield from self._count("diff", estimate, ts)
            if mark:
                args += f', "mark": "{mark}"'
                yield self._mark(mark, start, args, ts)
            yield f'{start}{args}}}, "pid": {self._pid}, "ts": {ts}, "dur": {tick}}}'

    def _enter(self, scopes: list[str], ts: int) -> Iterator[str]:
        kept = 0
        while kept < min(len(scopes), len(self._open)) and scopes[kept] == self._open[kept][0]:
            kept += 1
        for depth, (name, start) in enumerate(self._open[kept:], kept):
            yield (
                f'{{"ph": "X", "cat": "{"scope" if depth else "execution"}", '
                f'"name": {json.dumps(name)}, "pid": {self._pid}, "tid": 1, '
                f'"ts": {start}, "dur": {ts - start}}}'
            )
        self._open[kept:] = [(name, ts) for name in scopes[kept:]]

    def _count(self, name: str, values: str, ts: int) -> Iterator[str]:
        if self._counters.get(name) != values:
            self._counters[name] = values
            where = f'"pid": {self._pid}, "tid": 1, "ts": {ts}'
            yield f'{{"ph": "C", "name": "{name}", {where}, "args": {{{values}}}}}'

    def _mark(self, label: str, start: str, args: str, ts: int) -> str:
        record = json.loads(f"{start}{args}}}}}")
        name = f"{label}: {record['name']}"
        return _event("i", name, self._pid, 0, ts, s="p", cat="culprit", args=record["args"])
