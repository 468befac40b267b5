"""Walking back along non-finite values in one log, to where they were made.

A NaN that goes through a `select` or a slice may be only one of several in its operand. Counts
settle most such cases. For the others the walk keeps a chance, and follows single elements if it
is given the values.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hlosum.analysis import ops
from hlosum.analysis.diff.estimate import Mask
from hlosum.analysis.nan import elements, indices, origins
from hlosum.analysis.nan.origins import NAN, Operands, Stats
from hlosum.formats.sites import NONE, Kind
from hlosum.traces.flow import Flow, Node

_LIKELY = 0.99  # a chance that is an estimate stays below certainty


class Demand(NamedTuple):
    """Which of a value's NaNs or infs reach the place where the walk started."""

    chance: float = 1.0
    """That any given one does."""
    some: bool = True
    """Whether at least one surely does."""
    mask: Mask | None = None
    """Exactly which, where the values are at hand. Then `chance` is 1."""

    def joined(self, other: Demand) -> Demand:
        if self.mask is not None and other.mask is not None:
            return Demand(mask=self.mask | other.mask)
        for each in (self, other):
            if each.chance == 1 and each.mask is None:
                return each
        return Demand(min(_LIKELY, max(self.chance, other.chance)), self.some or other.some)


class Source(NamedTuple):
    node: Node
    record: int
    """Its position in the columns."""
    what: str
    kind: str
    demand: Demand


class Walk:
    def __init__(self, flow: Flow, values: Mapping[Node, NDArray[Any]]) -> None:
        self.flow, self._columns, self._values, self._sites = flow, flow.columns, values, flow.sites
        self.users: dict[tuple[Node, str], Node] = {}
        """For each node passed, the next one on its NaN's or inf's way to the start."""
        self._lossless: set[Node] = set()
        self.visited: set[int] = set()
        """Sites."""
        self.unsure: dict[Node, None] = {}
        """The values that would settle what counts could not, nearest to the results first."""

    def stats(self, node: Node) -> Stats | None:
        node = self.flow.recorded(node) or node
        if (index := self.flow.index(node)) is None:
            return None
        c = self._columns
        counts = int(c.nan_count[index]), int(c.inf_count[index]), int(c.zero_count[index])
        return Stats(self._sites[node[0]], *counts, float(c.min[index]), float(c.max[index]))

    def operands(self, node: Node) -> Operands:
        return [self.stats(each) for each in self.flow.operands(node)]

    def carriers(self, starts: Iterable[Node], what: str) -> dict[Node, list[Node]]:
        """The nodes behind `starts` that hold some, or may, with their operands. Operands first."""
        found: dict[Node, list[Node]] = {}
        seen: set[Node] = set()
        pending: list[tuple[Node, list[Node] | None]] = [(node, None) for node in starts]
        while pending:
            node, operands = pending.pop()
            recorded = self._sites[node[0]].has_records
            if operands is not None:
                own = recorded and (self._buffer(node) is None or self._holds(node, what))
                if own or any(each in found for each in operands):
                    found[node] = operands
            elif node not in seen:
                seen.add(node)
                if self._holds(node, what) if recorded else self._is_float(node):
                    operands = self.flow.operands(node)
                    pending += [(node, operands), *((each, None) for each in operands)]
                elif (buffer := self._buffer(node)) is not None:
                    operands = [self.flow.operands(node)[buffer]]
                    pending += [(node, operands), (operands[0], None)]
        return found

    def _holds(self, node: Node, what: str) -> bool:
        return (index := self.flow.index(node)) is not None and bool(self._counts(what)[index])

    def _counts(self, what: str) -> NDArray[np.int64]:
        return self._columns.nan_count if what == NAN else self._columns.inf_count

    def _buffer(self, node: Node) -> int | None:
        """If a kernel's record is only of the part that it wrote: the operand with the rest."""
        site = self._sites[node[0]]
        if not site.fused or site.loop == NONE or "dynamic_update_slice" not in ops.inside(site):
            return None
        wholes = (
            i
            for i, operand in enumerate(self._sites[number] for number in site.operands)
            if operand.kind == Kind.CARRY and operand.dtype == site.dtype
            if operand.size > site.size
        )
        return next(wholes, None)

    def _stacked(self, result: Node, what: str) -> set[Node]:
        """The unobserved updates behind a loop's result, if the counts show that none of them
        wrote over a NaN or an inf."""
        updates, node = set[Node](), self.flow.operands(result)[0]
        if self._sites[loop := self._sites[node[0]].loop].skip:
            return updates
        while not self._sites[node[0]].has_records and (operands := self.flow.operands(node)):
            if ops.inside(self._sites[node[0]]) == ["dynamic_update_slice"]:
                updates.add(node)
            node = operands[0]
        trips, total = self.flow.trips(loop, result[1]), 0
        for number in {number for number, _ in updates}:
            found = self.flow.records(np.array(self._sites[number].operands[1]), trips)
            total += int(self._counts(what)[found[found != NONE]].sum())
        start, end = self.stats(node), self.stats(result)
        return updates if start and end and start.count(what) + total == end.count(what) else set()

    def _is_float(self, node: Node) -> bool:
        dtype = self._sites[node[0]].dtype
        return not dtype or ops.epsilon(dtype) > 0

    def sources(self, starts: Mapping[Node, Demand], what: str) -> list[Source]:
        self._lossless = set()
        carriers, demands, found = self.carriers(starts, what), dict(starts), []
        for node in reversed(carriers):
            if node not in demands:
                continue
            demand, operands = demands.pop(node), carriers[node]
            site, index = self._sites[node[0]], self.flow.index(node)
            self.visited.add(node[0])
            live = [i for i, each in enumerate(operands) if each in carriers]
            passed, own = self._step(node, operands, live, demand, what)
            for i, share in passed.items():
                # A constant's own line says little: the op that lets it through is the place.
                literal = ops.is_literal(self._columns.table, operands[i][0])
                if literal and index is not None and not (site.kind or ops.is_plumbing(site)):
                    filled = what == NAN and indices.gather_behind(self.flow, node)
                    found.append(
                        Source(node, index, what, "index" if filled else "constant", share)
                    )
                    continue
                held = demands.get(operands[i])
                if held is None or (share.some, share.chance) >= (held.some, held.chance):
                    self.users[operands[i], what] = node
                demands[operands[i]] = share if held is None else held.joined(share)
            if own is not None and index is not None:
                found.append(self._source(node, index, what, own))
        return found

    def _source(self, node: Node, index: int, what: str, demand: Demand) -> Source:
        site, operands = self._sites[node[0]], self.operands(node)
        if ops.widens(self._columns.table, node[0]) and (narrow := operands[0]):
            # It makes nothing, but XLA may hand it its operand from before that was rounded.
            (before,) = self.flow.operands(node)
            if narrow.site.kind == Kind.VALUE and (at := self.flow.index(before)) is not None:
                return self._source(before, at, NAN if narrow.nan else what, demand)
        if ops.is_argument(site):
            kind = "argument"
        elif ops.is_literal(self._columns.table, node[0]):
            kind = "constant"
        else:
            kind = origins.kind_of(site, operands, what)
            plain = origins.LIKELY[NAN][0].isdisjoint(ops.inside(site)) and kind != "overflow"
            if what == NAN and site.fused and plain and indices.fills(site, operands):
                kind = "index"
        return Source(node, index, what, kind, demand)

    def unseen(self, node: Node) -> Iterator[int]:
        """The sites just before a node that could have made a NaN and left no record."""
        for number in sorted({n for n, _ in self.flow.upstream(node, lambda _: True, 200)[1]}):
            site = self._sites[number]
            if site.kind == Kind.VALUE and site.dtype and ops.epsilon(site.dtype):
                yield number

    def _step(
        self, node: Node, operands: list[Node], live: list[int], demand: Demand, what: str
    ) -> tuple[dict[int, Demand], Demand | None]:
        """The demand on each operand, and on what the op itself makes."""
        site = self._sites[node[0]]
        whole = demand if demand.mask is None else Demand(_LIKELY, False)
        if site.kind == Kind.EXIT and live:
            self._lossless |= self._stacked(node, what)
        if live and (site.kind in (Kind.CARRY, Kind.EXIT) or node in self._lossless):
            return dict.fromkeys(live, demand if node not in self._lossless else whole), None
        buffer = self._buffer(node)
        if buffer is not None and not self._holds(node, what):
            return {0: demand}, None  # `carriers` followed only the buffer
        if buffer in live:
            passed, own = self._step(node, operands, [i for i in live if i != buffer], demand, what)
            return {buffer: demand, **passed}, own
        if what != NAN and ops.inside(site) in (["reduce"], ["reduce_window"]):
            live = [i for i in live if i < len(operands) // 2] or live  # not where a maximum starts
        if not live:
            return {}, demand
        hides = origins.hides(site, what)
        partial = hides or demand.chance < 1 or demand.mask is not None
        if partial and (exact := self._by_elements(node, operands, live, demand, what)):
            return exact
        value, given = self.stats(node), [self.stats(each) for each in operands]
        if demand.mask is not None:
            every = value is not None and demand.mask.sum() == value.count(what)
            demand = Demand() if every else Demand(_LIKELY)
        passed, own = self._by_counts(value, given, live, demand, what, hides)
        if demand.chance < 1 or any(each.chance < 1 for each in passed.values()):
            wanted = [node, *(operands[i] for i in (*live, *elements.steering(site)))]
            self.unsure |= dict.fromkeys(filter(None, map(self.flow.recorded, wanted)))
        return passed, own

    def _by_counts(
        self,
        value: Stats | None,
        given: Operands,
        live: list[int],
        demand: Demand,
        what: str,
        hides: bool,
    ) -> tuple[dict[int, Demand], Demand | None]:
        alone = len(live) == 1
        if value is None:
            chance = min(demand.chance, _LIKELY if hides else 1)
            return dict.fromkeys(live, Demand(chance, demand.some and alone)), None
        clean = value._replace(nan=0, inf=0)
        known = [clean if x is None and i not in live else x for i, x in enumerate(given)]
        shares = origins.shares(value, known, what)
        live = [i for i in live if shares[i][1]]
        # A kernel can hide the NaNs that it is given and make others.
        adds = not live or origins.adds(value, given, what)
        maybe = hides and not ops.MOVING.issuperset(ops.inside(value.site))
        alone, passed = len(live) == 1 and not adds and not maybe, {}
        for i in live:
            (least, most), operand = shares[i], given[i]
            total = most + hides if operand is None else operand.count(what)
            share = 1.0 if least == total else min(_LIKELY, (least + most) / 2 / total)
            some = (demand.chance == 1 and least > 0) or (demand.some and alone)
            passed[i] = Demand(demand.chance * share, some)
        if adds:
            return passed, demand._replace(some=demand.chance == 1 or (demand.some and not live))
        return passed, Demand(0, False) if maybe and value.site.fused else None

    def _by_elements(
        self, node: Node, operands: list[Node], live: list[int], demand: Demand, what: str
    ) -> tuple[dict[int, Demand], Demand | None] | None:
        if node not in self._values or demand.chance < 1:
            return None
        site, test = self._sites[node[0]], np.isnan if what == NAN else np.isinf
        values = [self._values.get(self.flow.recorded(each) or each) for each in operands]
        shapes = [self._sites[number].shape for number, _ in operands]
        own = np.asarray(test(self._values[node])) if demand.mask is None else demand.mask
        wanted, passed, op = own, {}, ops.plain(site.origin.op)
        for i in live:
            value, taken = values[i], elements.sources(site, wanted, i, shapes, values)
            if value is None or taken is None:
                return None
            if what != NAN and op in ops.ELEMENTWISE | {"reduce"} and origins.hides(site, what):
                result = np.asarray(self._values[node])
                signs = {bool(x > 0) for x in np.unique(result[wanted].astype(np.float64))}
                taken = taken & np.isin(value > 0, list(signs))
            if (mask := np.asarray(taken & test(value))).any() and not (
                what != NAN and op == "divide" and i
            ):
                passed[i] = Demand(mask=mask)
                own = own & ~mask if op in ops.ELEMENTWISE else np.zeros_like(own)
        return passed, Demand(mask=np.asarray(own)) if own.any() else None
