"""The records of two logs side by side: which differ, and by how much."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from itertools import takewhile
from typing import Any

import numpy as np

from hlosum.analysis import ops
from hlosum.analysis.diff.align import align, same_program
from hlosum.analysis.diff.estimate import EXACT, Estimate, Floats, Mask, Tolerance, estimate
from hlosum.errors import InputError
from hlosum.formats import log
from hlosum.formats.options import Options
from hlosum.formats.sites import NONE, SiteTable
from hlosum.traces.columns import Columns, Ints
from hlosum.traces.part import Part

BITS, VALUES, RANGES = range(3)
"""How two sites compare: by checksum; by estimate, across dtypes or format versions; or, across
shapes, not at all."""


class Alignment:
    """Two site tables, and how their sites compare. `pieces` is whether devices correspond."""

    def __init__(self, a: SiteTable, b: SiteTable, *, pieces: bool = True) -> None:
        if a.algorithm != b.algorithm and not (a.measured and b.measured):
            raise InputError(
                f"checksums of {a.algorithm} and of {b.algorithm} cannot be compared: "
                "make both traces with the same tool"
            )
        self.a, self.b, self.pieces = a, b, pieces
        self.same_program = same_program(a, b)
        self.same_layout = a is b or (
            self.same_program
            and a.rows is b.rows
            and _observing(a) == _observing(b)
            and (a.options == b.options or np.array_equal(a.column("follows"), b.column("follows")))
        )
        """Whether equal rows are equal records."""

    @cached_property
    def sites(self) -> Ints:
        """For each site of `a`, its site in `b`, or `NONE`."""
        sites = align(self.a, self.b)
        if not (self.same_program and self.pieces):
            at = np.flatnonzero(sites != NONE)
            ours, theirs = self.a.column("per_device")[at], self.b.column("per_device")[sites[at]]
            sites[at[(ours != theirs) if self.pieces else (ours | theirs) > 0]] = NONE
        return sites

    def unmatch(self, sites: Mask) -> None:
        self.sites[sites] = self.observed[sites] = NONE

    @cached_property
    def observed(self) -> Ints:
        """`sites`, for those that both runs record."""
        ours = self.a.column("has_records") > 0
        if not self.same_layout:
            ours &= np.append(self.b.column("has_records"), 0)[self.sites] > 0
        return np.where(ours, self.sites, NONE)

    @cached_property
    def how(self) -> Ints:
        how = np.full(len(self.a.sites), BITS)
        if self.same_layout:
            return how
        if self.a.rows is not self.b.rows:
            how[:] = VALUES
        if self.same_program and not self.cropped:
            return how
        for i, j in enumerate(self.observed.tolist()):
            if j == NONE:
                continue
            ours, theirs = self.a.sites[i], self.b.sites[j]
            if not same_shape(ours.shape, theirs.shape):
                how[i] = RANGES
            elif ours.dtype != theirs.dtype:
                how[i] = VALUES
        return how

    @cached_property
    def cropped(self) -> bool:
        """Whether some records are of a value's leading corner."""
        return any(Options.from_json(table.options).crop for table in (self.a, self.b))

    @cached_property
    def other_sizes(self) -> bool:
        """Whether the runs' arguments differ in a dimension, such as the batch's."""
        if self.same_program:
            return False
        given = takewhile(
            lambda pair: ops.is_argument(pair[0]), zip(self.a.sites, self.sites, strict=True)
        )
        return self.cropped or any(
            j != NONE and not same_shape(site.shape, self.b.sites[j].shape) for site, j in given
        )

    @cached_property
    def _records_per_tag(self) -> tuple[Ints, ...]:
        """Those that are one device's, and all."""
        follows, recorded = self.a.column("follows"), self.a.column("has_records") > 0
        own = np.where(follows == NONE, np.arange(len(follows)), follows)
        pieces, size = recorded & (self.a.column("per_device") > 0), len(follows) + 1
        return tuple(np.bincount(own[each] + 1, minlength=size) for each in (pieces, recorded))

    def equal_records(self, a: Part, b: Part, *, leading: bool) -> int | None:
        """How many records two logs add, if they are plainly equal. Nothing is decoded."""
        if not self.same_layout or len(a.rows) != len(b.rows):
            return None
        tags = a.rows[:, log.TAG]
        ours, theirs = (log.field(part.rows, log.CHECKSUM) for part in (a, b))
        if not (np.array_equal(ours, theirs) and np.array_equal(tags, b.rows[:, log.TAG])):
            return None
        if len(tags) and not 0 < tags.min() <= tags.max() <= len(self.a.sites):
            return None  # decoding will report the damage
        return int(self._records_per_tag[leading][tags].sum())


def _observing(table: SiteTable) -> Options:
    return replace(Options.from_json(table.options), fault=None, capture=(), capacity=None)


def same_shape(a: tuple[int, ...], b: tuple[int, ...]) -> bool:
    """But for axes of size 1, which move no element."""
    return a == b or [size for size in a if size != 1] == [size for size in b if size != 1]


class Pairs:
    """The matched records of two parts, in `a`'s program order. Arrays have an entry per pair."""

    def __init__(
        self, alignment: Alignment, a: Part, b: Part, tolerance: Tolerance = EXACT
    ) -> None:
        self.alignment, self.part_a, self.part_b, self.tolerance = alignment, a, b, tolerance
        self.columns_a, self.columns_b = a.columns, b.columns
        self.index_a, self.index_b = _match(alignment.observed, a.columns, b.columns)
        """Positions in `columns_a` and `columns_b`."""
        self.a, self.b = a.columns.take(self.index_a), b.columns.take(self.index_b)
        """The matched records' own columns."""

    def __len__(self) -> int:
        return len(self.index_a)

    @cached_property
    def how(self) -> Ints:
        return self.alignment.how[self.a.site]

    @cached_property
    def unequal(self) -> Mask:
        """Whether the values are known not to be the same."""
        unequal = (self.a.checksum != self.b.checksum) & (self.how == BITS)
        if (at := np.flatnonzero(self.how == VALUES)).size:
            zeros = self.a.take(at).zero_count != self.b.take(at).zero_count
            unequal[at] = (self.estimate(at).low > 0) | zeros
        return unequal

    @cached_property
    def differs(self) -> Mask:
        """Whether they seem further apart than the tolerance allows."""
        if not self.tolerance:
            return self.unequal
        differs, at = self.unequal.copy(), np.flatnonzero(self.unequal)
        found = self.estimate(at)
        differs[at] = found.distance > self.tolerance.allowed(found.norm, self.a.size[at])
        return differs

    @cached_property
    def error(self) -> Floats:
        """An estimate of ‖a - b‖ / ‖a‖: 0 for equal bits, inf where NaNs or infs differ, and NaN
        where there is nothing to estimate it from."""
        error, at = np.zeros(len(self)), np.flatnonzero(self.a.checksum != self.b.checksum)
        error[at] = self.estimate(at).error
        return error

    def estimate(self, at: Any) -> Estimate:
        """For the pairs at `at`."""
        a, b = self.a.take(at), self.b.take(at)
        if not self.alignment.a.measured:
            return Estimate(*np.full((4, len(a)), np.nan))
        return Estimate(*np.where(self.how[at] == RANGES, np.nan, estimate(a, b)))

    def of_record(self, index: int, *, in_b: bool = False) -> int | None:
        """The pair that a record of `a`, or of `b`, is in."""
        pair = int(self._pair_of[in_b][index])
        return None if pair == NONE else pair

    @cached_property
    def _pair_of(self) -> tuple[Ints, Ints]:
        ours, theirs = np.full(len(self.columns_a), NONE), np.full(len(self.columns_b), NONE)
        ours[self.index_a] = theirs[self.index_b] = np.arange(len(self))
        return ours, theirs

    @cached_property
    def one_sided(self) -> int:
        """Records of paired sites that ran in one run only: its control flow went another way."""
        if len(self) == len(self.columns_a) == len(self.columns_b):
            return 0
        observed = self.alignment.observed
        ours = np.count_nonzero(observed[self.columns_a.site] != NONE)
        return int(ours + np.isin(self.columns_b.site, observed).sum()) - 2 * len(self)


def _match(sites: Ints, a: Columns, b: Columns) -> tuple[Ints, Ints]:
    """Records are the same if their sites are paired and their trips are equal."""
    mapped = sites[a.site]
    if (
        np.array_equal(mapped, b.site)
        and np.array_equal(a.frame, b.frame)
        and np.array_equal(a.frames.trip, b.frames.trip)
    ):
        return (np.arange(len(a)),) * 2
    ours, theirs = _iteration_ids(a.frames.iterations, b.frames.iterations)
    width, at = len(b.table.sites), np.flatnonzero(mapped != NONE)
    wanted, keys = ours[a.frame[at]] * width + mapped[at], theirs[b.frame] * width + b.site
    if not len(keys):
        return at[:0], at[:0]
    order = np.argsort(keys, kind="stable")
    found = order[np.minimum(keys[order].searchsorted(wanted), len(keys) - 1)]
    hit = keys[found] == wanted
    return at[hit], found[hit]


def _iteration_ids(a: Ints, b: Ints) -> tuple[Ints, Ints]:
    ids = np.zeros(len(a) + len(b), np.int64)
    for level in range(max(a.shape[1], b.shape[1])):
        trips = [x[:, level] if level < x.shape[1] else np.full(len(x), NONE) for x in (a, b)]
        ids = np.unique((ids << 32) + np.concatenate(trips) + 1, return_inverse=True)[1]
    return ids[: len(a)], ids[len(a) :]
