"""What a native call is told: which elements to read, and at which logical positions they lie.

The instructions travel as a constant `i64` operand, the plan, so that one compiled kernel serves
every site of its variant. A CUDA driver would otherwise compile one kernel per site.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from enum import IntEnum
from itertools import accumulate
from typing import NamedTuple, Protocol

from hlosum.formats import dtypes, log
from hlosum.formats.dtypes import DType


class Axis(NamedTuple):
    size: int
    step: int
    """Elements between neighbours in memory. A broadcast axis has 0."""
    stride: int
    """Distance between their row-major positions."""


View = tuple[Axis, ...]
"""Axes in row-major order. The last has a stride of 1."""


def row_major(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def layout_steps(shape: Sequence[int], minor_to_major: Sequence[int]) -> list[int]:
    stored = list(reversed(minor_to_major))
    steps = dict(zip(stored, row_major([shape[axis] for axis in stored]), strict=True))
    return [steps[axis] for axis in range(len(shape))]


def view(shape: Sequence[int], steps: Sequence[int], whole: Sequence[int] = ()) -> View:
    """The fewest axes that visit an array of `shape` whose elements lie `steps` apart.

    The array may be one device's piece of a `whole`, whose positions then count.
    """
    return merged(map(Axis, shape, steps, row_major(whole or shape)))


def merged(given: Iterable[Axis]) -> View:
    axes: list[Axis] = []
    for axis in given:
        if axes and axis.size > 1 and axes[-1][1:] == tuple(axis.size * n for n in axis[1:]):
            axes[-1] = axis._replace(size=axes[-1].size * axis.size)
        elif axis.size > 1:
            axes.append(axis)
    return (*axes, *([] if axes and axes[-1].stride == 1 else [Axis(1, 1, 1)]))


class Variant(NamedTuple):
    """One compiled checksum kernel."""

    dtype: DType
    packed: bool = False
    """Several elements share a byte, the first in its low bits."""

    @property
    def number(self) -> int:
        return FIRST_VARIANT + 2 * dtypes.ALL.index(self.dtype) + self.packed

    @classmethod
    def numbered(cls, number: int) -> Variant:
        index, packed = divmod(number - FIRST_VARIANT, 2)
        return cls(dtypes.ALL[index], bool(packed))


EMPTY, READY, FIRST_VARIANT = 0, 1, 2
"""Kernel numbers: a row of zeros, with no operand; an operand that is a row already; variants."""

VARIANTS = FIRST_VARIANT + 2 * len(dtypes.ALL)


class Read(NamedTuple):
    """One row to append. With no `dtype` it is a marker's or an empty array's, or is `ready`."""

    site: int
    dtype: DType | None = None
    view: View = ()
    packed: bool = False
    ready: bool = False

    @property
    def size(self) -> int:
        return math.prod(axis.size for axis in self.view) if self.view else 0

    @property
    def held_bytes(self) -> int:
        """The size of the buffer, which stays in memory until it has been read."""
        width = self.dtype.numpy.itemsize if self.dtype else 0
        return width * math.prod(axis.size for axis in self.view if axis.step)

    @property
    def kernel(self) -> int:
        if self.dtype is None:
            return READY if self.ready else EMPTY
        return Variant(self.dtype, self.packed).number


class Batch(NamedTuple):
    """The reads of one call. Their rows are fixed beforehand, counting from the log's cursor."""

    reads: Sequence[Read]
    first_row: int = 0
    advances: bool = True
    """Whether it is the last before control flow or the end, and so moves the cursor."""


class Tiling(NamedTuple):
    """How a platform cuts a view into rectangles, each of which one thread takes at a time."""

    columns: Axis
    rows: Axis
    others: Sequence[Axis]
    width: int
    height: int

    @property
    def axes(self) -> list[tuple[int, Axis]]:
        """Each with a tile's extent along it. Tiles are numbered along the first axis first."""
        return [
            (self.height, self.rows),
            (self.width, self.columns),
            *((1, x) for x in self.others),
        ]

    @property
    def tiles(self) -> int:
        return math.prod(-(-axis.size // extent) for extent, axis in self.axes)


ONE_ROW = Axis(1, 0, 0)

# A plan is these words; then for each read where its entry begins; then for each the number of
# CUDA blocks up to its last; then the entries. An entry is its own words, and the `AXIS_WORDS` of
# each axis. `START` is the position of its first element, which a piece sets at run time.
CAPACITY, COUNT, FIRST_ROW, ADVANCES, DIRECTORY = range(5)
TAG, KERNEL, OPERAND, TILES, RANK, START, AXES = range(7)
PIECES, EXTENT, SIZE, STEP, STRIDE, AXIS_WORDS = range(6)


def encode(
    batch: Batch, capacity: int, tilings: Sequence[Tiling | None], blocks: Sequence[int]
) -> tuple[int, ...]:
    first, operand = DIRECTORY + 2 * len(batch.reads), 0
    starts, words = [], list[int]()
    for read, tiling in zip(batch.reads, tilings, strict=True):
        starts.append(first + len(words))
        axes, operand = tiling.axes if tiling else [], operand + (read.kernel != EMPTY)
        words += [read.site + 1, read.kernel, operand, tiling.tiles if tiling else 0, len(axes), 0]
        for extent, axis in axes:
            words += [-(-axis.size // extent), extent, *axis]
    header = capacity, len(batch.reads), batch.first_row, int(batch.advances)
    return (*header, *starts, *accumulate(blocks), *words)


def entries(words: Sequence[int]) -> Sequence[int]:
    """Where in a plan each entry begins."""
    return words[DIRECTORY : DIRECTORY + words[COUNT]]


class Action(IntEnum):
    """What a probe does. The last two wait for the trips and the device that the probe names."""

    RESET = 0
    ADVANCE = 1
    FLIP = 2
    COPY = 3


class Probe(NamedTuple):
    """A native call that counts a loop's trips, flips a bit, or copies a buffer into the log."""

    action: Action
    where: int
    """The loop's depth; the byte to change; or the byte of the log to copy to."""
    what: int = 0
    """The bits to flip in that byte, or the number of bytes to copy."""
    device: int = -1
    trips: tuple[int, ...] = ()

    def encode(self) -> tuple[int, ...]:
        return (self.action, self.where, self.what, self.device, len(self.trips), *self.trips)


class NativeCall(NamedTuple):
    """A custom call whose first operand is `plan`, and whose last, the log, is its last result."""

    target: str
    config: str
    """An MLIR dictionary."""
    plan: tuple[int, ...]
    buffers: int = 0
    """If it must have this many operands between the two, the plan is repeated to fill up."""


class Kernels(Protocol):
    """A platform's native kernels for one format of rows, as the passes see them."""

    platform: str
    rows: log.RowFormat
    most_reads: int
    """In one call."""
    cache_bytes: int
    """How much can wait to be read, and still be read from the cache."""

    def append(self, batch: Batch, capacity: int) -> NativeCall:
        """Operands: the plan, a buffer for each read that has one, the log."""

    def measure(self, read: Read) -> NativeCall | None:
        """A call from the plan and a buffer to a row, if the read is better made off the log."""

    def probe(self, probe: Probe) -> NativeCall:
        """Operands: the plan, a buffer, the partition id, the log. `FLIP` returns its buffer."""


def spell(numbers: Iterable[int]) -> str:
    """The variants that a program calls, as the attribute that tells the runtime to load them."""
    return ",".join(str(n) for n in sorted(set(numbers)) if n >= FIRST_VARIANT)


def unspell(text: str) -> list[Variant]:
    return [Variant.numbered(int(number)) for number in text.split(",") if number]
