"""Root causes: the differing records that no other difference leads to.

The work is done per site, not per record. A site is tainted from its first differing record on,
and one that was not compared is tainted as soon as an operand is. A site is a root if it differs
before any of its operands is tainted. That can miss a second cause hidden behind a first, but it
never names a consequence.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from hlosum.analysis import ops
from hlosum.analysis.diff.estimate import Mask
from hlosum.analysis.diff.pairs import BITS, RANGES, Alignment, Pairs
from hlosum.formats.sites import NONE, Kind, SiteTable
from hlosum.traces.columns import Columns, Ints

NEVER = np.iinfo(np.int64).max


class Graph:
    """A table's edges, from operands to users."""

    def __init__(self, table: SiteTable) -> None:
        self.size, self._sites = len(table.sites), table.sites
        self.kind = table.column("kind")
        self.tail, self.head = table.edges()
        if rereads := self._reread_edges():
            tails, heads = zip(*rereads, strict=True)
            self.tail, self.head = np.append(self.tail, tails), np.append(self.head, heads)
        self.windows = np.zeros(self.size, bool)
        """Kernels of which only the part just written may be on record."""
        if table.level == "kernel":
            for i in np.flatnonzero(table.column("loop") != NONE).tolist():
                self.windows[i] = "dynamic_update_slice" in ops.inside(table.sites[i])

    def _reread_edges(self) -> list[tuple[int, int]]:
        """A kernel sees what was read just before it, and a reread what the last one saw."""
        edges, latest = [], dict[int, int]()
        for i in np.flatnonzero(self.kind >= Kind.BEFORE).tolist():
            site = self._sites[i]
            for operand in site.operands:
                edges += [(latest[operand], i)] if operand in latest else []
                latest[operand] = i
            user = i + 1
            while site.kind == Kind.BEFORE and user < self.size:
                if self._sites[user].origin != site.origin:
                    break
                edges += [(i, user)] if self._sites[user].kind == Kind.VALUE else []
                user += 1
        return edges

    def earliest_operand(self, times: Ints) -> Ints:
        earliest = np.full(self.size, NEVER)
        np.minimum.at(earliest, self.head, times[self.tail])
        return earliest

    def spread(self, times: Ints, through: Mask, *, backwards: bool = False) -> Ints:
        """Give each site of `through` the earliest time that reaches it."""
        tail, head = (self.head, self.tail) if backwards else (self.tail, self.head)
        tail, head = tail[through[head]], head[through[head]]
        if not len(tail):
            return times
        order = np.argsort(tail, kind="stable")
        starts = tail[order].searchsorted(np.arange(self.size + 1))
        seeds = np.flatnonzero((times != NEVER) & (np.diff(starts) > 0))
        users, bounds, result = head[order].tolist(), starts.tolist(), times.tolist()
        for seed in seeds[np.argsort(times[seeds], kind="stable")].tolist():
            time, pending = result[seed], [seed]
            if time < times[seed]:
                continue
            while pending:
                site = pending.pop()
                for user in users[bounds[site] : bounds[site + 1]]:
                    if result[user] > time:
                        result[user] = time
                        pending.append(user)
        return np.array(result, np.int64)


_graphs: WeakKeyDictionary[SiteTable, Graph] = WeakKeyDictionary()


def graph_of(table: SiteTable) -> Graph:
    if table not in _graphs:
        _graphs[table] = Graph(table)
    return _graphs[table]


class Onset(NamedTuple):
    """All that is kept of one device's pairs: each differing site's first differing record."""

    sites: Ints
    starts: Ints
    detoured: Ints
    """Loops that made other trips in the other run."""

    def times(self, size: int) -> Ints:
        times = np.full(size, NEVER)
        times[self.sites] = self.starts
        return times


def onset(pairs: Pairs, differs: Mask) -> Onset:
    table = pairs.alignment.a
    times = np.full(len(table.sites), NEVER)
    np.minimum.at(times, pairs.a.site[differs], pairs.index_a[differs])
    sites = np.flatnonzero(times != NEVER)
    detoured = np.zeros(0, np.int64)
    if pairs.one_sided:
        ran, theirs = _counts(pairs.columns_a), np.append(_counts(pairs.columns_b), 0)
        paired, observed = _counts(pairs.a), pairs.alignment.observed
        uneven = (observed != NONE) & ((ran != paired) | (theirs[observed] != paired))
        detoured = np.unique(table.column("loop")[uneven])
    return Onset(sites, times[sites], detoured)


def _counts(columns: Columns) -> Ints:
    return np.bincount(columns.site, minlength=len(columns.table.sites))


class Roots:
    """The root causes among one execution's devices."""

    def __init__(
        self, alignment: Alignment, onsets: Sequence[Onset], *, by_estimate: bool = False
    ) -> None:
        """With `by_estimate`, a site that does not differ is taken to agree, though not by bits."""
        self._table, self._onsets = alignment.a, onsets
        self.graph = graph_of(alignment.a)
        vague = alignment.how == RANGES if by_estimate else alignment.how != BITS
        self.through = (alignment.observed == NONE) | vague | self.graph.windows
        """Sites whose records do not prove that their values agree."""

    @cached_property
    def _anywhere(self) -> Ints:
        """When each site is first tainted on any device."""
        times = np.full(self.graph.size, NEVER)
        for each in self._onsets:
            times = np.minimum(times, self._seeds(each))
        return self.graph.spread(times, self.through)

    def _seeds(self, own: Onset) -> Ints:
        """After other trips, a loop's unobserved result is tainted though no pair differs."""
        graph, times = self.graph, own.times(self.graph.size)
        if len(own.detoured) and len(own.starts):
            left = np.isin(self._table.column("loop")[graph.tail], own.detoured)
            exits = graph.head[left & ((graph.kind == Kind.EXIT) & self.through)[graph.head]]
            times[exits] = np.minimum(times[exits], own.starts.min())
        return times

    def on(self, device: int, tainted: Mask | None = None) -> Ints:
        """The roots' positions in that device's columns, in order. `tainted` sites never agreed."""
        graph, table, own = self.graph, self._table, self._onsets[device]
        first = own.times(graph.size)
        seeds = self._seeds(own) if tainted is None else np.where(tainted, NONE, self._seeds(own))
        outside = np.full(graph.size, NEVER)
        if len(self._onsets) > 1:
            outside = np.where(
                table.column("collective") > 0, graph.earliest_operand(self._anywhere), NEVER
            )
            # Devices may make different trips, so their positions compare only inside a loop.
            outside[(outside != NEVER) & (table.column("loop") == NONE)] = NONE
            seeds = np.where(self.through, np.minimum(seeds, outside), seeds)
        before = np.minimum(graph.earliest_operand(graph.spread(seeds, self.through)), outside)
        sites = own.sites[own.starts <= before[own.sites]]
        start = own.starts.min(initial=NEVER)
        unsure = sites[first[sites] > start]
        unsure = unsure[graph.kind[unsure] > Kind.VALUE] if table.measured else unsure
        following = [i for i in unsure.tolist() if self._follows(i, own)]
        return np.sort(first[np.setdiff1d(sites, following)])

    def _follows(self, number: int, own: Onset) -> bool:
        """Whether an earlier difference reaches it in a way that its operands do not show."""
        site = self._table.sites[number]
        if not site.operands:  # a buffer read with no word of who wrote it
            return True
        operands = [self._table.sites[i] for i in site.operands]
        if site.kind == Kind.EXIT:
            return operands[0].loop in own.detoured
        return not self._table.measured and any(each.skip for each in operands)

    def reaching(self, results: Sequence[int]) -> Mask:
        """Sites from which differences lead all the way to one of those sites."""
        tainted, times = self._anywhere != NEVER, np.full(self.graph.size, NEVER)
        times[list(results)] = 0
        return self.graph.spread(times, tainted, backwards=True) == 0
