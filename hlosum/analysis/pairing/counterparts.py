"""Which function of one run is which function of another."""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple

from hlosum.analysis import ops
from hlosum.formats.sites import NONE
from hlosum.traces.function import Function
from hlosum.traces.part import Part

Execution = list[Part]
"""One call of one function: a part for each device."""
Pair = tuple[Execution, Execution]
_Calls = dict[Function, list[Execution]]


class Match(NamedTuple):
    """The calls of one function in each run."""

    a: list[Execution]
    b: list[Execution]
    unordered: bool = False
    """Whether steps mean nothing across the runs, as when a pool deals tasks to its workers."""

    def by_step(self, offset: int = 0) -> list[Pair]:
        """`offset` is a step of `a` less its partner's."""
        theirs = dict(_numbered(self.b, offset))
        return [(each, theirs[key]) for key, each in _numbered(self.a, 0) if key in theirs]


def _numbered(calls: list[Execution], offset: int) -> Iterator[tuple[Hashable, Execution]]:
    """Steps repeat in XLA's dumps."""
    seen = Counter[int]()
    for each in calls:
        yield (each[0].step + offset, seen[each[0].step]), each
        seen[each[0].step] += 1


def function_of(execution: Execution) -> Function:
    """Outside a recording, and in one of version 1, only its name is known."""
    return execution[0].function or Function(execution[0].table.name)


def matches(a: Sequence[Execution], b: Sequence[Execution]) -> list[Match]:
    """By the strongest likeness that singles a partner out. A function with none stays alone."""
    described = all(each[0].function for each in (*a[:1], *b[:1]))
    ours, theirs = (_by_function(side, described) for side in (a, b))
    names = [Counter(function.name for function in side) for side in (ours, theirs)]

    def by_name(function: Function, calls: list[Execution]) -> Hashable:
        if not described or (
            function.name != "<lambda>" and all(n[function.name] == 1 for n in names)
        ):
            return function.name
        if function.name == "<lambda>":
            return function
        return function.name, _place(function)[0], _signature(calls[0])

    found: list[Match] = []
    for likeness, same_module in (
        (lambda f, _: (f.name, _place(f), f.program), True),
        (lambda f, _: (f.name, f.program), True),
        (lambda f, _: (f.name, _place(f)) if f.file else f, False),
        (by_name, False),
        (lambda f, _: f.program or f.name, True),
    ):
        found += _take(ours, theirs, likeness, same_module)
    if not found and len(ours) == len(theirs):  # two programs that were given to be compared
        return [Match(x, y) for x, y in zip(ours.values(), theirs.values(), strict=True)]
    return found


def _by_function(side: Sequence[Execution], described: bool) -> _Calls:
    calls = defaultdict(list)
    for each in side:
        calls[function_of(each) if described else Function(each[0].table.name)].append(each)
    return calls


def _take(
    ours: _Calls,
    theirs: _Calls,
    likeness: Callable[[Function, list[Execution]], Hashable],
    same_module: bool,
) -> Iterator[Match]:
    """Remove the functions that are alike. Several such pair in the order of their first calls."""
    groups: dict[Hashable, tuple[list[Function], list[Function]]] = defaultdict(lambda: ([], []))
    for k, side in enumerate((ours, theirs)):
        for function, calls in side.items():
            groups[function.rank, likeness(function, calls)][k].append(function)
    for xs, ys in groups.values():
        pooled = any(len({function.pid for function in some}) > 1 for some in (xs, ys))
        if len(xs) == len(ys) and not pooled:
            yield from (Match(ours.pop(x), theirs.pop(y)) for x, y in zip(xs, ys, strict=True))
        elif xs and ys and (same_module or pooled):
            yield Match(_pooled(ours, xs), _pooled(theirs, ys), unordered=True)


def _pooled(side: _Calls, functions: list[Function]) -> list[Execution]:
    calls = [each for function in functions for each in side.pop(function)]
    return sorted(calls, key=lambda each: each[0].call)


def _place(function: Function) -> tuple[str, int]:
    """Two runs may come from two checkouts."""
    return os.path.basename(function.file), function.line


def _signature(execution: Execution) -> Hashable:
    table = execution[0].table
    given = takewhile(ops.is_argument, table.sites)
    results = (table.sites[i] for i in table.results if i != NONE)
    return tuple((s.origin.name, s.shape) for s in given), tuple(s.shape for s in results)
