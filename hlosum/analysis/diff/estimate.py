"""How far apart two values are, from their records alone. docs/checksum.md has the reasoning."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hlosum.errors import InputError
from hlosum.formats import dtypes, log, mixer, reference
from hlosum.traces.columns import Columns, Ints

Mask = NDArray[np.bool_]
Floats = NDArray[np.float64]

_PARTS = np.array([dtype.parts for dtype in dtypes.ALL])
_IS_FLOAT = np.array([dtype.is_float for dtype in dtypes.ALL])
_FIRST_WEIGHTS = np.linalg.norm(np.float64(mixer.weights(reference.NUMPY, np.uint32([0]))))
_MARGIN = 1.5
"""How many times too large an estimate may be, before it is taken for a lower bound."""
_LONGEST_SUM = 2**15
"""The most parts that hlosum's own kernels add up one after another."""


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

    def allowed(self, norm: Floats, size: Ints) -> Floats:
        """The largest ‖a - b‖ that passes."""
        return self.rtol * norm + self.atol * np.sqrt(size)


EXACT = Tolerance()


class Estimate(NamedTuple):
    """‖a - b‖ for pairs of records: inf where NaNs or infs differ, and NaN where it is unknown."""

    distance: Floats
    low: Floats
    high: Floats
    """Bounds. The sketch's hold for all but about one change in 100,000."""
    norm: Floats
    """‖a‖, without huge fill values that both sides share."""

    @property
    def error(self) -> Floats:
        """Relative to `norm`."""
        with np.errstate(all="ignore"):
            error = self.distance / np.where(self.norm > 0, self.norm, self.distance)
        return np.where((self.distance == 0) | np.isinf(self.distance), self.distance, error)


@np.errstate(all="ignore")
def estimate(a: Columns, b: Columns, *, own_kernels: bool = True) -> Estimate:
    """Of values with equally many elements. Without `own_kernels`, sums may be in any order."""
    parts, rows = a.size * _PARTS[a.dtype], a.table.rows
    specials, norm = a.nan_count + a.inf_count > 0, norm_of(a)
    huge = _IS_FLOAT[a.dtype] & (np.maximum(a.largest, b.largest) >= 2.0**mixer.HUGE_EXPONENT)
    apart = (a.nan_count != b.nan_count) | (a.inf_count != b.inf_count)
    same_aside = ~(specials | huge)
    low = np.nan_to_num(np.maximum(abs(a.min - b.min), abs(a.max - b.max)))
    distance, high = np.full(len(a), np.nan), np.full(len(a), np.inf)
    if rows is b.table.rows is log.CURRENT:
        same_aside |= (a.dtype == b.dtype) & (a.set_aside == b.set_aside)
        apart |= ~same_aside & ~huge & (a.dtype == b.dtype) & (_PARTS[a.dtype] == 1)
        norm = np.where(huge & same_aside, length(a.sketch) / _weight(parts), norm)
        gap = abs(a.rms - b.rms) - 1e-4 * a.rms
        low = np.fmax(low, gap * np.sqrt(a.size - a.nan_count - a.inf_count))
    if rows is b.table.rows:
        distance, least, most = (_by_sketch if rows is log.CURRENT else _by_version_1)(a, b, parts)
        other = np.where(huge, length(b.sketch) / _weight(parts), norm_of(b))
        slack = noise(np.maximum(norm, other), parts, own_kernels=own_kernels)
        sketched = (same_aside | ~huge) & np.isfinite(distance)
        low = np.where(sketched, np.maximum(low, least - slack), low)
        high = np.where(sketched & same_aside, most + slack, high)
        distance = np.where(sketched, distance, np.nan)
    widest = np.sqrt(parts) * np.nan_to_num(np.maximum(a.max - b.min, b.max - a.min))
    high = np.maximum(np.where(same_aside | ~specials, np.minimum(high, widest), high), low)
    distance = np.where(low > 0, np.fmax(distance, low), distance).clip(max=high)
    equal = (rows is b.table.rows) & (a.dtype == b.dtype) & (a.checksum == b.checksum)
    bounds = (np.where(equal, 0, np.where(apart, np.inf, x)) for x in (distance, low, high))
    return Estimate(*bounds, norm)  # type: ignore[call-arg]


def length(sketch: NDArray[np.floating]) -> Floats:
    return np.sqrt(np.einsum("...j,...j->...", sketch, sketch, dtype=np.float64))


def norm_of(records: Columns) -> Floats:
    """‖a‖ over the finite elements; or less, where the record does not hold it."""
    if records.table.rows is log.VERSION_1:
        return np.maximum(np.nan_to_num(length(records.sketch), posinf=0), records.largest)
    finite = records.size - records.nan_count - records.inf_count
    return np.fmax(records.rms * np.sqrt(finite), records.largest)


def noise(norm: Floats, parts: Ints, *, own_kernels: bool = True) -> Floats:
    """What float32 sums lose of a value's norm, by rounding and by underflow."""
    terms = np.minimum(parts, _LONGEST_SUM) if own_kernels else parts
    return 2.0**-24 * (4 + np.sqrt(terms) / 6) * norm + 2.0**-125 * np.sqrt(parts)


def _weight(parts: Ints) -> Floats:
    return np.where(parts <= mixer.CHUNK, _FIRST_WEIGHTS, mixer.WEIGHT_RMS)


def _by_sketch(a: Columns, b: Columns, parts: Ints) -> tuple[Floats, Floats, Floats]:
    """A change that is all in one group of four sums is the likeliest to look small, so the
    upper bound goes by the largest group. One chunk's weights are known, which makes it exact."""
    groups = length((a.sketch - b.sketch).reshape(-1, 4, 4)) / _weight(parts)[:, None]
    distance, exact = length(groups), parts <= mixer.CHUNK
    low, high = distance / _MARGIN, 2 * groups.max(axis=1, initial=0)
    return distance, np.where(exact, distance, low), np.where(exact, distance, high)


def _by_version_1(a: Columns, b: Columns, parts: Ints) -> tuple[Floats, Floats, Floats]:
    """Its weights are ±1, so a few changes can cancel: it bounds only what moves most sums."""
    change = a.sketch - b.sketch
    distance, spread = length(change), np.count_nonzero(change, axis=1) >= 3
    high = np.where(spread, distance * _MARGIN, np.inf)
    alone = (parts <= change.shape[1]) & (parts == a.size)
    return distance, np.where(alone, distance, distance / 3), np.where(alone, distance, high)
