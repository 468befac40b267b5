"""Searching by halves, where each test is a run or a compile."""

from __future__ import annotations

import heapq
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from functools import partial


def first_needed[T](items: Sequence[T], works: Callable[[Sequence[T]], bool]) -> int:
    """The index that ends the shortest prefix which works, given that all the items do."""
    return bisect_left(range(len(items) - 1), True, key=lambda last: works(items[: last + 1]))


def fewest[T](items: Sequence[T], works: Callable[[Sequence[T]], bool], limit: int = 4) -> list[T]:
    """A set that works, as all the items do, from as early in the list as can be.

    It has nothing to spare, unless it takes more than `limit`.

    >>> fewest(range(100), lambda chosen: {7, 40} <= set(chosen))
    [40, 7]
    """
    needed: list[T] = []
    while items and len(needed) < limit:
        last = first_needed(items, partial(_with, needed, works))
        needed, items = [*needed, items[last]], items[:last]
        if not items or works(needed):
            return needed
    return [*needed, *items]


def _with[T](known: list[T], works: Callable[[Sequence[T]], bool], more: Sequence[T]) -> bool:
    return works([*known, *more])


def heaviest[T](
    items: Sequence[T], weight: Callable[[Sequence[T]], float], singly: int
) -> Iterator[tuple[T, float]]:
    """The items with their weights, heaviest first, given that a group outweighs its members.

    After the first `singly`, groups are no longer split, and their members share their weight.

    >>> next(heaviest([1, 9, 3, 4], sum, 1))
    (9, 9)
    """
    groups = [(-weight(items), 0, len(items))] if items else []
    while groups:
        negated, start, stop = heapq.heappop(groups)
        if stop - start == 1 or singly <= 0:
            singly -= 1
            yield from ((item, -negated) for item in items[start:stop])
        else:
            middle = (start + stop) // 2
            for a, b in ((start, middle), (middle, stop)):
                heapq.heappush(groups, (-weight(items[a:b]), a, b))
