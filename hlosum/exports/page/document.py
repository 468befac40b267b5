"""Putting the page together."""

from __future__ import annotations

from importlib.resources import files

from markupsafe import Markup

from hlosum.exports.marks import marks_of
from hlosum.exports.page import verdict
from hlosum.exports.page.data import PageData
from hlosum.exports.view import View
from hlosum.formats.files import StrPath, atomic_write
from hlosum.traces.display.summary import Summary
from hlosum.traces.display.templating import templates
from hlosum.traces.text import count

_PACKAGE = "hlosum.exports.page"
_SCRIPTS = (
    *("dom", "data", "edges", "words", "search", "filters", "order", "state", "address"),
    *("scales", "bins", "axis", "plots", "program", "steps", "heat"),
    *("flow", "details", "table", "toolbar", "main"),
)
"""They make one module, in which each uses only those before it."""


def write(view: View, path: StrPath) -> None:
    report, summary = view.report, Summary(view.a)
    sides = {"Trace a": summary, "Trace b": Summary(view.b)} if view.b else {"Trace": summary}
    marks = [*marks_of(report), *verdict.frontier_marks(report), *verdict.watched_marks(summary)]
    data = PageData(view, marks, max(side.records for side in sides.values()))
    names = report.sides if report else ("", "")
    page = templates(_PACKAGE).get_template("page.html").render(
        title=", ".join(dict.fromkeys(function.name for function in summary.functions)),
        subtitle=" · ".join([count(summary.records, "record")] * (not view.b) + [summary.place]),
        verdict=report.verdict if report else "trace",
        headline=verdict.headline(report, summary),
        answer=str(report or ""),
        culprit=verdict.culprit(report, data),
        coverage=list(verdict.coverage(data, names)),
        warnings=verdict.warnings(report, sides, data),
        frontier=verdict.frontier(report, data),
        names=names,
        sides=[
            {"title": title, "facts": side.facts(), "provenance": side.trace.provenance}
            for title, side in sides.items()
        ],
        data=data.to_dict(),
        style=_own("page.css"),
        script=_own(*(f"{name}.js" for name in _SCRIPTS)),
    )  # fmt: skip
    with atomic_write(path) as file:
        file.write(page.encode())


def _own(*names: str) -> Markup:
    folder = files(_PACKAGE) / "templates"
    return Markup("\n".join((folder / name).read_text("utf-8") for name in names))
