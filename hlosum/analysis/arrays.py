"""Comparing real values, where a live run has them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence, Set
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hlosum.analysis.diff.estimate import EXACT, Mask, Tolerance
from hlosum.analysis.diff.pairs import same_shape
from hlosum.analysis.diff.results import Outcome
from hlosum.analysis.notes import Gap
from hlosum.analysis.wording import count
from hlosum.formats import dtypes, mixer, reference

Array = NDArray[Any]
Sizes = Set[tuple[int, int]]
"""The sizes in which two sides' arguments differ, such as two batch sizes."""

_OUTLIER = 10
"""How many times beyond the tolerance one element has to be, to make its array differ."""


class Difference(NamedTuple):
    at: tuple[int, ...]
    a: Any
    b: Any
    ulps: int | None
    """How many representable numbers apart they are, if both are real and of one dtype."""


def corners(a: Array, b: Array) -> tuple[Array, Array] | None:
    """The leading corner that two arrays have in common."""
    if a.ndim != b.ndim:
        return (a, b.reshape(a.shape)) if same_shape(a.shape, b.shape) else None
    corner: Any = (*(slice(min(sizes)) for sizes in zip(a.shape, b.shape, strict=True)), ...)
    return a[corner], b[corner]


def _wide(array: Array) -> Array:
    with np.errstate(invalid="ignore"):
        return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def non_finite(array: Array) -> Mask:
    if not dtypes.of(array.dtype).is_float:
        return np.zeros(array.shape, bool)
    return np.asarray(~np.isfinite(array))


def unequal(a: Array, b: Array) -> Mask:
    """Where the bits differ, or across dtypes the numbers. All NaNs are one."""
    if a.dtype != b.dtype:
        a, b = _wide(a), _wide(b)
        differ = a != b
    else:
        ours, theirs = (np.frombuffer(x.tobytes(), f"V{x.itemsize}") for x in (a, b))
        differ = (ours != theirs).reshape(a.shape)
    with np.errstate(invalid="ignore"):
        return np.asarray(differ & ~((a != a) & (b != b)))


def differ(a: Array, b: Array, tolerance: Tolerance = EXACT) -> bool:
    """Whether arrays of one shape differ: in any bit, or else by their error's root mean square,
    or by one element that is far beyond the tolerance."""
    changed = unequal(a, b)
    if not (tolerance and changed.any()):
        return bool(changed.any())
    a, b = _wide(a), _wide(b)
    with np.errstate(all="ignore"):
        errors = np.abs(a[changed] - b[changed])
        # A mask's fill value, the same on both sides, would make any error look small.
        sizes = np.abs(a[np.isfinite(a) & (changed | (np.abs(a) < 2.0**mixer.HUGE_EXPONENT))])
        rms, error = _rms(sizes, len(sizes)), _rms(errors, len(sizes))
        each = tolerance.atol + tolerance.rtol * np.maximum(np.abs(a[changed]), rms)
    return not (
        error <= tolerance.atol + tolerance.rtol * rms and (errors <= _OUTLIER * each).all()
    )


def _rms(sizes: Array, count: int) -> float:
    """Scaled first, since the squares of a float64 can overflow or vanish."""
    scale = sizes.max(initial=0) or 1
    return float(scale * np.linalg.norm(sizes / scale) / np.sqrt(max(count, 1)))


def judge(
    a: Sequence[Array], b: Sequence[Array], tolerance: Tolerance = EXACT, sizes: Sizes = frozenset()
) -> Outcome:
    """Compare two sides' results. Where `sizes` explain their shapes, the overlap counts."""
    if len(a) != len(b):
        return Outcome(unlike=(count(len(a), "array"), str(len(b))))
    outcome = Outcome()
    for position, (ours, theirs) in enumerate(zip(a, b, strict=True)):
        common = corners(ours, theirs)
        kinds = [f"{each.dtype}{list(each.shape)}" for each in (ours, theirs)]
        if same_shape(ours.shape, theirs.shape):
            common = ours, theirs.reshape(ours.shape)
        elif not sizes:
            outcome |= Outcome(frozenset({position}), unlike=(kinds[0], kinds[1]))
            continue
        elif not (common and common[0].size and _follow(ours.shape, theirs.shape, sizes)):
            gap = Gap.NO_OVERLAP(position=position, ours=kinds[0], theirs=kinds[1])
            outcome |= Outcome(gaps=(gap,))
            continue
        if differ(*common, tolerance):
            outcome |= Outcome(frozenset({position}))
    return outcome


def _follow(a: tuple[int, ...], b: tuple[int, ...], sizes: Sizes) -> bool:
    """Whether each axis that differs does so as an argument's does, by ratio or by difference."""
    return all(
        m == n or any(m * j == n * i or m - n == i - j for i, j in sizes)
        for m, n in zip(a, b, strict=True)
    )


def differences(a: Array, b: Array, where: Mask) -> Iterator[Difference]:
    dtype = dtypes.of(a.dtype)
    for at in map(tuple, np.argwhere(where).tolist()):
        pair, ulps = np.array([a[at], b[at]]), None
        if a.dtype == b.dtype and dtype.parts == 1 and not non_finite(pair).any():
            codes = pair.view(f"u{pair.itemsize}").astype(np.uint64) & dtype.mask
            low, high = sorted(mixer.order_key(reference.NUMPY, dtype, codes).tolist())
            ulps = high - low
        yield Difference(at, a[at].item(), b[at].item(), ulps)
