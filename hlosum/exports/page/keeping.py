"""Which rows a page keeps of a trace that is too long for it.

Several interests each rank the rows, as if it alone were to fill the page. A row's cost is its
best rank, over that interest's weight, and the cheapest rows stay. That needs only one pass.
"""

from __future__ import annotations

import numpy as np

from hlosum.analysis.diff.estimate import Floats
from hlosum.exports.edges import EdgeCache
from hlosum.exports.page.rows import Rows, bit
from hlosum.exports.view import Arrays
from hlosum.traces.columns import Ints

ROWS = 500_000
"""The most that a page holds. Browsers limit the height of what scrolls."""

_ALARMS = {"nan": 2.0, "differs": 1.0, "non-finite": 0.25}
"""The weight of the first rows with each flag."""
_AROUND_MARKS, _NEXT_STEPS = 8.0, 0.5
_HOPS = 4
"""How far from a mark its dataflow stays whole."""
_CHUNKS = 4096
"""Executions whose rows are held apart. A small array is mostly overhead."""
_BLOCKS = 128
"""A page's worth of an execution that is too long to keep whole is this many blocks."""


class Kept:
    def __init__(self, expected: int) -> None:
        self._expected, self._cache = expected, EdgeCache()
        self.seen = 0
        """How many rows were offered. A row's `id` is its position among those."""
        self._chunks: list[Arrays] = []
        self._edges: list[Ints] = [np.zeros((3, 0), np.int64)]
        self._alarms, self._held, self._limit = dict.fromkeys(_ALARMS, 0), 0, np.inf

    def add(self, rows: Rows, execution: int, turn: int, steps_away: float) -> None:
        """`turn` counts the function's executions, and is 0 for its last too. `steps_away` is
        from the culprit's."""
        size, edges = len(rows), rows.edges(self._cache) if rows.marks else None
        inside = _inside(size)
        cost = min(self._expected * _spread(turn), 2 * steps_away * size / _NEXT_STEPS) + inside
        for flag, weight in _ALARMS.items():
            at = np.flatnonzero(rows.having(flag))
            cost[at] = np.minimum(cost[at], (self._alarms[flag] + np.arange(len(at))) / weight)
            self._alarms[flag] += len(at)
        if edges is not None:
            cost = np.minimum(cost, _by_marks(np.array([*rows.marks.values()]), edges, size))
        # The devices of one place stay together.
        _, starts, which = np.unique(rows.columns["place"], return_index=True, return_inverse=True)
        cost = np.minimum.reduceat(cost, starts)[which] if size else cost
        if len(at := np.flatnonzero(cost < self._limit)):
            own = {"cost": cost[at], "id": self.seen + at, "execution": np.full(len(at), execution)}
            self._chunks.append({name: x[at] for name, x in rows.columns.items()} | own)
            edges = rows.edges(self._cache) if edges is None else edges
            self._edges.append(edges + np.array([[self.seen], [self.seen], [0]]))
            self._held += len(at)
        self.seen += size
        if self._held > 2 * ROWS or len(self._chunks) > _CHUNKS:
            self._prune()

    def finish(self) -> tuple[Arrays, Ints] | None:
        """The rows' columns, and their edges by position. None if there are no rows."""
        if not self._chunks:
            return None
        self._prune()
        columns, edges = self._chunks[0], self._edges[0]
        del columns["cost"]
        edges[:2] = columns["id"].searchsorted(edges[:2])
        return columns, edges

    def _prune(self) -> None:
        names = list(self._chunks[0])
        columns = {name: np.concatenate([x.pop(name) for x in self._chunks]) for name in names}
        if len(columns["cost"]) > ROWS:
            self._limit = max(np.partition(columns["cost"], ROWS)[ROWS], 0)
            kept = columns["cost"] < self._limit
            columns = {name: values[kept] for name, values in columns.items()}
        edges, ids = np.concatenate(self._edges, axis=1), columns["id"]
        held = np.isin(edges[:2], ids)
        loose = edges[:2][held & ~held[::-1]]
        columns["flags"][ids.searchsorted(loose)] |= bit("cut")
        self._chunks, self._edges, self._held = [columns], [edges[:, held.all(axis=0)]], len(ids)


def _spread(number: int) -> float:
    """From 0 to 1. The numbers for which it is below any bound are about evenly spaced."""
    return int(f"{number:032b}"[::-1], 2) / 2**32


def _inside(size: int) -> Floats:
    """What keeping each row of an execution adds: all cost the same, unless there are too many."""
    if size <= ROWS // 4:
        return np.full(size, float(size))
    length = max(1, ROWS // _BLOCKS)
    blocks = [size * _spread(block) for block in range(-(-size // length) - 1)]
    return np.repeat([*blocks, 0.0], length)[:size]


def _by_marks(marks: Ints, edges: Ints, size: int) -> Floats:
    """The marks come first, then their dataflow and the rows near them."""
    cost = np.full(size, np.inf)
    for mark in marks.tolist():
        np.minimum(cost, 2 * abs(np.arange(size) - mark) / _AROUND_MARKS, out=cost)
    reached, rank = np.zeros(size, bool), 0
    reached[marks] = True
    for _ in range(_HOPS):
        new = np.unique(edges[:2][reached[edges[1::-1]] & ~reached[edges[:2]]])
        cost[new] = np.minimum(cost[new], (rank + np.arange(len(new))) * 4.0)
        reached[new], rank = True, rank + len(new)
    cost[marks] = -1
    return cost
