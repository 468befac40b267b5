"""Records as Python objects, made only when someone looks at them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, overload

import numpy as np

from hlosum import progress
from hlosum.formats import log
from hlosum.formats.sites import Kind, Origin
from hlosum.traces.columns import Columns
from hlosum.traces.part import Part

_BATCH = 4096
_READ = {Kind.BEFORE: "before", Kind.AFTER: "after"}


@dataclass(frozen=True, slots=True, repr=False)
class Record:
    """One observation of one value. docs/api.md describes each field.

    A record read from XLA's own log has no shape, dtype, counts or range.
    """

    site: int
    op: str
    file: str | None
    line: int | None
    name: str
    shape: tuple[int, ...] | None
    dtype: str | None
    iteration: tuple[int, ...]
    device: int | None
    step: int
    checksum: int
    nan_count: int | None
    inf_count: int | None
    zero_count: int | None
    min: float | None
    max: float | None
    text: str = field(default="", compare=False)
    result: int = 0
    operands: tuple[int, ...] = ()
    fused: tuple[Origin, ...] = ()
    reread: str | None = None
    rms: float | None = field(default=None, compare=False)

    @property
    def phase(self) -> str:
        """`"backward"` for an op that reverse-mode differentiation made, else `"forward"`."""
        return "backward" if "transpose(" in self.name else "forward"

    def to_dict(self) -> dict[str, Any]:
        """The fields as JSON values, with the checksum as 16 hex digits."""
        values = {f.name: getattr(self, f.name) for f in fields(self)}
        values |= {name: list(value) for name, value in values.items() if isinstance(value, tuple)}
        fused = [origin._asdict() for origin in self.fused]
        return values | {"checksum": f"{self.checksum:016x}", "fused": fused, "phase": self.phase}

    def __repr__(self) -> str:
        words = [f"#{self.site}", self.op]
        words += [] if self.shape is None else [f"{self.dtype}{list(self.shape)}"]
        words += [f"{self.checksum:016x}"]
        words += [f"{self.file}:{self.line}"] if self.file else []
        optional: dict[str, Any] = {"iteration": self.iteration, "step": self.step}
        optional |= {"nan": self.nan_count, "inf": self.inf_count}
        words += [f"{name}={value}" for name, value in optional.items() if value]
        words += [] if self.device is None else [f"device={self.device}"]
        return f"<Record {' '.join(words)}>"


def make_records(part: Part, chosen: Columns) -> list[Record]:
    """The records of `chosen`, a selection from `part.columns`."""
    counts = (chosen.checksum, chosen.nan_count, chosen.inf_count, chosen.zero_count)
    extremes = (chosen.extreme(word, object) for word in (log.MIN_KEY, log.MAX_KEY))
    rms = np.where(np.isnan(chosen.rms), np.array(None), chosen.rms)
    columns = (column.tolist() for column in (chosen.site, chosen.frame, *counts, *extremes, rms))
    iterations = {f: chosen.frames.iteration(f) for f in np.unique(chosen.frame).tolist()}
    records = []
    for i, frame, checksum, nan, inf, zero, low, high, size in zip(*columns, strict=True):
        site = part.table.sites[i]
        op, name, file, line, text = site.origin
        device = part.device if site.per_device else None
        shape, dtype = site.shape, site.dtype
        if not part.table.measured:
            shape = dtype = nan = inf = zero = None  # type: ignore[assignment]
        records.append(
            Record(
                i, op, file or None, line or None, name, shape, dtype,
                iterations[frame], device, part.step, checksum, nan, inf, zero, low, high,
                text, site.result, site.operands, site.fused, _READ.get(site.kind), size,
            )
        )  # fmt: skip
    return records


def record_at(part: Part, index: int) -> Record:
    """The record at `index` of `part.columns`."""
    return make_records(part, part.columns.take([index]))[0]


class Records(Sequence[Record]):
    """The records of several parts, in order, each whole-array record once."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self._parts = parts

    def _shown(self, i: int) -> Columns:
        part = self._parts[i]
        if i and self._parts[i - 1].call == part.call:  # every device logs the whole arrays
            return part.columns.take(part.table.column("per_device")[part.columns.site] > 0)
        return part.columns

    def by_part(self, title: str = "") -> Iterator[tuple[Part, Columns]]:
        """Each part with the columns of the records that it adds, one part in memory at a time.

        With a `title`, a long pass has a progress bar.
        """
        for i, part in enumerate(progress.shown(self._parts, title) if title else self._parts):
            yield part, self._shown(i)
            if len(self._parts) > 1:
                part.release()

    @cached_property
    def _starts(self) -> list[int]:
        return [0, *np.cumsum([len(shown) for _, shown in self.by_part()], dtype=int).tolist()]

    def __len__(self) -> int:
        return self._starts[-1]

    def __iter__(self) -> Iterator[Record]:
        for part, shown in self.by_part():
            for begin in range(0, len(shown), _BATCH):
                yield from make_records(part, shown.take(slice(begin, begin + _BATCH)))

    @overload
    def __getitem__(self, index: int) -> Record: ...
    @overload
    def __getitem__(self, index: slice) -> list[Record]: ...
    def __getitem__(self, index: int | slice) -> Record | list[Record]:
        wanted = np.atleast_1d(np.asarray(range(len(self))[index], int))
        owners = np.searchsorted(self._starts, wanted, side="right") - 1
        records = []
        for i in dict.fromkeys(owners.tolist()):
            chosen = self._shown(i).take(wanted[owners == i] - self._starts[i])
            records += make_records(self._parts[i], chosen)
        return records if isinstance(index, slice) else records[0]

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Sequence):
            return NotImplemented
        return len(self) == len(other) and all(a == b for a, b in zip(self, other, strict=True))

    def __repr__(self) -> str:
        return f"<{len(self)} records>"
