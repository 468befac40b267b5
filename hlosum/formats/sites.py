"""The site table: a program's values, where each comes from, and which of them the log holds."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum, StrEnum
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hlosum.formats import dtypes, log

NONE = -1
ARGUMENT = "argument"
RESULT = "result"
"""The op of a site that `watch` adds for a result, named after the argument that it becomes."""

WATCHED = "watched:"
"""How the fingerprint of a table of `watch` starts."""


class Skip(StrEnum):
    """Why a site has no records. Tables store the name."""

    NOT = ""
    FILTERED = "left out by a filter"
    RECOMPUTED = "XLA computes this again to save memory: its first result is recorded"
    HANDED_ON = "handed on unchanged by control flow"
    UPDATED_IN_PLACE = (
        "a small update of a large array in a loop: the array is recorded after the loop"
    )
    UNINITIALISED = "uninitialised memory"
    UNUSED = "a library call's scratch or unused result"
    NOT_AN_ARRAY = "not an array of known shape and dtype"
    UNREADABLE = "an array with a dynamic shape, a tiled layout or an unknown dtype"
    ON_HOST = "in host memory"
    NOT_ENTERED = "the inside of this op is not entered; its results are recorded"
    IN_FLIGHT = "in flight: its result is recorded when it is done"
    ONE_KERNEL = "XLA compiled this loop or call into one kernel: its results are recorded"
    MAY_BE_OVERWRITTEN = "the kernel may overwrite this input in place"
    UNREAD_BY_XLA = "XLA does not read an input that the thunk overwrites"


class Kind(IntEnum):
    VALUE = 0
    """An argument, or a result of an op or a kernel. `operands` are what it was computed from."""
    ENTER = 1
    """Marks the start of a loop, and so of its trip 0. Its id is the loop's id."""
    NEXT = 2
    """Marks the end of a trip and the start of the next. The last one only tests the condition."""
    CARRY = 3
    """A loop's state, never observed: `operands[0]` on trip 0, then last trip's `operands[1]`.
    At kernel level a constant has no site, and the carry names itself in its place."""
    EXIT = 4
    """A loop's result: the carry `operands[0]` as it stands after the last `NEXT`."""
    MERGE = 5
    """A conditional's result: whichever of `operands[1:]` ran. `operands[0]` chose it."""
    BEFORE = 6
    """`operands[0]` read again just before a kernel that consumes it."""
    AFTER = 7
    """`operands[0]` read again just after that kernel."""


UNRECORDED = (Kind.ENTER, Kind.NEXT, Kind.CARRY)


class Origin(NamedTuple):
    """An op, and the user's line that made it. `file` is empty where the module does not say."""

    op: str
    name: str = ""
    file: str = ""
    line: int = 0
    text: str = ""


class Traits(NamedTuple):
    """What the verdicts need of an op's attributes."""

    calls_python: bool = False
    axes: tuple[tuple[int, ...], ...] = ()
    """At op level, the lists of numbers that `AXES` names for the op."""
    narrow_dtype: str = ""
    narrow_op: int = 0
    """In a kernel: the first type in it that has a NaN and no inf, and its op among `fused`."""


AXES = {
    "stablehlo.transpose": ("permutation",),
    "stablehlo.reverse": ("dimensions",),
    "stablehlo.reduce": ("dimensions",),
    "stablehlo.broadcast_in_dim": ("broadcast_dimensions",),
    "stablehlo.concatenate": ("dimension",),
    "stablehlo.slice": ("start_indices", "limit_indices", "strides"),
    "stablehlo.gather": ("start_index_map",),
    "stablehlo.dot_general": (
        *("lhs_batching_dimensions", "rhs_batching_dimensions"),
        *("lhs_contracting_dimensions", "rhs_contracting_dimensions"),
    ),
}


class Site(NamedTuple):
    """One value of the program. Its id is its position in `SiteTable.sites`, in program order."""

    kind: Kind
    origin: Origin
    shape: tuple[int, ...] = ()
    dtype: str = ""
    operands: tuple[int, ...] = ()
    loop: int = NONE
    """The innermost loop around it. `ENTER` and `EXIT` stand outside their own loop."""
    result: int = 0
    """Which result of its op it is, or which argument."""
    attributes: str = ""
    """For people to read, and to tell two ops apart. Logic goes by `traits`."""
    skip: Skip = Skip.NOT
    fused: tuple[Origin, ...] = ()
    """At kernel level, the source ops inside the kernel, producers first."""
    follows: int = NONE
    """If set, it has no rows of its own: it has a record for each row of that earlier site."""
    known: bytes = b""
    """With `follows`: its row, known beforehand. If empty, it is the followed site's."""
    per_device: bool = False
    """Whether it is one device's piece, rather than a whole array."""
    conditional: bool = False
    """Whether a branch stands between it and its loop, so that a trip may go by without it."""
    collective: bool = False
    """Whether it depends on other devices' operands too."""
    replicas: tuple[int, ...] = ()
    """A label for each device: those with one label must hold the same bits. Empty if unknown."""
    traits: Traits = Traits()

    @property
    def is_marker(self) -> bool:
        return self.kind in (Kind.ENTER, Kind.NEXT)

    @property
    def has_records(self) -> bool:
        return not self.skip and self.kind not in UNRECORDED

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype_number(self) -> int:
        return dtypes.NUMBERS.get(self.dtype, NONE)


class Sites(Sequence[Site]):
    """Sites that can give their columns without a Python step for each."""

    @abstractmethod
    def column(self, name: str) -> NDArray[np.int64]: ...

    @abstractmethod
    def edges(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]: ...


class Capture(NamedTuple):
    """Where the log holds a copy of a site's elements, after its records."""

    site: int
    word: int
    """The offset of the first word, from the start of the log."""
    stored_bits: int
    minor_to_major: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class SiteTable:
    """Everything needed to read a program's log."""

    name: str
    level: str
    sites: Sequence[Site]
    results: tuple[int, ...]
    """The site of each of the program's results, or `NONE` for a token."""
    capacity: int
    exact: bool
    """Whether `capacity` is sure to be enough."""
    fingerprint: str = ""
    """Of the module before instrumentation, without its locations."""
    schedule: str = ""
    """At kernel level, the fingerprint of the scheduled kernels before instrumentation."""
    options: str = "{}"
    """`Options.to_json()`."""
    algorithm: str = log.CURRENT.algorithm
    """Checksums of different algorithms cannot be compared."""
    captures: tuple[Capture, ...] = ()
    capture_rows: int = 0
    _columns: dict[str, NDArray[Any]] = field(default_factory=dict, init=False, repr=False)

    @property
    def measured(self) -> bool:
        """False for another tool's records, which have a checksum and nothing else."""
        return self.algorithm == self.rows.algorithm

    @property
    def watched(self) -> bool:
        """Whether a step may lack the records of some results, though they were computed."""
        return self.fingerprint.startswith(WATCHED)

    @cached_property
    def rows(self) -> log.RowFormat:
        """Another tool's checksums are kept in rows of version 1."""
        known = (each for each in log.FORMATS.values() if each.algorithm == self.algorithm)
        return next(known, log.VERSION_1)

    @property
    def log_rows(self) -> int:
        return log.total_rows(self.capacity, self.capture_rows)

    def column(self, name: str) -> NDArray[np.int64]:
        """An integer or boolean field or property of `Site`, for all sites."""
        if name not in self._columns and isinstance(self.sites, Sites):
            self._columns[name] = self.sites.column(name)
        elif name not in self._columns:
            values = (getattr(site, name) for site in self.sites)
            self._columns[name] = np.fromiter(values, np.int64, len(self.sites))
        return self._columns[name]

    def edges(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Every operand, and the site whose operand it is."""
        if isinstance(self.sites, Sites):
            return self.sites.edges()
        operands = [site.operands for site in self.sites]
        users = np.repeat(np.arange(len(operands)), np.fromiter(map(len, operands), np.int64))
        return np.fromiter(chain.from_iterable(operands), np.int64), users

    @cached_property
    def operands(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Where each site's operands start, with one more for the end; and all of them."""
        operands, users = self.edges()
        return users.searchsorted(np.arange(len(self.sites) + 1)), operands

    @cached_property
    def depth(self) -> NDArray[np.int64]:
        """The number of loops around each site."""
        loop = self.column("loop")
        depth, inside = np.zeros(len(loop), np.int64), loop
        while (inside != NONE).any():
            depth += inside != NONE
            inside = np.where(inside == NONE, NONE, loop[inside])
        return depth
