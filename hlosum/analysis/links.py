"""What a report hands to the views: each record's counterpart, and how the two compare."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hlosum.analysis.diff.estimate import Floats, Mask
from hlosum.analysis.diff.pairs import BITS, RANGES, Pairs
from hlosum.traces.columns import Ints
from hlosum.traces.part import Part
from hlosum.traces.record import Record

STATUSES = ("same", "differs", "unmatched", "close")
"""`close` is within the tolerance, or alike by statistics where bits cannot be compared. A value
whose counterpart has another shape is `unmatched`."""
SAME, DIFFERS, UNMATCHED, CLOSE = range(4)


class Links(NamedTuple):
    """Between two logs. A record of `a` is in one link at most, and a record of `b` in any number.

    The logs are of two runs, or of two devices that must agree.
    """

    a: Part
    b: Part
    index_a: Ints
    index_b: Ints
    """Positions in the parts' columns."""
    status: NDArray[np.integer]
    error: Floats
    """Relative and estimated: inf where NaNs or infs differ, and NaN where it is unknown."""

    @classmethod
    def of(cls, pairs: Pairs) -> Links:
        equal = (pairs.how == BITS) & ~pairs.unequal
        tests = [pairs.how == RANGES, pairs.differs, equal]
        status = np.select(tests, [UNMATCHED, DIFFERS, SAME], CLOSE)
        return cls(pairs.part_a, pairs.part_b, pairs.index_a, pairs.index_b, status, pairs.error)

    def take(self, kept: Mask) -> Links:
        return self._replace(**{name: getattr(self, name)[kept] for name in self._fields[2:]})


class Crossing(NamedTuple):
    """Both sides of the frontier between a port and its original, in program order."""

    shared: list[tuple[Record, Record]]
    """The last values that both compute."""
    a: list[Record]
    b: list[Record]
    """What each goes on with, and the other lacks."""
