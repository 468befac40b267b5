"""The partners that contents give, as links between records."""

from __future__ import annotations

import numpy as np

from hlosum.analysis.links import CLOSE, DIFFERS, SAME, Links
from hlosum.analysis.matching.explanation import Match


def by_value(match: Match, threshold: float) -> Links:
    """A value agrees with a partner within `threshold`, and differs from one that its sketch
    shows to be an attempt at the same. Zeros and masks are like too many others to have one."""
    a, b, found = match.a, match.b, match.of_a
    near = found.distance <= threshold
    telling = a.telling | found.stacked & a.derived
    ours = np.flatnonzero(a.recorded & telling & (near | found.sketched))
    theirs = found.other[ours]
    equal = a.columns.checksum[ours] == b.columns.checksum[theirs]
    status = np.where(equal, SAME, np.where(near[ours], CLOSE, DIFFERS))
    error = np.where(equal, 0, found.distance[ours])
    return Links(a.part, b.part, a.record[ours], b.record[theirs], status, error)
