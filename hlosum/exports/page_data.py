"""What the page's scripts read: sites as JSON, and records as compressed columns."""

from __future__ import annotations

import base64
import zlib
from collections import Counter, defaultdict
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hlosum.exports.edges import edges_of
from hlosum.exports.view import DIFFERS, SAME, UNMATCHED, Piece, View
from hlosum.formats import dtypes
from hlosum.formats.sites import NONE, SiteTable
from hlosum.traces.display import words
from hlosum.traces.text import printable

RECORDS = 500_000
"""About the most that a page holds. Browsers limit the height of what scrolls."""

_TYPES = {
    **dict.fromkeys(("site", "trip", "user", "operand"), "u4"),
    **dict.fromkeys(("checksum", "other"), "u8"),
    **dict.fromkeys(("min", "max", "nan", "inf", "zero"), "f8"),
    "status": "u1",
    "error": "f4",
}


class PageData:
    def __init__(self, view: View, total: int) -> None:
        self._view, self.count = view, 0
        self._columns: dict[str, list[NDArray[Any]]] = {name: [] for name in _TYPES}
        self._sites: list[dict[str, Any]] = []
        self._numbers = cache(lambda table: np.full(len(table.sites), NONE))
        self._floats = cache(_floats)
        self._trips: dict[str, int] = {}
        self._executions: list[dict[str, Any]] = []
        self._marks: list[tuple[int, str]] = []
        self._steps: dict[str, dict[int, list[dict[str, Any]]]] = defaultdict(dict)
        stride, calls = max(1, -(-total // RECORDS)), defaultdict[str, Counter[int]](Counter)
        devices = Counter(part.call for part in view.trace.parts)
        for piece in view.pieces():
            part = piece.part
            self._steps[part.table.name].setdefault(part.step, []).append(self._totals(piece))
            calls[part.table.name][part.call] += 1
            marked = np.flatnonzero(piece.beside["mark"] != "")
            if len(marked) or (len(calls[part.table.name]) - 1) % stride == 0:
                room = RECORDS if stride == 1 else RECORDS // devices[part.call]
                centre = int(marked[0]) if len(marked) else 0
                first = max(0, min(centre - room // 2, len(piece.positions) - room))
                self._add(piece, slice(first, first + room), several=devices[part.call] > 1)

    def _totals(self, piece: Piece) -> dict[str, Any]:
        chosen = piece.chosen
        floats = self._floats(chosen.table)[chosen.site]
        totals = {
            "min": np.fmin.reduce(chosen.min[floats], initial=np.nan),
            "max": np.fmax.reduce(chosen.max[floats], initial=np.nan),
            "nan": np.count_nonzero(chosen.nan_count),
            "inf": np.count_nonzero(chosen.inf_count),
        }
        if self._view.is_diff:
            status, error = piece.beside["status"], piece.beside["error"]
            error = error[np.isfinite(error) & (error > 0)]
            counts = np.bincount(status, minlength=4)
            totals |= {"differing": counts[DIFFERS], "unmatched": counts[UNMATCHED]}
            totals |= {"inexact": len(status) - counts[SAME]}
            totals["error"] = np.fmax.reduce(error, initial=np.nan)
            totals["median"] = np.median(error) if len(error) else np.nan
        return totals

    def _add(self, piece: Piece, window: slice, *, several: bool) -> None:
        part, index, chosen = piece.part, piece.positions[window], piece.chosen.take(window)
        if not len(index):
            return
        numbers = self._numbers(part.table)
        for i in np.unique(chosen.site[numbers[chosen.site] == NONE]).tolist():
            numbers[i] = len(self._sites)
            self._sites.append(_site(part.table, i, bool(self._floats(part.table)[i])))
        frames, frame = np.unique(chosen.frame, return_inverse=True)
        texts = (words.trips(tuple(t for t in row if t != NONE)) for row in
                 chosen.frames.iterations[frames].tolist())  # fmt: skip
        trips = np.array([self._trips.setdefault(text, len(self._trips)) for text in texts])
        position = np.full(len(part.columns), NONE)
        position[index] = self.count + np.arange(len(index))
        edges = edges_of(part.columns)
        user, operand = position[edges.user], position[edges.operand]
        held = (user != NONE) & (operand != NONE)
        columns = {name: values[window] for name, values in piece.beside.items()}
        labels = columns.pop("mark")
        columns |= {"site": numbers[chosen.site], "trip": trips[frame], "checksum": chosen.checksum}
        columns |= {"nan": chosen.nan_count, "inf": chosen.inf_count, "zero": chosen.zero_count}
        columns |= {"min": chosen.min, "max": chosen.max}
        for name, values in (columns | {"user": user[held], "operand": operand[held]}).items():
            self._columns[name].append(values)
        self._marks += [(self.count + i, labels[i]) for i in np.flatnonzero(labels != "").tolist()]
        label = f"{printable(part.table.name)}, step {part.step}"
        self._executions.append(
            {
                "label": label + f", device {part.device}" * several,
                "function": list(self._steps).index(part.table.name),
                "step": part.step,
                "device": part.device,
                "first": window.start,
                "begin": self.count,
                "end": self.count + len(index),
            }
        )
        self.count += len(index)

    def to_dict(self) -> dict[str, Any]:
        marks = sorted(self._marks, key=lambda mark: mark[1] != "culprit")
        return {
            "isDiff": self._view.is_diff,
            "measured": all(table.measured for table in self._view.trace.tables),
            "sites": self._sites,
            "trips": list(self._trips),
            "executions": self._executions,
            "steps": [
                [{"step": step} | _merged(totals) for step, totals in steps.items()]
                for steps in self._steps.values()
            ],
            "marks": marks,
            "start": marks[0][0] if marks else self._last_result(),
            "columns": {name: _packed(name, pieces) for name, pieces in self._columns.items()},
        }

    def _last_result(self) -> int:
        """With no culprit, the page opens at the end of the first execution."""
        return self._executions[0]["end"] - 1 if self._executions else 0


def _floats(table: SiteTable) -> NDArray[np.bool_]:
    kinds = {name for name, dtype in dtypes.BY_NAME.items() if dtype.is_float}
    return np.array([site.dtype in kinds for site in table.sites], bool)


def _site(table: SiteTable, i: int, is_float: bool) -> dict[str, Any]:
    site = table.sites[i]
    fused = (f"{origin.op} {words.source_of(origin)}".strip() for origin in site.fused)
    texts = {
        "op": words.op_of(site),
        "type": words.type_of(site),
        "source": words.source_of(site.origin),
        "name": site.origin.name.removeprefix(f"jit({table.name})/"),
        "text": site.origin.text,
        "fused": ", ".join(dict.fromkeys(fused)),
    }
    plain = {name: printable(text) for name, text in texts.items()}
    return plain | {"id": i, "float": is_float, "perDevice": site.per_device}


def _merged(devices: list[dict[str, Any]]) -> dict[str, float | None]:
    merge = {"min": np.fmin, "median": np.fmin, "max": np.fmax, "error": np.fmax}
    totals = {k: float(merge.get(k, np.add).reduce([d[k] for d in devices])) for k in devices[0]}
    return {name: None if np.isnan(total) else total for name, total in totals.items()}


def _packed(name: str, pieces: list[NDArray[Any]]) -> tuple[str, str]:
    """The script reads a 64-bit integer as two words."""
    with np.errstate(over="ignore"):
        raw = b"".join(piece.astype(f"<{_TYPES[name]}").tobytes() for piece in pieces)
    return _TYPES[name].replace("u8", "u4"), base64.b64encode(zlib.compress(raw, 1)).decode()
