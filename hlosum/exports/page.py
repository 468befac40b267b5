"""One self-contained HTML page for a trace or a report."""

from __future__ import annotations

import os
from importlib.resources import files
from typing import Any

from markupsafe import Markup

from hlosum.analysis.wording import count
from hlosum.exports.page_data import PageData
from hlosum.exports.view import View
from hlosum.formats.files import StrPath, atomic_write
from hlosum.traces.display import words
from hlosum.traces.display.summary import Summary
from hlosum.traces.display.templating import templates

_SCRIPTS = ("data.js", "plots.js", "flow.js", "table.js")


def write(view: View, path: StrPath) -> None:
    summary, report = Summary(view.trace), view.report
    data = PageData(view, summary.records)
    sides = {"Trace": summary}
    if report and view.other:
        sides = {
            f"Trace {name}{', shown above' * (trace is view.trace)}": (
                summary if trace is view.trace else Summary(trace)
            )
            for name, trace in (("a", report.a), ("b", report.b))
            if trace
        }
    warnings = [
        f"{title.partition(',')[0]} is incomplete: {text}."
        for title, side in sides.items()
        for label, text in side.facts()
        if label == "incomplete"
    ]
    if data.count < summary.records:
        warnings.append(
            f"The table and the plots along the program hold {data.count:,} of the "
            f"{summary.records:,} records: the culprit's surroundings, and evenly spaced steps."
        )
    page = (
        templates("hlosum.exports")
        .get_template("page.html")
        .render(
            title=", ".join(dict.fromkeys(function.name for function in summary.functions)),
            subtitle=" · ".join([count(summary.records, "record"), summary.place]),
            verdict=report.verdict if report else "trace",
            headline=_headline(view, summary),
            answer=str(report or ""),
            culprit=_culprit(view),
            warnings=warnings,
            sides=[
                {"title": title, "facts": side.facts(), "provenance": side.trace.provenance}
                for title, side in sides.items()
            ],
            data=data.to_dict(),
            style=_own("page.css"),
            script=_own(*_SCRIPTS),
        )
    )
    with atomic_write(path) as file:
        file.write(page.encode())


def _own(*names: str) -> Markup:
    folder = files("hlosum.exports") / "templates"
    return Markup("\n".join((folder / name).read_text("utf-8") for name in names))


def _headline(view: View, summary: Summary) -> str:
    if view.report is None:
        return "; ".join(map(str, summary.functions)) or "No records"
    text, file = view.report.summary, view.report.first and view.report.first.file
    text = text.replace(file, os.path.basename(file)) if file else text
    return text[:1].upper() + text[1:]


def _culprit(view: View) -> dict[str, Any] | None:
    if not (view.report and view.report.causes):
        return None
    report, cause = view.report, view.report.causes[0]
    record, others = cause.record, len(report.causes) - 1 + report.more_causes
    chips = [
        record.name * (record.op != "argument"),
        f"{record.phase} pass" if record.dtype else "",
        f"step {record.step}",
    ]
    chips += [f"trip {words.trips(record.iteration)}"] if record.iteration else []
    chips += [] if record.device is None else [f"device {record.device}"]
    chips += [f"relative error about {cause.error:.1e}"] if 0 < (cause.error or 0) < 1e300 else []
    chips += [count(others, "other cause")] if others else []
    chips += [f"{count(report.following, 'record')} only followed"] * bool(report.following)
    chips += [] if cause.certain else ["not certain"]
    return {
        "code": record.text if record.op != "argument" else "",
        "file": record.file,
        "source": words.source_of(record),
        "why": " ".join(filter(None, (cause.why, cause.remedy and f"Remedy: {cause.remedy}"))),
        "chips": list(filter(None, chips)),
    }
