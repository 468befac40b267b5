"""The row of an array whose elements are all the same, with no visit to each of them.

The checksum and the sketch are linear, so they need only the sums of the chunks' keys and weights.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hlosum.formats import dtypes, log, mixer, reference
from hlosum.formats.mixer import CHUNK
from hlosum.formats.reference import NUMPY

_PERIOD = 4 * CHUNK  # so many elements of any type are whole chunks
_RUN = 2**15


def measure(element: NDArray[Any], size: int, rows: log.RowFormat = log.CURRENT) -> log.Words:
    """What `reference.measure` gives for `size` copies of a scalar."""
    dtype, (periods, left) = dtypes.of(element.dtype), divmod(size, _PERIOD)
    if rows is not log.CURRENT or not periods or dtype.parts > 1:
        return reference.measure(np.broadcast_to(element, size), 0, rows)
    period, count = np.full(_PERIOD, element), size - left
    one, row = reference.measure(period), reference.measure(period[:left], count)
    for field in log.COUNTS, log.SUM_OF_SQUARES:
        with np.errstate(over="ignore"):
            field.of(row)[:] += periods * field.of(one)
    log.KEYS.of(row)[:] = log.KEYS.of(one)

    stored = np.dtype(f"<u{dtype.stored_bits // 8}")
    lanes = period.view(stored).astype(f"u{dtype.lane_bits // 8}") & dtype.mask
    classes = mixer.classify(NUMPY, dtype, [lanes])
    (codes,) = classes.codes
    inner = int(codes.astype(stored).view("<u4")[:CHUNK] @ reference.WORD_KEYS)
    checksum = inner * _keys(count * stored.itemsize // (4 * CHUNK)) + count * mixer.PART_KEY
    rows.checksum.of(row)[:] += np.uint64(checksum % 2**64)

    if np.any(mixer.left_out(dtype, codes, classes.special)):
        for positions in _runs(count):
            terms = mixer.aside(NUMPY, dtype, codes[:1], positions)
            log.SET_ASIDE.of(row)[:] += terms.sum(dtype=np.uint32)
    else:
        rows.sketch.of(row)[:] += float(element) * _sketch_of_ones(count // CHUNK)
    return row


def _runs(count: int) -> Iterator[NDArray[np.uint32]]:
    for begin in range(0, count, _RUN):
        yield np.arange(begin, min(count, begin + _RUN)).astype(np.uint32)


@lru_cache(maxsize=256)
def _keys(chunks: int) -> int:
    return sum(int(mixer.chunk_key(NUMPY, run).sum()) for run in _runs(chunks))


@lru_cache(maxsize=256)
def _sketch_of_ones(chunks: int) -> NDArray[np.float64]:
    weights = np.sum([np.sum(mixer.weights(NUMPY, x), 1, np.float64) for x in _runs(chunks)], 0)
    signs = [[mixer.ROTATION[(place ^ k) % 4][k] for k in range(4)] for place in range(CHUNK)]
    return np.array(signs, np.float64) @ weights
