"""The NumPy evaluation of the mixer: the answer that every lowering must match."""

from __future__ import annotations

__lazy_modules__ = ["jax"]

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike, NDArray

from hlosum.formats import dtypes, log, mixer
from hlosum.formats.dtypes import DType

_CHUNK = 2**15  # the temporaries stay in cache


class NumPyAlgebra:
    def where(self, condition: Any, then: Any, otherwise: Any) -> Any:
        return np.where(condition, then, otherwise)

    def maximum(self, a: Any, b: Any) -> Any:
        return np.maximum(a, b)

    def low_word(self, wide: Any) -> Any:
        return wide.astype(np.uint32)

    def to_float(self, code: Any, dtype: DType) -> Any:
        return numbers(code, dtype).astype(np.float32)

    def flip_sign(self, number: Any, word: Any) -> Any:
        return (number.view(np.uint32) ^ (word & 0x80000000)).view(np.float32)


NUMPY = NumPyAlgebra()


def numbers(codes: NDArray[Any], dtype: DType) -> NDArray[Any]:
    """The numbers of a real type that `codes` encode."""
    return codes.astype(f"u{dtype.stored_bits // 8}").view(dtype.numpy)


def checksum(array: ArrayLike) -> int:
    """The 64-bit checksum that the device logs for `array`.

    It depends on each element's bits and row-major position, and so on the dtype: a Python list
    of floats is float64 here, though JAX would make it float32.

    >>> hex(checksum(np.float32([1, 2, 3])))
    '0xfe83527f392667ba'
    """
    return int(log.field(measure(array), log.CHECKSUM))


def measure(array: ArrayLike, start: int = 0) -> log.Words:
    """The untagged log row of `array`, whose first element is at position `start`."""
    values = _as_numpy(array)
    dtype = dtypes.of(values.dtype)
    row = np.zeros(log.WORDS, np.uint32)
    wide, sketch = row.view(np.uint64), np.zeros(log.BUCKETS)
    with np.errstate(all="ignore"):
        for size, codes in _chunks(values, dtype):
            first = np.uint32(start % 2**32)
            index = np.arange(size, dtype=np.uint32) + first
            high = (index < first) + np.uint32(start >> 32) if start + size > 2**32 else None
            terms = mixer.terms(NUMPY, dtype, codes, mixer.key_of(index), high)
            for word, lanes in enumerate((terms.low, terms.high), log.CHECKSUM):
                row[word] += lanes.sum(dtype=np.uint32)
            for word, flags in ((log.NAN, terms.nan), (log.INF, terms.inf), (log.ZERO, terms.zero)):
                if flags is not None:
                    wide[word // 2] += np.uint64(np.count_nonzero(flags) * size // flags.size)
            for word, keys in ((log.MIN_KEY, terms.min_key), (log.MAX_KEY, terms.max_key)):
                wide[word // 2] = max(wide[word // 2], keys.max())
            for i in range(min(size, log.BUCKETS)):
                sketch[(start + i) % log.BUCKETS] += terms.sketch[i :: log.BUCKETS].sum()
            start += size
        row[log.SKETCH :] = sketch.astype(np.float32).view(np.uint32)
    return row


def _as_numpy(array: Any) -> NDArray[Any]:
    # A typed PRNG key is its key data on the device.
    if str(getattr(array, "dtype", "")).startswith("key<"):
        array = jax.random.key_data(array)
    return np.asarray(array)


def _chunks(values: NDArray[Any], dtype: DType) -> Iterator[tuple[int, list[NDArray[Any]]]]:
    """Runs of elements, each as its length and its parts' codes. A splat is never expanded."""
    splat = not any(values.strides)
    flat = values.flat if splat else values.reshape(-1)
    for begin in range(0, values.size, _CHUNK):
        size = min(_CHUNK, values.size - begin)
        chunk = np.ascontiguousarray(flat[begin : begin + (1 if splat else size)], dtype.numpy)
        codes = chunk.view(f"u{dtype.stored_bits // 8}").astype(f"u{dtype.lane_bits // 8}")
        if dtype.bits < 8:
            codes &= dtype.mask
        yield size, [codes[part :: dtype.parts] for part in range(dtype.parts)]
