"""The trips of long loops that a walk along NaNs can pass over, since others are just like them."""

from __future__ import annotations

import numpy as np

from hlosum.analysis.diff.estimate import Mask
from hlosum.formats import mixer, reference
from hlosum.formats.sites import NONE, Kind
from hlosum.traces.columns import Columns

_FEW = 500
"""Up to this many trips in all, each one is walked."""
_KEPT, _PERIOD = 3, 12
"""Trips kept at each end of a stretch; and a multiple of the period of most rotating states."""


def repeated(columns: Columns) -> Mask | None:
    """For each frame, whether to pass over it.

    A stretch is a run of trips that hand on as many NaNs and infs in each part of the loop's
    state, so that counts still add up across a gap. Of the trips in it that have them at the same
    sites, only the first and last few are kept.
    """
    table, frames = columns.table, columns.frames
    if len(frames.trip) <= _FEW:
        return None
    what = (columns.nan_count > 0) + 2 * (columns.inf_count > 0)
    at = np.flatnonzero(what)
    keys = mixer.chunk_key(reference.NUMPY, (4 * columns.site[at] + what[at]).astype(np.uint32))
    operands, users = table.edges()
    handed_on = np.isin(columns.site[at], operands[table.column("kind")[users] == Kind.CARRY])
    inside, state = np.zeros((2, len(frames.trip)), np.uint64)
    np.add.at(inside, columns.frame[at], keys)
    counts = (columns.nan_count[at] + (columns.inf_count[at] << 32)).astype(np.uint64)
    np.add.at(state, columns.frame[at[handed_on]], (keys * counts)[handed_on])
    depth = (frames.iterations != NONE).sum(axis=1)
    for level in range(int(depth.max()), 1, -1):
        np.add.at(inside, frames.parent[depth == level], inside[depth == level])

    order = np.lexsort((frames.loop, frames.parent))
    starts = (frames.trip[order] == 0) | (np.diff(state[order], prepend=np.uint64(0)) != 0)
    stretch = np.cumsum(starts)
    alike = np.lexsort((inside[order], stretch))
    order, stretch = order[alike], stretch[alike]
    first = (np.diff(stretch, prepend=0) != 0) | (np.diff(inside[order], prepend=np.uint64(0)) != 0)
    group = np.cumsum(first) - 1
    rank, size = np.arange(len(order)) - np.flatnonzero(first)[group], np.bincount(group)[group]
    passed = np.zeros(len(order), bool)
    passed[order] = (rank >= _KEPT) & (rank < _KEPT + (size - 2 * _KEPT) // _PERIOD * _PERIOD)
    return passed
