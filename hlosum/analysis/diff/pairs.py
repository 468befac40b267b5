"""The records of two logs side by side: which differ, and by how much."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hlosum.analysis.diff.align import align, same_program
from hlosum.errors import InputError
from hlosum.formats import log
from hlosum.formats.options import Options
from hlosum.formats.sites import NONE, SiteTable
from hlosum.traces.columns import Columns, Ints
from hlosum.traces.part import Part

Mask = NDArray[np.bool_]
Floats = NDArray[np.float64]

BITS, VALUES, RANGES = range(3)
"""How two sites compare: by checksum; by sketch, across dtypes; by statistics, across shapes."""

_SKETCH_NOISE = 2e-6  # float32 sums taken in another order
_OTHER_SCALE = 16  # ranges this far apart are not two samples of one thing


@dataclass(frozen=True)
class Tolerance:
    """A value passes if its error's root mean square is within `atol` plus `rtol` of its own."""

    rtol: float = 0.0
    atol: float = 0.0

    def __post_init__(self) -> None:
        if not (0 <= self.rtol < np.inf and 0 <= self.atol < np.inf):
            raise InputError(f"a tolerance is zero or more, not {self.rtol} and {self.atol}")

    def __bool__(self) -> bool:
        return bool(self.rtol or self.atol)


EXACT = Tolerance()


class Alignment:
    """Two site tables, and how their sites compare. `pieces` is whether devices correspond."""

    def __init__(self, a: SiteTable, b: SiteTable, *, pieces: bool = True) -> None:
        if a.algorithm != b.algorithm:
            raise InputError(
                f"checksums of {a.algorithm} and of {b.algorithm} cannot be compared: "
                "make both traces with the same tool"
            )
        self.a, self.b, self._pieces = a, b, pieces
        self.same_program = same_program(a, b)
        self.same_layout = a is b or (
            self.same_program
            and _observing(a) == _observing(b)
            and (a.options == b.options or np.array_equal(a.column("follows"), b.column("follows")))
        )
        """Whether equal rows are equal records."""

    @cached_property
    def sites(self) -> Ints:
        """For each site of `a`, its site in `b`, or `NONE`."""
        sites = align(self.a, self.b)
        if not (self.same_program and self._pieces):
            at = np.flatnonzero(sites != NONE)
            ours, theirs = self.a.column("per_device")[at], self.b.column("per_device")[sites[at]]
            sites[at[(ours != theirs) if self._pieces else (ours | theirs) > 0]] = NONE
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
        crops = (Options.from_json(table.options).crop for table in (self.a, self.b))
        if self.same_program and not any(crops):
            return how
        for i, j in enumerate(self.observed.tolist()):
            if j == NONE:
                continue
            ours, theirs = self.a.sites[i], self.b.sites[j]
            if ours.shape != theirs.shape and _squeezed(ours.shape) != _squeezed(theirs.shape):
                how[i] = RANGES
            elif ours.dtype != theirs.dtype:
                how[i] = VALUES
        return how

    @cached_property
    def _records_per_tag(self) -> Ints:
        follows, recorded = self.a.column("follows"), self.a.column("has_records") > 0
        own = np.where(follows == NONE, np.arange(len(follows)), follows)
        return np.bincount(own[recorded] + 1, minlength=len(follows) + 1)

    def equal_records(self, a: Part, b: Part) -> int | None:
        """How many records two logs have, if they are plainly equal. Nothing is decoded."""
        if not self.same_layout or len(a.rows) != len(b.rows):
            return None
        tags = a.rows[:, log.TAG]
        ours, theirs = (log.field(part.rows, log.CHECKSUM) for part in (a, b))
        if not (np.array_equal(ours, theirs) and np.array_equal(tags, b.rows[:, log.TAG])):
            return None
        if len(tags) and not 0 < tags.min() <= tags.max() <= len(self.a.sites):
            return None  # decoding will report the damage
        return int(self._records_per_tag[tags].sum())


def _observing(table: SiteTable) -> Options:
    return replace(Options.from_json(table.options), fault=None, capture=(), capacity=None)


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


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
        unequal = self.a.checksum != self.b.checksum
        if (at := np.flatnonzero(unequal & (self.how != BITS))).size:
            floor = np.where(self.how[at] == VALUES, _SKETCH_NOISE, 0)
            unequal[at] = self.sizes(at)[0] > floor
        return unequal

    @cached_property
    def differs(self) -> Mask:
        """Whether they are further apart than the tolerance allows."""
        if not self.tolerance:
            return self.unequal
        differs, at = self.unequal.copy(), np.flatnonzero(self.unequal)
        error, distance, _ = self.sizes(at)
        slack = self.tolerance.atol * np.sqrt(self.alignment.a.column("size")[self.a.site[at]])
        with np.errstate(all="ignore"):
            differs[at] = ~(error <= self.tolerance.rtol + np.nan_to_num(error * slack / distance))
        return differs | (self.unequal & ~np.isfinite(self.error))

    @cached_property
    def error(self) -> Floats:
        """An estimate of ‖a - b‖ / ‖a‖: 0 for equal bits, inf where NaNs or infs differ, and NaN
        where there is nothing to estimate it from."""
        error, at = np.zeros(len(self)), np.flatnonzero(self.a.checksum != self.b.checksum)
        error[at] = self.sizes(at)[0]
        return error

    def sizes(self, at: Any) -> tuple[Floats, Floats, Floats]:
        """Estimates of the relative error, of ‖a - b‖ and of ‖a‖, for the pairs at `at`."""
        a, b, how = self.a.take(at), self.b.take(at), self.how[at]
        if not self.alignment.a.measured:
            return (np.full(len(a), np.nan),) * 3
        with np.errstate(all="ignore"):
            distance, norm = _length(a.sketch - b.sketch), _length(a.sketch)
            distance[a.checksum == b.checksum] = 0
            error = np.where(distance == 0, 0, distance / np.where(norm > 0, norm, distance))
        error[(a.nan_count != b.nan_count) | (a.inf_count != b.inf_count)] = np.inf
        if (ranges := np.flatnonzero(how == RANGES)).size:
            error[ranges] = np.where(_unlike(a.take(ranges), b.take(ranges)), np.inf, np.nan)
        return error, distance, norm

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


def _length(sketch: NDArray[np.float32]) -> Floats:
    return np.sqrt(np.einsum("ij,ij->i", sketch, sketch, dtype=np.float64))


def _unlike(a: Columns, b: Columns) -> Mask:
    """Whether values of different shapes are too unlike to be batches of the same data."""
    unlike = ((a.nan_count > 0) != (b.nan_count > 0)) | ((a.inf_count > 0) != (b.inf_count > 0))
    tops = [np.maximum(abs(each.min), abs(each.max)) for each in (a, b)]
    sizes = [each.table.column("size")[each.site] for each in (a, b)]
    spread = (np.minimum(*sizes) >= 16) & (a.min < a.max) & (b.min < b.max)
    room = _OTHER_SCALE * np.maximum(*sizes) / np.maximum(np.minimum(*sizes), 1)
    return unlike | (spread & (np.maximum(*tops) > room * np.minimum(*tops)))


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
