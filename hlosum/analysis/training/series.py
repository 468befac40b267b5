"""Robust statistics of series. Each takes an array of steps by values, with NaN for no number."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from hlosum.analysis.training.history import Floats
from hlosum.traces.columns import Ints

WINDOW, BLOCK, LEAST = 48, 8, 16
"""What is usual for each `BLOCK` of steps comes from the `WINDOW` before, of `LEAST` or more."""

_AS_DEVIATION = 1.4826
_CELLS = 2**18


def logarithm(sizes: Floats) -> Floats:
    """A value that is all zeros has no size to compare."""
    return np.log(np.where(sizes > 0, sizes, np.nan))


def median(values: Floats, axis: int = 0) -> Floats:
    """As `np.nanmedian`, which takes a Python step for each long row, and warns."""
    ordered = np.sort(values, axis)
    count = (~np.isnan(ordered)).sum(axis, keepdims=True)
    low, high = (np.take_along_axis(ordered, i, axis) for i in ((count - 1) // 2, count // 2))
    return ((low + high) / 2).squeeze(axis)


def spread(values: Floats, axis: int = 0) -> Floats:
    """The standard deviation that the median deviation implies."""
    return _AS_DEVIATION * median(abs(values - np.expand_dims(median(values, axis), axis)), axis)


def noise(values: Floats, axis: int = 0) -> Floats:
    """The spread of a series, without its trend."""
    return spread(np.diff(values, axis=axis), axis) / np.sqrt(2)


class Usual(NamedTuple):
    """For each step and value."""

    middle: Floats
    spread: Floats
    top: Floats


def usual(levels: Floats, start: int = 0) -> Usual:
    """From row `start` on. The first rows have no past: they get the first window, less its top."""
    steps, values = levels.shape
    padded = np.concatenate([np.full((WINDOW, values), np.nan), levels])
    windows = sliding_window_view(padded, WINDOW, axis=0)[:steps:BLOCK]
    found, stride = np.full((3, len(windows), values), np.nan), max(1, _CELLS // (WINDOW * values))
    for first in range(start // BLOCK, len(windows), stride):
        some = windows[first : first + stride]
        found[:, first : first + stride] = median(some, 2), noise(some, 2), np.fmax.reduce(some, 2)
    early = levels[:WINDOW]
    second = -np.sort(-early, axis=0)[1]
    found[:, : LEAST // BLOCK] = np.array([median(early), spread(early), second])[:, None]
    return Usual(*np.repeat(found, BLOCK, axis=1)[:, :steps])


class Bend(NamedTuple):
    """For each value: where its series turns upwards, if it does."""

    at: Ints
    """The last step on the earlier course."""
    gain: Floats
    """How far above that course it ends."""
    noise: Floats


def bend(times: Floats, levels: Floats) -> Bend:
    """The least-squares fit of two lines that meet, the second steeper. No level may be NaN."""
    t = (times - times[-1]) / (times[-1] - times[0])
    basis = np.linalg.qr(np.stack([np.ones_like(t), t], axis=1))[0]
    rest = levels - basis @ (basis.T @ levels)

    def after(values: Floats) -> Floats:
        return np.cumsum(values[::-1], axis=0)[::-1]

    def with_each_hinge(values: Floats) -> Floats:
        return after(t[:, None] * values) - t[:, None] * after(values)

    length = after(t * t) - 2 * t * after(t) + t * t * after(np.ones_like(t))
    length = np.maximum(length - (with_each_hinge(basis) ** 2).sum(axis=1), 1e-12)
    products = with_each_hinge(rest)
    at = 1 + (products / np.sqrt(length)[:, None])[1:-1].argmax(axis=0)
    slope = np.take_along_axis(products, at[None], 0)[0] / length[at]
    return Bend(at, -slope * t[at], noise(levels))
