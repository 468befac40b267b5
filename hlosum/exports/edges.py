"""The edges between a log's records, past the values that have none."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hlosum.formats.sites import NONE, Kind, SiteTable
from hlosum.traces import order
from hlosum.traces.columns import Columns, Ints
from hlosum.traces.flow import Flow

_REACH = 6
"""How many values without a record an edge may pass through."""


class Edges(NamedTuple):
    user: Ints
    operand: Ints
    """Positions in the columns, sorted by user."""
    crosses: NDArray[np.bool_]
    """For each edge, whether it passes a collective, and so starts on other devices too."""
    unseen: NDArray[np.bool_]
    """For each record, whether it depends on something that no edge leads to."""


class EdgeCache:
    """Most logs of a program take the path of the one before, and so have its edges."""

    def __init__(self) -> None:
        self._latest: dict[SiteTable, tuple[Columns, Edges]] = {}

    def of(self, columns: Columns) -> Edges:
        latest = self._latest.get(table := columns.table)
        if latest and order.same_path(latest[0], columns):
            return latest[1]
        edges = edges_of(columns)
        # Arms that only pass on different operands leave the same records.
        if not (table.level == "op" and (table.column("kind") == Kind.MERGE).any()):
            self._latest[table] = columns, edges
        return edges


def edges_of(columns: Columns) -> Edges:
    table, flow, unseen = columns.table, Flow(columns), np.zeros(len(columns), bool)
    user, site, frame = np.arange(len(columns)), columns.site, columns.frame
    users, operands, crossings = [], [], []
    collective = table.column("collective") > 0
    crosses = collective[site]
    for _ in range(_REACH + 1):
        which, site, frame = flow.back(site, frame)
        user, crosses, found = user[which], crosses[which], flow.records(site, frame)
        users.append(user[found != NONE])
        operands.append(found[found != NONE])
        crossings.append(crosses[found != NONE])
        # A site that has records, but none here, is in a branch that did not run.
        on = np.flatnonzero(table.column("has_records")[site] == 0)
        unseen[user[on[np.diff(table.operands[0])[site[on]] == 0]]] = True
        # Paths that part and meet again would multiply.
        on = on[np.lexsort((site[on], frame[on], user[on]))]
        on = on[np.diff([user[on], frame[on], site[on]], prepend=NONE).any(axis=0)]
        user, site, frame = user[on], site[on], frame[on]
        crosses = crosses[on] | collective[site]
        if not len(on):
            break
    unseen[user] = True
    user, operand = np.concatenate(users), np.concatenate(operands)
    by_user = np.argsort(user, kind="stable")
    return Edges(user[by_user], operand[by_user], np.concatenate(crossings)[by_user], unseen)
