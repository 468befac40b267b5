"""One run's dataflow: which execution of which site an operand is, through loops and branches."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from hlosum.formats import dtypes
from hlosum.formats.sites import NONE, Kind
from hlosum.traces.columns import Columns, Ints

Node = tuple[int, int]
"""A site and a frame. It need not have a record."""

_BLOCK = 512
"""How many sites have their operands worked out together, when one is asked for."""


class Flow:
    """`back` and `records` take arrays of nodes, and the other methods one node.

    A loop's state passes straight over the frames in `passed_over`.
    """

    def __init__(self, columns: Columns, passed_over: NDArray[np.bool_] | None = None) -> None:
        self.columns, self.sites = columns, columns.table.sites
        self._table, self._frames, self._passed_over = columns.table, columns.frames, passed_over
        self._blocks: dict[tuple[int, int], dict[int, list[Node]]] = {}

    def node(self, index: int) -> Node:
        return int(self.columns.site[index]), int(self.columns.frame[index])

    @cached_property
    def _sorted(self) -> tuple[Ints, Ints]:
        keys = self.columns.frame * len(self.sites) + self.columns.site
        order = np.argsort(keys, kind="stable")
        return np.append(keys[order], np.iinfo(np.int64).max), np.append(order, NONE)

    def records(self, site: Ints, frame: Ints) -> Ints:
        """The position of each node's record, or `NONE`."""
        (keys, order), wanted = self._sorted, frame * len(self.sites) + site
        at = keys.searchsorted(wanted)
        return np.where(keys[at] == wanted, order[at], NONE)

    def index(self, node: Node) -> int | None:
        """The position of its record."""
        found = int(self.records(*node))  # type: ignore[arg-type]
        return None if found == NONE else found

    def at(self, site: int, iteration: tuple[int, ...]) -> Node | None:
        loop, trips = self.sites[site].loop, self._frames.iterations[:, : len(iteration)]
        if trips.shape[1] < len(iteration):
            return None
        found = np.flatnonzero((self._frames.loop == loop) & (trips == iteration).all(axis=1))
        return (site, int(found[0])) if len(found) else None

    @cached_property
    def _runs(self) -> tuple[Ints, Ints, Ints]:
        """The frames sorted by run of a loop, each one's key for that run; and the trip before."""
        runs = self._run_key(self._frames.parent, self._frames.loop)
        order = np.argsort(runs, kind="stable")
        kept = order if self._passed_over is None else order[~self._passed_over[order]]
        previous = np.zeros_like(runs)
        previous[kept] = np.roll(kept, 1)
        return order, runs[order], previous

    def trips(self, loop: int, outer: int) -> Ints:
        """The frames of one run of a loop, in order."""
        order, runs, _ = self._runs
        key = self._run_key(np.array(outer), np.array(loop))
        return order[runs.searchsorted(key) : runs.searchsorted(key, side="right")]

    def _run_key(self, outer: Ints, loop: Ints) -> Ints:
        return outer * (len(self.sites) + 1) + loop + 1

    @cached_property
    def _depths(self) -> tuple[Ints, Ints]:
        """Of each frame, and of each site. A loop that is skipped has no frames, and no depth."""
        loop, framed = self._table.column("loop"), np.zeros(len(self.sites) + 1, np.int64)
        for i in np.flatnonzero(self._table.column("kind") == Kind.ENTER).tolist():
            framed[i] = framed[loop[i]] + (not self.sites[i].skip)
        return (self._frames.iterations != NONE).sum(axis=1), framed[loop]

    def _outwards(self, site: Ints, frame: Ints) -> Ints:
        of_frames, of_sites = self._depths
        while (deeper := of_frames[frame] > of_sites[site]).any():
            frame = np.where(deeper, self._frames.parent[frame], frame)
        return frame

    def seen_from(self, number: int, frame: int) -> Node:
        """The site's execution that code in `frame` reads."""
        return number, int(self._outwards(np.array(number), np.array(frame)))

    def back(self, site: Ints, frame: Ints) -> tuple[Ints, Ints, Ints]:
        """The operands of some nodes: for each, the node's position, its site and its frame."""
        table, frames, (starts, flat) = self._table, self._frames, self._table.operands
        count = starts[site + 1] - starts[site]
        which = np.repeat(np.arange(len(site)), count)
        nth = np.arange(len(which)) - (np.cumsum(count) - count)[which]
        site, frame, count, loop = site[which], frame[which], count[which], table.column("loop")
        operand, kind = flat[starts[site] + nth], table.column("kind")[site]

        order, runs, previous = self._runs
        carry = (kind == Kind.CARRY) & (frames.loop[frame] == loop[site]) & (count == 2)
        keep = ~carry | ((nth == (frames.trip[frame] > 0)) & (operand != site))
        frame = np.where(carry & (nth == 1), previous[frame], frame)
        run = self._run_key(frame, loop[operand])
        last = runs.searchsorted(run, side="right") - 1
        frame = np.where((kind == Kind.EXIT) & (runs[last] == run), order[last], frame)
        frame = self._outwards(operand, frame)

        arm = np.flatnonzero((kind == Kind.MERGE) & (nth > 0) & (table.level == "op"))
        chooser = self.records(operand[arm - nth[arm]], frame[arm - nth[arm]])
        if len(arm := arm[chooser != NONE]):
            choice, arms = self.columns.take(chooser[chooser != NONE]), count[arm] - 1
            chosen = np.where(choice.dtype == dtypes.NUMBERS["bool"], 1 - choice.min, choice.min)
            keep[arm] = nth[arm] - 1 == np.where((chosen >= 0) & (chosen < arms), chosen, arms - 1)
        return which[keep], operand[keep], frame[keep]

    def operands(self, node: Node) -> list[Node]:
        """Of a branch's result: the chooser, and the arm that it chose, if that is on record."""
        number, frame = node
        if (block := self._blocks.get((number // _BLOCK, frame))) is None:
            block = self._blocks[number // _BLOCK, frame] = {}
            first, depths = number - number % _BLOCK, self._depths[1]
            sites = first + np.flatnonzero(depths[first : first + _BLOCK] == depths[number])
            which, *found = self.back(sites, np.full(len(sites), frame))
            for user, *operand in zip(*(x.tolist() for x in (sites[which], *found)), strict=True):
                block.setdefault(user, []).append((operand[0], operand[1]))
        return block.get(number, [])

    def recorded(self, node: Node) -> Node | None:
        """The node that has a record of this node's value."""
        while not self.sites[node[0]].has_records:
            operands = self.operands(node)
            if self.sites[node[0]].kind not in (Kind.CARRY, Kind.EXIT) or len(operands) != 1:
                return None
            node = operands[0]
        return node

    def upstream(
        self, node: Node, known: Callable[[int], bool], limit: int = 2000
    ) -> tuple[list[int], list[Node]]:
        """The nearest records behind `node` that are `known`, and the nodes passed on the way."""
        found: list[int] = []
        passed: list[Node] = []
        seen, pending = {node}, [node]
        while pending and len(passed) < limit:
            for operand in self.operands(pending.pop()):
                if operand in seen:
                    continue
                seen.add(operand)
                index = self.index(operand)
                if index is not None and known(index):
                    found.append(index)
                elif index is not None or not self.sites[operand[0]].has_records:
                    passed.append(operand)
                    pending.append(operand)
        return found, passed
