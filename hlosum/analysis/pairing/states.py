"""What a recorded call was given and what it gave, as checksums."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from hlosum.analysis import ops
from hlosum.analysis.pairing.counterparts import Execution, Pair
from hlosum.formats.sites import SiteTable


class State(NamedTuple):
    arguments: tuple[tuple[int, ...], ...]
    """For each one that was observed, its checksum on each device."""
    results: frozenset[int]


def of(execution: Execution) -> State:
    given, results = [], set()
    for part in execution:
        site, checksum = part.columns.site, part.columns.checksum
        given.append(checksum[site < _argument_count(part.table)].tolist())
        results.update(checksum[np.isin(site, part.table.results)].tolist())
        part.release()
    return State(tuple(zip(*given, strict=False)), frozenset(results))


@lru_cache(maxsize=64)
def _argument_count(table: SiteTable) -> int:
    sites = table.sites
    return next((i for i in range(len(sites)) if not ops.is_argument(sites[i])), len(sites))


def carried(before: State, after: State) -> list[int]:
    """The arguments of a call that the call before it had changed and returned."""
    both = zip(before.arguments, after.arguments, strict=False)
    return [i for i, (old, new) in enumerate(both) if new != old and new[0] in before.results]


def by_arguments(a: Iterable[Execution], b: Iterable[Execution]) -> list[Pair]:
    """The calls that were given the same, in order."""
    waiting: dict[int, deque[Execution]] = defaultdict(deque)
    for each in b:
        waiting[hash(of(each).arguments)].append(each)
    partners = ((each, waiting.get(hash(of(each).arguments))) for each in a if waiting)
    return [(each, same.popleft()) for each, same in partners if same]
