"""Model Explorer: one JSON file that is both a graph, with a node for each site, and its node data.

Node data names nodes by the ids of a graph. The ids that Model Explorer gives a module's ops
cannot tell a function's call sites apart, so the graph comes from the site table too.
"""

from __future__ import annotations

import json
from typing import Any

import numpy as np

from hlosum.analysis.links import CLOSE, DIFFERS, SAME
from hlosum.exports.view import Piece, View
from hlosum.formats.files import StrPath, atomic_write
from hlosum.formats.sites import NONE, Kind, SiteTable
from hlosum.traces.display import words

_RED, _AMBER, _GREEN = "#d6283b", "#f5b041", "#c9e8d0"


class _Totals:
    """What all the records of each site of a table come to."""

    def __init__(self, table: SiteTable) -> None:
        size = len(table.sites)
        self.counts = {name: np.zeros(size, np.int64) for name in _COUNTED}
        self.low, self.high, self.error = np.full((3, size), np.nan)
        self.marks: dict[int, str] = {}

    def add(self, piece: Piece) -> None:
        chosen, beside = piece.chosen, piece.beside
        flags: dict[str, Any] = {"records": slice(None), "with NaN": chosen.nan_count > 0}
        flags["with inf"] = chosen.inf_count > 0
        if "status" in beside:
            flags["agreeing"] = np.isin(beside["status"], (SAME, CLOSE))
            flags["differing"] = beside["status"] == DIFFERS
            np.fmax.at(self.error, chosen.site, beside["error"])
        for name, flag in flags.items():
            np.add.at(self.counts[name], chosen.site[flag], 1)
        np.fmin.at(self.low, chosen.site, chosen.min)
        np.fmax.at(self.high, chosen.site, chosen.max)
        for i in np.flatnonzero(beside["mark"] != ""):
            if self.marks.get(site := int(chosen.site[i])) != "culprit":
                self.marks[site] = beside["mark"][i]


_COUNTED = ("records", "with NaN", "with inf", "agreeing", "differing")


def write(view: View, path: StrPath) -> None:
    totals = {table: _Totals(table) for table in view.trace.tables}
    for piece in view.pieces():
        totals[piece.part.table].add(piece)
    nodes, results = [], {}
    for number, (table, total) in enumerate(totals.items()):
        prefix, outer = (
            (f"{number}:", [f"{table.name} ({number})"]) if len(totals) > 1 else ("", [])
        )
        for i, site in enumerate(table.sites):
            if not site.is_marker:
                nodes.append(_node(table, i, total, prefix, outer))
            if result := _result(view, total, i):
                results[f"{prefix}{i}"] = result
    label = ", ".join(dict.fromkeys(table.name for table in totals))
    document = {
        "label": label,
        "graphs": [{"id": label, "nodes": nodes}],
        "name": "differing records" if view.is_diff else "largest magnitude",
        "results": results,
        "gradient": [{"stop": 0, "bgColor": "#ffffff"}, {"stop": 1, "bgColor": "#7fb2f0"}],
    }
    with atomic_write(path) as file:
        file.write(json.dumps(document, allow_nan=False).encode())


def _node(table: SiteTable, i: int, total: _Totals, prefix: str, outer: list[str]) -> Any:
    site = table.sites[i]
    attributes = {
        "mark": total.marks.get(i),
        "site": str(i),
        "name": site.origin.name,
        "source": f"{words.source_of(site.origin)}  {site.origin.text}".strip(),
        "attributes": site.attributes,
        "skipped": site.skip,
    }
    attributes |= {name: str(counts[i] or "") for name, counts in total.counts.items()}
    numbers = {"min": total.low[i], "max": total.high[i], "relative error": total.error[i]}
    attributes |= {name: words.number(x) for name, x in numbers.items() if not np.isnan(x)}
    # A carry's second operand comes from the trip before, and the layout wants no cycles.
    sources = [operand for operand in site.operands if NONE < operand < i]
    if site.kind == Kind.EXIT and sources:
        sources += [last for last in table.sites[sources[0]].operands[1:] if last not in sources]
    scopes = words.scopes_of(site.origin.name.removeprefix(f"jit({table.name})/"))[:-1]
    node = {
        "id": f"{prefix}{i}",
        "label": "carry" if site.kind == Kind.CARRY else words.op_of(site),
        "namespace": "/".join(scope.replace("/", "|") for scope in [*outer, *scopes]),
        "attrs": [{"key": key, "value": value} for key, value in attributes.items() if value],
        "incomingEdges": [
            {"sourceNodeId": f"{prefix}{s}", "sourceNodeOutputId": "0", "targetNodeInputId": str(n)}
            for n, s in enumerate(sources)
        ],
        "outputsMetadata": [{"id": "0", "attrs": [{"key": "shape", "value": words.type_of(site)}]}],
    }
    return node | ({"style": {"borderColor": _RED}} if i in total.marks else {})


def _result(view: View, total: _Totals, i: int) -> dict[str, Any] | None:
    count = {name: int(counts[i]) for name, counts in total.counts.items()}
    value: float
    if view.is_diff:
        if not count["differing"] and count["agreeing"] < max(1, count["records"]):
            return None  # not all compared, so not known to be the same
        value, colour = count["differing"], _AMBER if count["differing"] else _GREEN
    else:
        value, colour = float(np.maximum(-total.low[i], total.high[i])), ""
        if count["with NaN"] or count["with inf"]:
            value, colour = value if value == value else 0.0, _AMBER
        if value != value:
            return None
    if i in total.marks:
        return {"value": value, "bgColor": _RED, "textColor": "#ffffff"}
    return {"value": value} | ({"bgColor": colour} if colour else {})
