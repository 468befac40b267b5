"""Structured changes to an array, of the kinds that a weak checksum or sketch would miss."""

from collections.abc import Callable
from typing import Any

import numpy as np

from hlosum.formats import dtypes


def _swapped(x: Any, random: Any) -> None:
    rows, column = random.choice(len(x), 2, replace=False), random.integers(x.shape[1])
    x[rows, column] = x[rows[::-1], column]


def _column_raised(x: Any, random: Any) -> None:
    x[:, random.integers(x.shape[1])] += 10


def _signs_flipped(x: Any, random: Any) -> None:
    x.flat[random.choice(x.size, 2, replace=False)] *= -1


def _hadamard(x: Any, random: Any) -> None:
    odd = np.bitwise_count(np.arange(x.size) & random.integers(1, x.size)) % 2
    x += np.float32(0.5) - odd.reshape(x.shape)


def _one_element(x: Any, random: Any) -> None:
    x.flat[random.integers(x.size)] += 1


def _rows_swapped(x: Any, random: Any) -> None:
    rows = random.choice(len(x), 2, replace=False)
    x[rows] = x[rows[::-1]]


def _rolled(x: Any, random: Any) -> None:
    x[:] = np.roll(x, random.integers(1, x.size))


def _scaled(x: Any, random: Any) -> None:
    x *= np.float32(1 + 10 ** random.uniform(-3, -1))


CHANGES: dict[str, Callable[[Any, Any], None]] = {
    "swap in a column": _swapped,
    "column raised": _column_raised,
    "two signs flipped": _signs_flipped,
    "Hadamard pattern": _hadamard,
    "one element": _one_element,
    "rows swapped": _rows_swapped,
    "rolled": _rolled,
    "scaled": _scaled,
    "one-hot moved": _rolled,
}
"""Each changes its array in place."""


def pair(change: str, random: np.random.Generator) -> tuple[Any, Any, float]:
    """An array, its changed copy, and their true relative error, which is at least 1e-4."""
    while True:
        a = random.normal(size=random.choice([3, 8, 16, 37, 64, 128], 2)).astype(np.float32)
        a = np.float32(a == a.max()) if change == "one-hot moved" else a
        CHANGES[change](b := a.copy(), random)
        if (error := np.linalg.norm(np.float64(a) - b) / np.linalg.norm(a)) >= 1e-4:
            return a, b, float(error)


def flipped(x: Any, element: int, bit: int) -> Any:
    dtype, y = dtypes.of(x.dtype), x.copy()
    codes = y.reshape(-1).view(f"u{dtype.stored_bits // 8}")
    codes[element * dtype.parts + bit // dtype.bits] ^= codes.dtype.type(1 << bit % dtype.bits)
    return y
