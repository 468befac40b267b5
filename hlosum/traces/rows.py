"""Records as columns, across parts: what tables, exports and data frames are made from."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hlosum.formats import log
from hlosum.formats.sites import NONE, Site, SiteTable
from hlosum.traces.columns import Columns
from hlosum.traces.part import Part

COUNTS = ("nan_count", "inf_count", "zero_count")
STATISTICS = (*COUNTS, "min", "max")


def objects(values: Sequence[Any]) -> NDArray[Any]:
    """An array with one element for each value, even if the values are tuples."""
    return np.fromiter(values, object, len(values))


@dataclass(frozen=True, eq=False)
class Rows:
    """Some records of a trace. They hold no reference to the logs that they came from.

    The columns are `table` (an index into `tables`), `site`, `iteration`, `step`, `device` (`NONE`
    for a whole array), `checksum`, `rms` and the `STATISTICS`, as a `Record` has them. A caller
    may add more.
    """

    CHUNK = 2**15

    tables: Sequence[SiteTable]
    columns: Mapping[str, NDArray[Any]]

    @classmethod
    def of(cls, tables: Sequence[SiteTable], part: Part, chosen: Columns) -> Rows:
        """The records of `chosen`, a selection from `part.columns`."""
        frames, frame = np.unique(chosen.frame, return_inverse=True)
        trips = chosen.frames.iterations[frames]
        depths = (trips != NONE).sum(axis=1).tolist()
        iterations = [tuple(row[:n]) for row, n in zip(trips.tolist(), depths, strict=True)]
        per_device = part.table.column("per_device")[chosen.site] > 0
        columns = {
            "table": np.full(len(chosen), tables.index(part.table)),
            "site": chosen.site,
            "iteration": objects(iterations)[frame],
            "step": np.full(len(chosen), part.step),
            "device": np.where(per_device, part.device, NONE),
            "checksum": chosen.checksum,
            "min": chosen.extreme(log.MIN_KEY, object),
            "max": chosen.extreme(log.MAX_KEY, object),
            "rms": chosen.rms,
        }
        unknown = None if part.table.measured else np.full(len(chosen), None)
        columns |= {n: getattr(chosen, n) if unknown is None else unknown for n in COUNTS}
        return cls(tables, columns)

    @classmethod
    def joined(cls, pieces: Sequence[Rows]) -> Rows:
        names = pieces[0].columns
        return cls(pieces[0].tables, {n: np.concatenate([p[n] for p in pieces]) for n in names})

    def __len__(self) -> int:
        return len(self["site"])

    def __getitem__(self, name: str) -> NDArray[Any]:
        return self.columns[name]

    def take(self, index: Any) -> Rows:
        return Rows(self.tables, {name: values[index] for name, values in self.columns.items()})

    def having(self, **columns: NDArray[Any]) -> Rows:
        return Rows(self.tables, {**self.columns, **columns})

    def chunks(self) -> Iterator[Rows]:
        return (self.take(slice(i, i + self.CHUNK)) for i in range(0, len(self), self.CHUNK))

    def by_site(self, describe: Callable[[SiteTable, int], Any]) -> NDArray[Any]:
        """A column of what `describe` says of each record's site. It is asked once a site."""
        keys, inverse = np.unique(self["table"] << 32 | self["site"], return_inverse=True)
        said = [describe(self.tables[key >> 32], key & 0xFFFFFFFF) for key in keys.tolist()]
        return objects(said)[inverse]


_OF_SITE: dict[str, Callable[[Site], Any]] = {
    "op": lambda site: site.origin.op,
    "file": lambda site: site.origin.file or None,
    "line": lambda site: site.origin.line or NONE,
    "name": lambda site: site.origin.name,
    "shape": lambda site: site.shape,
    "dtype": lambda site: site.dtype,
}


def to_numpy(
    tables: Sequence[SiteTable], parts: Iterator[tuple[Part, Columns]]
) -> dict[str, NDArray[Any]]:
    """`Trace.to_numpy`."""
    pieces = [Rows.of(tables, part, shown) for part, shown in parts]
    if not pieces:
        return {}
    rows = Rows.joined(pieces)
    arrays = {"function": objects([t.name for t in tables])[rows["table"]], "site": rows["site"]}
    for name, get in _OF_SITE.items():
        arrays[name] = rows.by_site(lambda table, i: get(table.sites[i]))  # noqa: B023
    arrays |= {name: rows[name] for name in ("iteration", "device", "step", "checksum", *COUNTS)}
    arrays["line"] = arrays["line"].astype(np.int64)
    arrays |= {name: rows[name].astype(np.float64) for name in ("min", "max", "rms")}
    unknown = () if all(t.measured for t in tables) else ("shape", "dtype", "rms", *STATISTICS)
    return {name: values for name, values in arrays.items() if name not in unknown}
