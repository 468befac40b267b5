"""One log of a trace: what one device wrote in one execution."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hlosum.formats import dtypes, log
from hlosum.formats.sites import SiteTable
from hlosum.traces import columns
from hlosum.traces.function import Function


class Span(NamedTuple):
    """Measured host time: `rewrite`, `compile`, `dispatch` (which may not wait), or `fetch`."""

    name: str
    start_ns: int
    """Since the Unix epoch."""
    duration_ns: int


@dataclass(eq=False)
class Part:
    table: SiteTable
    source: Callable[[], log.Words]
    """Reads the log from the device or the disk. Rows past the cursor may be missing."""
    device: int = 0
    """Its position among the devices that the program runs on."""
    step: int = 0
    """How many times the function had been called before."""
    call: int = 0
    """The execution's position in the whole run. Its devices' parts share it."""
    process: int = 0
    device_name: str = ""
    spans: list[Span] = field(default_factory=list)
    plain: log.Words | None = None
    """A row for each of `table.results` as the unobserved program gave it, if that was run."""
    function: Function | None = None
    """In a recording: which of the job's functions ran. Its name is the table's."""

    @cached_property
    def words(self) -> log.Words:
        return self.source()

    @property
    def rows(self) -> log.Words:
        """The rows that were kept."""
        return self.words[log.HEAD : log.HEAD + min(self.appended, self.table.capacity)]

    @property
    def appended(self) -> int:
        return int(self.words[0, log.CURSOR])

    @property
    def lost(self) -> int:
        """The rows that did not fit."""
        return max(0, self.appended - self.table.capacity)

    @property
    def lost_digest(self) -> int:
        """A checksum of those rows' checksums and positions. Comparable at equal capacity."""
        return int(log.field(self.words[0], log.CHECKSUM))

    @cached_property
    def columns(self) -> columns.Columns:
        return columns.decode(self.table, self.rows)

    def release(self) -> None:
        """Drop what was read and decoded, to go through many parts in bounded memory."""
        for name in ("words", "columns"):
            vars(self).pop(name, None)

    def captured(self) -> dict[int, NDArray[Any]]:
        """The values that `Options.capture` asked for, by site. One that never ran is zero."""
        values = {}
        for capture in self.table.captures:
            site = self.table.sites[capture.site]
            dtype, bits = dtypes.BY_NAME[site.dtype], capture.stored_bits
            count = site.size * dtype.parts
            raw = self.words.reshape(-1)[capture.word :].view(np.uint8)
            raw = raw[: math.ceil(count * bits / 8)]
            if bits < 8:
                raw = (raw[:, None] >> np.arange(0, 8, bits, dtype=np.uint8)).reshape(-1)[:count]
            codes = raw.view(f"u{max(bits, 8) // 8}") & dtype.mask
            flat = codes.astype(f"u{dtype.stored_bits // 8}").view(dtype.numpy)
            stored = capture.minor_to_major[::-1]
            value = flat.reshape([site.shape[d] for d in stored]).transpose(*np.argsort(stored))
            values[capture.site] = value.copy()
        return values
