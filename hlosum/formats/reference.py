"""The NumPy evaluation of the mixer: the answer that every lowering must match."""

from __future__ import annotations

__lazy_modules__ = ["jax"]

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike, NDArray

from hlosum.formats import dtypes, log, mixer, version1
from hlosum.formats.dtypes import DType
from hlosum.formats.mixer import CHUNK, Classes

_RUN = 2**15  # the temporaries stay in cache


class NumPyAlgebra:
    def where(self, condition: Any, then: Any, otherwise: Any) -> Any:
        return np.where(condition, then, otherwise)

    def maximum(self, a: Any, b: Any) -> Any:
        return np.maximum(a, b)

    def resized(self, lanes: Any, bits: int) -> Any:
        return lanes.astype(f"u{bits // 8}")

    def signed_float(self, word: Any) -> Any:
        return word.view(np.int32).astype(np.float32)

    def flip_sign(self, number: Any, word: Any) -> Any:
        return (number.view(np.uint32) ^ (word & 0x80000000)).view(np.float32)


NUMPY = NumPyAlgebra()
WORD_KEYS = mixer.word_key(np.arange(CHUNK, dtype=np.uint32)).astype(np.uint64)


def numbers(codes: NDArray[Any], dtype: DType) -> NDArray[Any]:
    """The numbers of a real type that `codes` encode."""
    return codes.astype(f"u{dtype.stored_bits // 8}").view(dtype.numpy)


def checksum(array: ArrayLike) -> int:
    """The 64-bit checksum that the device logs for `array`.

    It depends on each element's bits and row-major position, and so on the dtype: a Python list
    of floats is float64 here, though JAX would make it float32.

    >>> hex(checksum(np.float32([1, 2, 3])))
    '0x305c144c39f743f'
    """
    values = _as_numpy(array)
    dtype = dtypes.of(values.dtype)
    return sum(_checksum(dtype, *run) for run in _runs(values, dtype, 0)) % 2**64


def measure(array: ArrayLike, start: int = 0, rows: log.RowFormat = log.CURRENT) -> log.Words:
    """The untagged log row of `array`, whose first element is at position `start`."""
    values = _as_numpy(array)
    dtype, row = dtypes.of(values.dtype), np.zeros(rows.words, np.uint32)
    add, sketch = _add if rows is log.CURRENT else _add_version_1, np.zeros(rows.sketch.length)
    with np.errstate(all="ignore"):
        for position, classes in _runs(values, dtype, start):
            flags = classes.nan, classes.inf, classes.zero
            counts = [0 if x is None else int(np.count_nonzero(x)) for x in flags]
            log.COUNTS.of(row)[:] += np.array(counts, np.uint64)
            keys = np.array([x.max() for x in mixer.range_keys(NUMPY, dtype, classes)], np.uint64)
            log.KEYS.of(row)[:] = np.maximum(log.KEYS.of(row), keys)
            sketch += add(row, dtype, position, classes)
        rows.sketch.of(row)[:] = sketch
    return row


def sketch_of(parts: NDArray[Any], start: int = 0) -> NDArray[np.float64]:
    """The sketch of real numbers, the first of which is part number `start`."""
    chunks, table = _in_chunks(parts.astype(np.float64), start, CHUNK)
    products = table.T @ np.array(mixer.weights(NUMPY, chunks), np.float64).T
    sums = np.zeros(CHUNK)
    for place, k in np.ndindex(products.shape):
        sums[place ^ k] += mixer.ROTATION[place % 4][k] * products[place, k]
    return sums


def _in_chunks(flat: NDArray[Any], start: int, length: int) -> tuple[Any, NDArray[Any]]:
    """The numbers of the chunks that a run touches, and the run as their rows, filled with 0."""
    first, lead = divmod(start, length)
    table = np.zeros((-(-(lead + len(flat)) // length), length), flat.dtype)
    table.reshape(-1)[lead : lead + len(flat)] = flat
    return (first + np.arange(len(table))).astype(np.uint32), table


def _interleaved(parts: list[NDArray[Any]]) -> NDArray[Any]:
    return parts[0] if len(parts) == 1 else np.stack(parts, 1).reshape(-1)


def _checksum(dtype: DType, position: int, classes: Classes) -> int:
    width = dtype.stored_bits // 8
    stored = _interleaved(classes.codes).astype(f"<u{width}", copy=False)
    chunks, table = _in_chunks(stored, position * dtype.parts, 4 * CHUNK // width)
    inner = np.einsum("ij,j->i", table.view("<u4"), WORD_KEYS)
    return int(inner @ mixer.chunk_key(NUMPY, chunks)) + len(stored) * mixer.PART_KEY


def _add(row: log.Words, dtype: DType, position: int, classes: Classes) -> NDArray[Any]:
    log.CURRENT.checksum.of(row)[:] += np.uint64(_checksum(dtype, position, classes) % 2**64)
    codes, start = _interleaved(classes.codes), position * dtype.parts
    parts = numbers(codes, dtype.part).astype(np.float64)
    if classes.special is not None:
        special = np.repeat(classes.special, dtype.parts)
        parts[special] = 0
    log.SUM_OF_SQUARES.of(row)[:] += parts @ parts
    if classes.special is not None:
        at = np.flatnonzero(np.asarray(mixer.left_out(dtype, codes, special)))
        terms = mixer.aside(NUMPY, dtype, codes[at], (start + at).astype(np.uint32))
        log.SET_ASIDE.of(row)[:] += terms.sum(dtype=np.uint32)
        parts[at] = 0
    return sketch_of(parts, start)


def _add_version_1(row: log.Words, dtype: DType, position: int, classes: Classes) -> NDArray[Any]:
    at = position + np.arange(len(classes.codes[0]))
    parts = [numbers(code, dtype.part).astype(np.float32) for code in classes.codes]
    *lanes, signed = version1.terms(NUMPY, dtype, classes, parts, at.astype(np.uint64))
    log.VERSION_1.checksum.of(row)[:] += np.sum(lanes, axis=1, dtype=np.uint32)
    return np.bincount(at % version1.BUCKETS, signed, version1.BUCKETS)


def _as_numpy(array: Any) -> NDArray[Any]:
    # A typed PRNG key is its key data on the device.
    if str(getattr(array, "dtype", "")).startswith("key<"):
        array = jax.random.key_data(array)
    return np.asarray(array)


def _runs(values: NDArray[Any], dtype: DType, start: int) -> Iterator[tuple[int, Classes]]:
    """Runs of elements, each with the position of its first. A splat is never all expanded."""
    flat = values.reshape(-1)
    for begin in range(0, values.size, _RUN):
        run = np.ascontiguousarray(flat[begin : begin + _RUN], dtype.numpy)
        codes = run.view(f"u{dtype.stored_bits // 8}").astype(f"u{dtype.lane_bits // 8}")
        if dtype.bits < 8:
            codes &= dtype.mask
        parts = [codes[part :: dtype.parts] for part in range(dtype.parts)]
        yield start + begin, mixer.classify(NUMPY, dtype, parts)
