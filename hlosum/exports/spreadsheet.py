"""CSV: a row for each record."""

from __future__ import annotations

from functools import cache
from typing import Any

from hlosum.analysis.links import STATUSES
from hlosum.exports.view import View
from hlosum.formats.files import StrPath, atomic_write
from hlosum.formats.sites import NONE, SiteTable
from hlosum.traces.display import words
from hlosum.traces.rows import STATISTICS, Rows
from hlosum.traces.text import printable

_OF_SITE = ("function", "site", "op", "file", "line", "name", "shape", "dtype")
_OF_RECORD = ("iteration", "device", "step", "checksum", *STATISTICS)
_OF_DIFF = ("status", "other_checksum", "relative_error")


def write(view: View, path: StrPath) -> None:
    titles = (*_OF_SITE, *_OF_RECORD, *(_OF_DIFF if view.is_diff else ()), "mark")
    starts, line = cache(_start), "%s" + ",%s" * (len(titles) - len(_OF_SITE)) + "\r\n"
    with atomic_write(path) as file:
        file.write(f"{','.join(titles)}\r\n".encode())
        for piece in view.pieces():
            digits = 16 if piece.part.table.measured else 8
            for rows in view.rows(piece):
                cells = zip(rows.by_site(starts), *_cells(rows, digits, view.is_diff), strict=True)
                file.write("".join([line % row for row in cells]).encode())


def _text(text: str) -> str:
    """A quoted cell that a spreadsheet will not take for a formula."""
    text = printable(text)
    guard = "'" * text.lstrip().startswith(("=", "+", "-", "@"))
    return '"' + guard + text.replace('"', '""') + '"' if text else ""


def _start(table: SiteTable, i: int) -> str:
    site = table.sites[i]
    op, name, file, line, _ = site.origin
    shape = str(list(site.shape)) if table.measured else ""
    cells = _text(table.name), i, _text(op), _text(file), line or "", _text(name), _text(shape)
    return ",".join(map(str, (*cells, site.dtype)))


def _cells(rows: Rows, digits: int, is_diff: bool) -> list[Any]:
    def blank(name: str, missing: Any) -> list[Any]:
        return ["" if value == missing else value for value in rows[name].tolist()]

    # In brackets, since a spreadsheet reads 2/3 as a date.
    trips = cache(lambda trips: f'"[{words.trips(trips).replace("/", ", ")}]"' if trips else "")
    hexadecimal = f"%0{digits}x".__mod__
    cells = [map(trips, rows["iteration"]), blank("device", NONE), rows["step"].tolist()]
    cells += [map(hexadecimal, rows["checksum"].tolist()), *(blank(n, None) for n in STATISTICS)]
    if is_diff:
        statuses = [STATUSES[status] for status in rows["status"].tolist()]
        others = zip(rows["other"].tolist(), statuses, strict=True)
        cells += [statuses, ["" if s == "unmatched" else hexadecimal(c) for c, s in others]]
        cells += [[f"{e:.3g}" if e == e else "" for e in rows["error"].tolist()]]
    return [*cells, rows["mark"]]
