"""Which site of one program is which site of another.

Sites are paired along the dataflow, by ever looser labels. Where an edit breaks the flow, a label
that both programs use equally often picks it up again. Each step is one pass over what is left.
"""

from __future__ import annotations

import re
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable
from functools import cache

import numpy as np

from hlosum.analysis import ops
from hlosum.formats.sites import NONE, Kind, Site, SiteTable
from hlosum.traces.builder import EAGER
from hlosum.traces.columns import Ints

Label = Callable[[Site], Hashable]
_LITERAL = -2
_ALIKE = 0.9
"""The share of both programs' ops that must have a partner."""


def same_program(a: SiteTable, b: SiteTable) -> bool:
    """Whether equal ids are the same site."""
    return a is b or (
        bool(a.fingerprint)
        and (a.level, a.fingerprint, a.schedule) == (b.level, b.fingerprint, b.schedule)
        and len(a.sites) == len(b.sites)
    )


def is_foreign(a: SiteTable, b: SiteTable) -> bool:
    """Whether only one is of a compiled program, so that their ops have nothing in common."""
    return a.fingerprint.startswith(EAGER) != b.fingerprint.startswith(EAGER)


def alike(a: SiteTable, b: SiteTable, sites: Ints, *, shapes: bool = True) -> bool:
    """Whether `sites` pairs nearly all their ops, and with `shapes`, with ops of the same shape."""
    ours, theirs = (
        [i for i, site in enumerate(table.sites) if site.operands and not ops.is_plumbing(site)]
        for table in (a, b)
    )
    paired = [i for i in ours if sites[i] != NONE]
    if shapes:
        paired = [i for i in paired if a.sites[i].shape == b.sites[sites[i]].shape]
    return len(paired) >= _ALIKE * max(len(ours), len(theirs)) and not is_foreign(a, b)


def align(a: SiteTable, b: SiteTable) -> Ints:
    """For each site of `a`, its site in `b`, or `NONE`."""
    if same_program(a, b):
        return np.arange(len(a.sites))
    pairing = _Pairing(a, b)
    if is_foreign(a, b):
        pairing.results()
        return np.array(pairing.forward, np.int64)
    pairing.arguments()
    if a.level != b.level:
        pairing.results()
        pairing.by_count(_across_levels)
    else:
        # A kernel's name says less about its value than an op's does, so its shape has to agree.
        loose = [_place, _shape, _op] if a.level == "op" else [_kernel]
        pairing.by_flow(_exact, by_literals=True)
        pairing.by_flow(_exact)
        pairing.by_flow(_exact, loose[0])
        pairing.by_count(loose[0])
        pairing.by_count(_exact)
        pairing.by_flow(_exact, *loose)
        pairing.results()
        pairing.by_users(loose[-1])
        if a.level == "op":
            pairing.by_count(_shape)
            pairing.by_flow(_exact, *loose)
            pairing.by_users(_op)
    return np.array(pairing.forward, np.int64)


@cache
def _scope(name: str) -> str:
    """A name stack without the function's own name, which an edited copy does not share."""
    return re.sub(r"^p?jit\([^/]*\)/?", "", name)


def _op(site: Site) -> Hashable:
    op = site.fused[-1].op if site.fused else site.origin.op
    # A loop's values are numbered by position, and kernels by a counter.
    if site.kind != Kind.VALUE:
        return site.kind
    return op, site.result


def _shape(site: Site) -> Hashable:
    return _op(site), site.shape


def _place(site: Site) -> Hashable:
    origin = site.fused[-1] if site.fused else site.origin
    return _op(site), _scope(origin.name), origin.text


def _kernel(site: Site) -> Hashable:
    return _place(site), site.shape


def _exact(site: Site) -> Hashable:
    return _place(site), site.shape, site.dtype, site.attributes, len(site.fused)


def _across_levels(site: Site) -> Hashable:
    origin = site.fused[-1] if site.fused else site.origin
    return ops.plain(origin.op), _scope(origin.name), origin.text, site.shape, site.dtype


class _Side:
    def __init__(self, table: SiteTable) -> None:
        self.table, self.sites = table, table.sites
        self.depth: list[int] = table.depth.tolist()
        self.source = list(range(len(table.sites)))
        """Where each value comes from, plumbing aside."""
        for i, site in enumerate(table.sites):
            if site.origin.op == "stablehlo.constant":
                self.source[i] = _LITERAL
            elif ops.is_plumbing(site):
                self.source[i] = self.source[site.operands[0]]
        self._left = [
            i
            for i, site in enumerate(table.sites)
            if self.source[i] != _LITERAL and not site.is_marker and not ops.is_argument(site)
        ]

    def left(self, partners: list[int]) -> list[int]:
        """Constants are not among them: only their users tell them apart."""
        self._left = [i for i in self._left if partners[i] == NONE]
        return self._left

    def literals(self, number: int) -> tuple[str, ...]:
        """The constants among its operands, as they are spelled."""
        constants = (i for i in self.sites[number].operands if self.source[i] == _LITERAL)
        return tuple(self.sites[ops.source(self.table, i)].attributes for i in constants)

    def sources(self, number: int) -> list[int]:
        site = self.sites[number]
        return [self.source[i] for i in site.operands[: 1 if site.kind == Kind.CARRY else None]]


class _Pairing:
    def __init__(self, a: SiteTable, b: SiteTable) -> None:
        self.a, self.b = _Side(a), _Side(b)
        self.forward, self.backward = [NONE] * len(a.sites), [NONE] * len(b.sites)
        self._ordered: Callable[[Iterable[int]], Hashable] = tuple if a.level == "op" else frozenset

    def _pair(self, i: int, j: int) -> None:
        if self.forward[i] == NONE == self.backward[j]:
            self.forward[i], self.backward[j] = j, i

    def arguments(self) -> None:
        """By name first, since JAX drops the arguments that a function does not use."""
        sides = [
            [(i, site) for i, site in enumerate(side.sites) if ops.is_argument(site)]
            for side in (self.a, self.b)
        ]
        names = [{site.origin.name: i for i, site in side} for side in sides]
        if len(sides[0]) != len(sides[1]) and list(map(len, names)) == list(map(len, sides)):
            for name in names[0].keys() & names[1].keys():
                self._pair(names[0][name], names[1][name])
        if len(sides[0]) == len(sides[1]) or not names[0].keys() & names[1].keys():
            theirs = {site.result: j for j, site in sides[1]}
            for i, site in sides[0]:
                if site.result in theirs:
                    self._pair(i, theirs[site.result])

    def results(self) -> None:
        """Results at one position are the same value, whatever ops make them."""
        if len(self.a.table.results) != len(self.b.table.results):
            return
        for i, j in zip(self.a.table.results, self.b.table.results, strict=True):
            if NONE in (i, j) or self.forward[i] == j:
                continue
            if self.forward[i] != NONE:
                self.backward[self.forward[i]] = NONE
            if self.backward[j] != NONE:
                self.forward[self.backward[j]] = NONE
            self.forward[i], self.backward[j] = j, i

    def by_flow(self, *labels: Label, by_literals: bool = False) -> None:
        """Pair sites that share a label and whose operands are paired, or are constants."""
        waiting: dict[Hashable, deque[int]] = defaultdict(deque)
        for j in self.b.left(self.backward):
            context = (
                self.b.depth[j],
                self._ordered(self.b.sources(j)),
                by_literals and self.b.literals(j),
            )
            for label in labels:
                waiting[label, label(self.b.sites[j]), context].append(j)
        for i in self.a.left(self.forward):
            sources = [s if s == _LITERAL else self.forward[s] for s in self.a.sources(i)]
            if NONE in sources:
                continue
            context = self.a.depth[i], self._ordered(sources), by_literals and self.a.literals(i)
            for label in labels:
                queue = waiting.get((label, label(self.a.sites[i]), context))
                while queue and self.forward[i] == NONE:
                    self._pair(i, queue.popleft())
                if self.forward[i] != NONE:
                    break

    def by_count(self, label: Label) -> None:
        """Pair, in order, the sites of each label that both programs have equally many of."""
        groups: dict[Hashable, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
        for k, (side, partners) in enumerate(((self.a, self.forward), (self.b, self.backward))):
            for i in side.left(partners):
                if side.source[i] == i:
                    groups[label(side.sites[i]), side.depth[i]][k].append(i)
        for ours, theirs in groups.values():
            if len(ours) == len(theirs):
                for i, j in zip(ours, theirs, strict=True):
                    self._pair(i, j)

    def by_users(self, label: Label) -> None:
        """Pair the operands of paired sites, last first."""
        for user in reversed(range(len(self.forward))):
            if self.forward[user] == NONE:
                continue
            ours, theirs = self.a.sites[user], self.b.sites[self.forward[user]]
            if len(ours.operands) != len(theirs.operands) or label(ours) != label(theirs):
                continue
            for i, j in zip(ours.operands, theirs.operands, strict=True):
                if (
                    self.forward[i] == NONE
                    and self.a.depth[i] == self.b.depth[j]
                    and label(self.a.sites[i]) == label(self.b.sites[j])
                ):
                    self._pair(i, j)
