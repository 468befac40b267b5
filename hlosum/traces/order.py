"""Program order across the devices of one execution."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from hlosum.formats.sites import NONE
from hlosum.traces.columns import Columns, Ints
from hlosum.traces.part import Part


def places(logs: Sequence[Columns]) -> list[Ints]:
    """For each record of each log, a rank that the same site and trip has on every device."""
    first = logs[0]
    if all(same_path(first, other) for other in logs[1:]):
        return [np.arange(len(first))] * len(logs)
    depth = max(each.frames.iterations.shape[1] for each in logs)
    paths = np.concatenate([_paths(each, depth) for each in logs])
    ranks = np.unique(paths, axis=0, return_inverse=True)[1].reshape(-1)
    return np.split(ranks, np.cumsum([len(each) for each in logs[:-1]]))


def first_non_finite(parts: Sequence[Part], kind: str) -> Part:
    """Of one execution's parts, the one whose `"nan"` or `"inf"` comes first in the program."""
    firsts = {}
    for part in parts if len(parts) > 1 else ():
        if len(at := np.flatnonzero(getattr(part.columns, f"{kind}_count"))):
            first = part.columns.take(at[:1])
            firsts[part] = _paths(first, first.frames.iterations.shape[1])[0].tolist()
        part.release()
    return min(firsts, key=firsts.__getitem__, default=parts[0])


def same_path(a: Columns, b: Columns) -> bool:
    """Whether two devices made the same trips, and took the same branches."""
    return np.array_equal(a.site, b.site) and np.array_equal(a.frame, b.frame)


def _paths(columns: Columns, depth: int) -> Ints:
    """A row for each record: each loop around it with its trip, outermost first, then its site."""
    frames, frame = columns.frames, columns.frame.copy()
    level = (frames.iterations != NONE).sum(axis=1)
    paths = np.full((len(columns), 2 * depth + 1), NONE)
    paths[np.arange(len(columns)), 2 * level[frame]] = columns.site
    while len(inside := np.flatnonzero(frame)):
        own = frame[inside]
        paths[inside, 2 * level[own] - 2] = frames.loop[own]
        paths[inside, 2 * level[own] - 1] = frames.trip[own]
        frame[inside] = frames.parent[own]
    return paths
