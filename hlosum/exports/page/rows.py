"""One execution as the page's rows: a record of run a beside its counterpart, or either alone."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from hlosum.analysis.links import CLOSE, DIFFERS, SAME, UNMATCHED, Links
from hlosum.exports.edges import EdgeCache
from hlosum.exports.marks import Mark, found_in
from hlosum.exports.page.run import Run
from hlosum.exports.view import Arrays
from hlosum.formats.sites import NONE
from hlosum.traces.columns import Ints

FLAGS = (
    *("a", "b", "compared-a", "compared-b", "uncompared", "same", "close", "differs"),
    *("nan", "nan-a", "nan-b", "non-finite", "non-finite-a", "non-finite-b"),
    *("error-nan", "error-inf", "marked", "float", "cut"),
)
"""What can be true of a row. `a` and `b` are set once for each record, though one of run b may
stand beside several of a's. `cut` is set where the page lacks an operand or a user."""


def bit(flag: str) -> int:
    return 1 << FLAGS.index(flag)


class Rows:
    """In program order. The rows of one site and trip on several devices share a `place`.

    With `a is b`, the links are between the devices of one run.
    """

    def __init__(
        self, a: Run | None, b: Run | None, links: Sequence[Links], marks: Sequence[Mark]
    ) -> None:
        self._runs = {"a": a, "b": b}
        ours = np.arange(len(a) if a else 0)
        theirs, status, error = (np.full(len(ours), x) for x in (NONE, UNMATCHED, np.nan))
        for each in reversed(links):  # so that a whole array goes by the first device
            assert a is not None and b is not None
            at = a.ids[each.a][each.index_a]
            theirs[at] = b.ids[each.b][each.index_b]
            status[at], error[at] = each.status, each.error
        place = a.columns["place"] if a else ours
        if b and b is not a and len(lone := np.setdiff1d(np.arange(len(b)), theirs)):
            order, place = _interleaved(place, theirs, b.columns["place"], lone)
            ours, status, error = (
                np.append(values, np.full(len(lone), missing))[order]
                for values, missing in ((ours, NONE), (status, UNMATCHED), (error, np.nan))
            )
            theirs = np.append(theirs, lone)[order]
        self._records = {"a": ours, "b": theirs}
        self._rows = {side: self._first_rows(side) for side in "ab"}
        self.marks = dict(self._marked(marks))
        self.columns: Arrays = {"place": place, "error": error} | self._sides()
        self.columns["flags"] = self._flags(status)

    def __len__(self) -> int:
        return len(self._records["a"])

    def _first_rows(self, side: str) -> Ints:
        """For each record of a run, the first row that shows it."""
        run, records = self._runs[side], self._records[side]
        rows = np.full((len(run) if run else 0) + 1, NONE)
        rows[records[::-1]] = np.arange(len(records))[::-1]
        return rows[:-1]

    def _marked(self, marks: Sequence[Mark]) -> Iterator[tuple[Mark, int]]:
        for side, run in self._runs.items():
            for part in run.parts if run else ():
                for mark, index in found_in(part, marks, in_b=side == "b"):
                    assert run is not None
                    yield mark, int(self._rows[side][run.ids[part][index]])

    def _sides(self) -> Arrays:
        """Where a run has no record, its numbers are NaN and its integers 0."""
        columns, some = {}, next(run for run in self._runs.values() if run is not None)
        for side, records in self._records.items():
            run = self._runs[side]
            for name, values in (some if run is None else run).columns.items():
                missing = np.full(1, np.nan if values.dtype.kind == "f" else 0, values.dtype)
                columns[f"{side}.{name}"] = np.concatenate([values, missing])[records]
        own = self._records["a"] != NONE
        for name in ("device", "trip", "float"):
            columns[name] = np.where(own, columns[f"a.{name}"], columns[f"b.{name}"])
        return {name: x for name, x in columns.items() if name not in _UNUSED}

    def _flags(self, status: Ints) -> NDArray[np.int32]:
        columns, flags = self.columns, Arrays()
        nan, inf = ({side: columns[f"{side}.{kind}"] for side in "ab"} for kind in ("nan", "inf"))
        for side in "ab":
            counted = np.zeros(len(self), bool)
            counted[self._rows[side]] = side == "a" or self._runs["b"] is not self._runs["a"]
            flags |= {side: counted, f"compared-{side}": counted & (status != UNMATCHED)}
            flags[f"nan-{side}"] = counted & (nan[side] > 0)
            flags[f"non-finite-{side}"] = counted & (nan[side] + inf[side] > 0)
        for name in ("nan", "non-finite"):
            flags[name] = flags[f"{name}-a"] | flags[f"{name}-b"]
        statuses = {"same": SAME, "close": CLOSE, "differs": DIFFERS, "uncompared": UNMATCHED}
        flags |= {name: status == value for name, value in statuses.items()}
        apart = np.isinf(columns["error"])
        by_nan = (nan["a"] != nan["b"]) | ((nan["a"] > 0) & (inf["a"] == inf["b"]))
        flags |= {"error-nan": apart & by_nan, "error-inf": apart & ~by_nan}
        flags["float"] = columns.pop("float")
        packed = np.zeros(len(self), np.int32)
        for name, values in flags.items():
            packed[values] |= bit(name)
        packed[[row for mark, row in self.marks.items() if mark.label]] |= bit("marked")
        return packed

    def having(self, flag: str) -> np.ndarray:
        return self.columns["flags"] & bit(flag) > 0

    def edges(self, cache: EdgeCache) -> Ints:
        """Users, their operands, and whether a collective lies between. Run b adds the edges of
        the rows that it alone has."""
        found, alone = [np.zeros((3, 0), np.int64)], self._records["a"] == NONE
        for side, run in self._runs.items():
            for edges in run.edges(cache) if run and (side == "a" or alone.any()) else ():
                edges[:2] = self._rows[side][edges[:2]]
                found.append(edges if side == "a" else edges[:, alone[edges[:2]].any(axis=0)])
        user, operand, crosses = np.concatenate(found, axis=1)
        keys = np.unique((user * len(self) + operand) * 2 + crosses)
        return np.stack([*np.divmod(keys >> 1, max(len(self), 1)), keys & 1])


_UNUSED = {"a.place", "b.place", "a.float", "b.float", "a.device", "a.trip"}


def _interleaved(ours: Ints, partners: Ints, theirs: Ints, lone: Ints) -> tuple[Ints, Ints]:
    """An order for a's records followed by b's `lone` ones, and their places in that order.

    A lone record goes after the latest of a's whose counterpart precedes it.
    """
    after = np.full(len(theirs) + 1, NONE)
    after[partners[::-1]] = ours[::-1]
    after = np.maximum.accumulate(after[:-1])[lone]
    keys = np.array([np.append(np.zeros_like(ours), theirs[lone] + 1), np.append(ours, after)])
    order = np.lexsort(keys)
    return order, np.cumsum(np.diff(keys[:, order], prepend=-2).any(axis=0)) - 1
