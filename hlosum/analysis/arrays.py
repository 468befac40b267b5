"""Comparing real values, where a live run has them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hlosum.analysis.diff.pairs import EXACT, Mask, Tolerance
from hlosum.formats import dtypes, mixer, reference

Array = NDArray[Any]


class Difference(NamedTuple):
    at: tuple[int, ...]
    a: Any
    b: Any
    ulps: int | None
    """How many representable numbers apart they are, if both are real and of one dtype."""


def corners(a: Array, b: Array) -> tuple[Array, Array] | None:
    """The leading corner that two arrays have in common."""
    if a.ndim != b.ndim:
        return (a, b.reshape(a.shape)) if a.size == b.size else None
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
    if (common := corners(a, b)) is None:
        return True
    changed = unequal(*common)
    if not (tolerance and changed.any()):
        return bool(changed.any())
    a, b = map(_wide, common)
    allowed = tolerance.rtol * np.linalg.norm(a[np.isfinite(a)]) + tolerance.atol * a.size**0.5
    return not np.linalg.norm(a[changed] - b[changed]) <= allowed


def any_differ(a: Sequence[Array], b: Sequence[Array], tolerance: Tolerance = EXACT) -> bool:
    return len(a) != len(b) or any(differ(*pair, tolerance) for pair in zip(a, b, strict=True))


def differences(a: Array, b: Array, where: Mask) -> Iterator[Difference]:
    dtype = dtypes.of(a.dtype)
    for at in map(tuple, np.argwhere(where).tolist()):
        pair, ulps = np.array([a[at], b[at]]), None
        if a.dtype == b.dtype and dtype.parts == 1 and not non_finite(pair).any():
            codes = pair.view(f"u{pair.itemsize}").astype(np.uint64) & dtype.mask
            low, high = sorted(mixer.order_key(reference.NUMPY, dtype, codes).tolist())
            ulps = high - low
        yield Difference(at, a[at].item(), b[at].item(), ulps)
