"""The NaNs and infs that reach no result: the lines that make them, and what masks them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from hlosum.analysis import ops, wording
from hlosum.analysis.nan.origins import INF, NAN
from hlosum.analysis.notes import Note, Remark
from hlosum.formats.sites import Kind, Origin, SiteTable
from hlosum.traces.columns import Columns

_LINES = 5


def by_line(columns: Columns) -> Iterator[Note]:
    """A note for each of the first few lines."""
    table = columns.table
    lines: dict[tuple[str, str, int], tuple[Origin, dict[str, None]]] = {}
    for what, counts in ((NAN, columns.nan_count), (INF, columns.inf_count)):
        for number, maskers in _origins(table, set(np.unique(columns.site[counts > 0]).tolist())):
            origin, names = table.sites[number].origin, [table.sites[i].origin for i in maskers]
            if ops.is_literal(table, number) and all("reduce" in each.op for each in names):
                continue  # where a maximum starts
            key = what, origin.file or origin.op + origin.name, origin.line
            lines.setdefault(key, (origin, {}))[1].update(dict.fromkeys(map(wording.place, names)))
    for (what, _, _), (origin, masks) in list(lines.items())[:_LINES]:
        fate = f"masked by {wording.listed(masks, 2)}" if masks else "which nothing reads"
        yield Remark.MASKED_LINE(what=what, origin=wording.place(origin), fate=fate)
    if len(lines) > _LINES:
        yield Remark.MORE_LINES(lines=wording.count(len(lines) - _LINES, "line"))


def _origins(table: SiteTable, holding: set[int]) -> Iterator[tuple[int, list[int]]]:
    """Each site that holds some that no earlier one passes to it, with the sites they end at."""
    users, seen = defaultdict(list), set[int]()
    for operand, user in zip(*(each.tolist() for each in table.edges()), strict=True):
        users[operand].append(user)
    for start in sorted(holding):
        pending, ends = [start] * (start not in seen), []
        while pending:
            for number in users[pending.pop()]:
                site = table.sites[number]
                if number in holding or not site.has_records:
                    pending += [number] * (number not in seen)
                    seen.add(number)
                elif site.kind == Kind.VALUE:
                    ends.append(number)
        if start not in seen:
            # A comparison only looks at it, for the select that masks it.
            yield start, [i for i in ends if table.sites[i].dtype != "bool"] or ends
