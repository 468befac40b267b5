"""Which reads share a native call, at either level and on any platform.

    read a; read b; read c; while ...    ->    call(rows 0-1: a, b); call(row 2: c, advance); while

Between two pieces of control flow the rows are known beforehand, so only the last call there has
to move the log's cursor.
"""

from __future__ import annotations

from collections.abc import Callable

from hlosum.formats.plan import Batch, Kernels, Read


class Batcher[Buffer]:
    """Holds reads back until `emit` has to take them, with their buffers."""

    def __init__(self, kernels: Kernels, emit: Callable[[Batch, list[Buffer]], None]) -> None:
        self._kernels, self._emit = kernels, emit
        self._reads: list[Read] = []
        self._buffers: list[Buffer] = []
        self._first_row, self._advances = 0, False
        self.held_bytes = 0

    def add(self, read: Read, buffer: Buffer | None, *, last: bool) -> None:
        """`last` is whether control flow, or the end of the block, comes before the next read."""
        if len(self._reads) == self._kernels.most_reads:
            self.flush()
        self._reads.append(read)
        self._buffers += [] if buffer is None else [buffer]
        self._advances = last
        self.held_bytes += read.held_bytes
        if last:
            self.flush()

    def flush(self) -> None:
        if self._reads:
            self._emit(Batch(self._reads, self._first_row, self._advances), self._buffers)
            self._first_row = 0 if self._advances else self._first_row + len(self._reads)
            self._reads, self._buffers, self.held_bytes = [], [], 0
