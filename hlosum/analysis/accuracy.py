"""How far a result is from its exact value."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

OUTLIER = 10
"""How many times the tolerance a single element may be off."""

_CHUNK = 2**16
_FILL = -1e8


class Error(NamedTuple):
    rms: float = 0.0
    """The root mean square of the differences, over the exact value's. Infinite if they are."""
    worst: float = 0.0
    """The largest difference, over the larger of its element and the root mean square."""
    absolute: float = 0.0
    """The root mean square of the differences."""

    @property
    def size(self) -> float:
        """The least tolerance that allows it."""
        return max(self.rms, self.worst / OUTLIER)


class Exact:
    """An exact result, to measure others against. Errors are relative to its distance from `base`.

    >>> Exact(np.array([3.0, 4.0])).error(np.array([3.0, 4.5])).rms
    0.1
    """

    def __init__(self, values: Array, base: Array | None = None) -> None:
        self.values, self._base = values, base
        self.has_nans, low, high = False, 0.0, 0.0
        for (chunk,) in self._chunks():
            finite = np.isfinite(chunk)
            self.has_nans |= not finite.all() and bool(np.isnan(chunk).any())
            parts = np.abs(chunk) if chunk.dtype.kind == "c" else chunk
            low = min(low, parts.min(initial=0, where=finite))
            high = max(high, parts.max(initial=0, where=finite))
        # A mask's fill value would make any error in the other elements look small.
        self._floor = _FILL if low <= _FILL and high < -_FILL / 100 else -math.inf
        self._unit = float(max(high, -low if low > self._floor else 0)) or 1.0
        squares, self._count = 0.0, 0
        for (chunk,) in self._chunks():
            kept = chunk[self._counts(chunk)] / self._unit
            squares, self._count = squares + _squares(kept), self._count + kept.size
        self.rms = self._unit * math.sqrt(squares / max(self._count, 1))

    def _counts(self, chunk: Array) -> Any:
        return np.isfinite(chunk) & (chunk.real > self._floor)

    def _chunks(self, *others: Array) -> Iterator[list[Array]]:
        """Pieces that stay in cache, so that nothing the size of a result is allocated."""
        wide = np.complex128 if self.values.dtype.kind == "c" else np.float64
        flat = [each.reshape(-1) for each in (self.values, *others)]
        for start in range(0, self.values.size, _CHUNK):
            piece = slice(start, start + _CHUNK)
            with np.errstate(invalid="ignore"):
                chunks = [each[piece].astype(wide, copy=False) for each in flat]
                if self._base is not None:
                    chunks = [each - self._base.reshape(-1)[piece].astype(wide) for each in chunks]
            yield chunks

    def error(self, result: Array) -> Error:
        if result.dtype == self.values.dtype and np.array_equal(result, self.values):
            return Error()
        squares = worst = 0.0
        with np.errstate(all="ignore"):
            for exact, real in self._chunks(result):
                apart, sizes = np.abs(real - exact), np.abs(exact)
                if not np.isfinite(apart).all():
                    agree = (real == exact) | (np.isnan(real) & np.isnan(exact))
                    apart, sizes = apart[~agree], sizes[~agree]
                    exact = exact[~agree]
                    if not np.isfinite(apart).all():
                        return Error(math.inf, math.inf, math.inf)
                worst = max(worst, np.nanmax(apart / np.maximum(sizes, self.rms), initial=0))
                kept = apart[self._counts(exact)] if self._floor == _FILL else apart
                squares += _squares(kept / self._unit)
        absolute = self._unit * math.sqrt(squares / max(self._count, 1))
        rms = absolute / self.rms if self.rms else math.inf if absolute else 0.0
        # Integers too large for float64 to tell apart are still not equal.
        least = 0.0 if self.values.dtype.itemsize < 8 or result.dtype.kind not in "iu" else 1e-19
        unequal = least and bool((result != self.values).any())
        return Error(rms, float(worst) or least * unequal, absolute)


def _squares(values: Array) -> float:
    sizes = np.abs(values) if values.dtype.kind == "c" else values
    return float(np.einsum("i,i", sizes, sizes))
