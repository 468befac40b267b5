"""The log: a `ui32[rows, words]` buffer that the device appends to. See docs/pipeline.md."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Words = NDArray[np.uint32]

TAG, ASIDE, CHECKSUM, NAN, INF, ZERO, MIN_KEY, MAX_KEY, SKETCH = 0, 1, 2, 4, 6, 8, 10, 12, 14
SQUARES = 30
"""Word offsets in a row. A 64-bit number has its low word first."""


class Field(NamedTuple):
    """Neighbouring numbers of one type in a row.

    A zeroed row is the record of no elements, and partial records merge number by number: by
    their maximum for the keys, and otherwise by their sum.
    """

    word: int
    dtype: str
    length: int = 1

    @property
    def is_maximum(self) -> bool:
        return self.word == MIN_KEY

    @property
    def width(self) -> int:
        """The words of one number."""
        return np.dtype(self.dtype).itemsize // 4

    def of(self, rows: Words) -> NDArray[Any]:
        """A view, with the numbers along its last axis."""
        return rows[..., self.word : self.word + self.length * self.width].view(self.dtype)


COUNTS, KEYS = Field(NAN, "uint64", 3), Field(MIN_KEY, "uint64", 2)


class RowFormat(NamedTuple):
    """What the rows of one format version hold."""

    version: int
    algorithm: str
    words: int
    checksum: Field
    sketch: Field
    extras: tuple[Field, ...] = ()

    @property
    def fields(self) -> tuple[Field, ...]:
        return (self.checksum, COUNTS, KEYS, self.sketch, *self.extras)


SET_ASIDE, SUM_OF_SQUARES = Field(ASIDE, "uint32"), Field(SQUARES, "float64")
VERSION_1 = RowFormat(1, "hlosum-1", 22, Field(CHECKSUM, "uint32", 2), Field(SKETCH, "float32", 8))
CURRENT = RowFormat(
    2, "hlosum-2", 32, Field(CHECKSUM, "uint64"), Field(SKETCH, "float32", 16),
    (SET_ASIDE, SUM_OF_SQUARES),
)  # fmt: skip
FORMATS = {each.version: each for each in (VERSION_1, CURRENT)}

HEAD = 2
"""Rows before the first record: the header, and one that the device uses as it likes."""

CURSOR, STAMP = 0, 1
"""Header words: the rows appended so far, kept or not; and the site table's stamp. The header's
`CHECKSUM` words hold the digest of the rows that did not fit."""

CURSOR_MAX = 2**31 - 1

BATCH = 32
"""Rows after the last record, so that a batch of appends never has to be cut at the end."""

TICKET, TRIPS, PROBE_DEPTH = 22, 24, 20
"""Scratch words: finished CUDA blocks; and one trip counter per loop depth, for probes."""


def total_rows(capacity: int, capture_rows: int = 0) -> int:
    return HEAD + capacity + BATCH + capture_rows


def field(rows: Words, word: int, dtype: Any = np.uint64) -> NDArray[Any]:
    """The 64-bit number at `word` of each row, as a view."""
    return rows.view(dtype)[..., word // 2]
