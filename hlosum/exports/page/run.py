"""One run's records in one execution: all its devices together, in program order."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from hlosum.analysis.executions import Execution
from hlosum.exports.edges import EdgeCache
from hlosum.exports.page.sites import Sites
from hlosum.exports.view import Arrays
from hlosum.formats import dtypes, log
from hlosum.formats.sites import NONE
from hlosum.traces import order
from hlosum.traces.columns import Columns, Ints
from hlosum.traces.display import words
from hlosum.traces.part import Part

_IS_FLOAT = np.array([*(dtype.is_float for dtype in dtypes.ALL), False])
_EXACT = 2.0**53


class Trips:
    """A number for each tuple of trips. Number 0 is outside any loop."""

    def __init__(self) -> None:
        self._numbers: dict[tuple[int, ...], int] = {(): 0}
        self._latest: tuple[Ints, Ints] = np.full((1, 0), NONE), np.zeros(1, np.int64)

    def of(self, columns: Columns) -> Ints:
        trips = columns.frames.iterations
        if not np.array_equal(trips, self._latest[0]):
            keys = (tuple(trip for trip in row if trip != NONE) for row in trips.tolist())
            numbers = [self._numbers.setdefault(key, len(self._numbers)) for key in keys]
            self._latest = trips, np.array(numbers)
        return self._latest[1][columns.frame]

    def described(self, numbers: Ints) -> tuple[Ints, list[str]]:
        """Those numbers as positions in a sorted list of texts."""
        keys = list(self._numbers)
        used = sorted(np.unique(numbers).tolist(), key=keys.__getitem__)
        positions = np.zeros(len(keys), np.int64)
        positions[used] = np.arange(len(used))
        return positions[numbers], [words.trips(keys[number]) for number in used]


class Run:
    """A whole array has one record, though every device logs it."""

    def __init__(self, execution: Execution, sites: Sites, trips: Trips) -> None:
        self.parts = execution
        places = order.places([part.columns for part in execution])
        each = [_columns(part, sites, trips) for part in execution]
        whole = {name: np.concatenate([one[name] for one in each]) for name in each[0]}
        whole["place"] = np.concatenate(places)
        keys = whole["place"] * (max(part.device for part in execution) + 2) + whole["device"]
        _, first, ids = np.unique(keys, return_index=True, return_inverse=True)
        self.columns: Arrays = {name: values[first] for name, values in whole.items()}
        self.ids = dict(zip(execution, np.split(ids, np.cumsum([*map(len, places)])), strict=False))
        """For each record of each part, its position in `columns`."""

    def __len__(self) -> int:
        return len(self.columns["place"])

    def edges(self, cache: EdgeCache) -> Iterator[Ints]:
        """For each part: users, their operands, and whether a collective lies between."""
        for part in self.parts:
            found, ids = cache.of(part.columns), self.ids[part]
            yield np.stack([ids[found.user], ids[found.operand], found.crosses])


def _columns(part: Part, sites: Sites, trips: Trips) -> Arrays:
    own, table = part.columns, part.table
    return {
        "site": sites.first[table] + own.site,
        "trip": trips.of(own),
        "device": np.where(table.column("per_device")[own.site], part.device, NONE),
        "float": _IS_FLOAT[own.dtype],
        "checksum": own.checksum,
        "nan": own.nan_count,
        "inf": own.inf_count,
        "zeros": own.zero_count,
        "rms": own.rms,
        "min": own.min,
        "max": own.max,
        "minRest": _rest(own, own.min, log.MIN_KEY),
        "maxRest": _rest(own, own.max, log.MAX_KEY),
    }


def _rest(columns: Columns, rounded: np.ndarray, word: int) -> np.ndarray:
    """What a float64 loses of a 64-bit integer."""
    rest = np.zeros(len(columns), np.int16)
    if len(at := np.flatnonzero((abs(rounded) >= _EXACT) & ~_IS_FLOAT[columns.dtype])):
        exact = columns.take(at).extreme(word, object)
        rest[at] = [int(x) - int(y) for x, y in zip(exact, rounded[at].tolist(), strict=True)]
    return rest
