"""The top of the page: the verdict, what it rests on, and what the page lacks."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from typing import Any

from hlosum.analysis.notes import Remark
from hlosum.analysis.report import Report
from hlosum.exports.marks import Mark, marks_of
from hlosum.exports.page.data import PageData
from hlosum.traces.display import words
from hlosum.traces.display.summary import Summary
from hlosum.traces.record import Record
from hlosum.traces.text import count

_LIMITING = (Remark.LEFT_OUT, Remark.RESUMED, Remark.FILTERS, Remark.WATCHED, Remark.INCIDENT)
"""Remarks that narrow what a verdict covers."""


def headline(report: Report | None, summary: Summary) -> str:
    if report is None:
        return "; ".join(map(str, summary.functions)) or "No records"
    text, file = report.summary, report.first and report.first.file
    return text.replace(file, os.path.basename(file)) if file else text


def culprit(report: Report | None, data: PageData) -> dict[str, Any] | None:
    if not (report and report.causes):
        return None
    cause = report.causes[0]
    record, others = cause.record, len(report.causes) - 1 + report.more_causes
    chips = [
        record.name * (record.op != "argument"),
        f"{record.phase} pass" if record.dtype else "",
        f"step {record.step}" * (data.has_steps or record.step > 0),
    ]
    chips += [f"trip {words.trips(record.iteration)}"] if record.iteration else []
    chips += [] if record.device is None else [f"device {record.device}"]
    chips += [f"relative error about {cause.error:.2g}"] if 0 < (cause.error or 0) < 1e300 else []
    chips += [count(others, "other cause")] if others else []
    following = count(report.following, "record") + " of this step" * data.has_steps
    chips += [f"{following} only followed"] * bool(report.following)
    chips += [] if cause.certain else ["not certain"]
    return {
        "code": record.text if record.op != "argument" else "",
        "file": record.file,
        "source": words.source_of(record),
        "why": " ".join(filter(None, (cause.why, cause.remedy and f"Remedy: {cause.remedy}"))),
        "chips": list(filter(None, chips)),
    }


def coverage(data: PageData, names: tuple[str, str]) -> Iterator[dict[str, Any]]:
    """For each run, how much of it has a counterpart."""
    for side, name in zip({"diff": "ab", "replicas": "a"}.get(data.mode, ""), names, strict=False):
        compared, records = data.total(f"compared-{side}"), data.total(side)
        text = f"{compared:,} of {count(records, 'record')} compared"
        if data.mode == "replicas":
            text += " with a replica's"
        if (steps := data.executions_with(side)) > 1:
            text += f", in {data.executions_with(f'compared-{side}'):,} of {count(steps, 'step')}"
        label = side * (data.mode == "diff")
        yield {"side": label, "name": name, "text": text, "share": compared / max(records, 1)}


def warnings(report: Report | None, sides: Mapping[str, Summary], data: PageData) -> list[str]:
    found = [
        f"{title} is incomplete: {text}."
        for title, side in sides.items()
        for label, text in side.facts()
        if label == "incomplete"
    ]
    if report:
        found += map(str, report.evidence.gaps if report.evidence else ())
        found += [str(note) for note in report.remarks if note.kind in _LIMITING]
    if report and report.causes and data.held and marks_of(report)[0] not in data.row_of:
        watched = any(side.trace.watched for side in sides.values())
        advice = " `hlosum nan FOLDER --html OUT` shows that run." * watched
        found.append(
            f"The culprit was found in another run, and has no record in this page.{advice}"
        )
    found += data.notes
    if data.held < data.rows:
        found.append(
            f"This page has room for {data.held:,} of {data.rows:,} rows. It keeps those around "
            "the marked records, the first that differ or are not finite, and a sample of the "
            "rest. Its counts and its plots across steps cover all; hatching marks what it lacks."
        )
    return list(dict.fromkeys(found))


def watched_marks(summary: Summary) -> list[Mark]:
    """A watched run has no record of the op that made a NaN, so this is where it showed."""
    first = summary.trace.watched and summary.nan.first
    return [Mark("first NaN", first)] if first else []


def frontier_marks(report: Report | None) -> list[Mark]:
    """They have no label: the page keeps them and leads to them, and does not call them wrong."""
    if not (report and report.crossing):
        return []
    shared, ours, theirs = report.crossing
    ours, theirs = [*(pair[0] for pair in shared), *ours], [*(pair[1] for pair in shared), *theirs]
    return [Mark("", x) for x in ours] + [Mark("", x, in_b=True) for x in theirs]


def frontier(report: Report | None, data: PageData) -> dict[str, Any] | None:
    if not (report and report.crossing):
        return None

    def line(record: Record, *, in_b: bool = False) -> dict[str, Any]:
        row = data.row_of.get(Mark("", record, in_b=in_b))
        kind = f"{record.dtype}[{','.join(map(str, record.shape or ()))}]"
        texts = {"op": record.op.removeprefix("stablehlo."), "type": kind, "name": record.name}
        return texts | {"row": row, "source": words.source_of(record), "code": record.text}

    shared, ours, theirs = report.crossing
    return {
        "shared": [(line(a), line(b, in_b=True)) for a, b in shared],
        "apart": ([line(x) for x in ours], [line(x, in_b=True) for x in theirs]),
    }
