"""Decoding a single flipped bit from two records.

The checksum is linear, so a change to one word changes it by that change times the word's keys.
Dividing by each word's keys in turn leaves a small number at the right word, and seldom elsewhere.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hlosum.analysis.diff import estimate
from hlosum.formats import dtypes, limits, log, mixer, reference
from hlosum.formats.dtypes import DType
from hlosum.traces.columns import Columns

_CHUNKS_AT_ONCE = 2**12


class Flip(NamedTuple):
    element: int
    bit: int


def flipped(a: Columns, b: Columns) -> Flip | None:
    """The one bit in which two records' values differ, if all their fields bear that out."""
    dtype, size = dtypes.ALL[a.dtype[0]], int(a.size[0])
    counts = (a.nan_count - b.nan_count, a.inf_count - b.inf_count, a.zero_count - b.zero_count)
    stored = size * dtype.parts * dtype.stored_bits
    if (
        not (a.table.rows is b.table.rows is log.CURRENT and a.table.measured)
        or np.abs(counts).max() > 1
        or stored > 8 * limits.DECODED_BYTES
    ):
        return None
    change = (int(b.checksum[0]) - int(a.checksum[0])) % 2**64
    found = []
    for word, difference in _changed_words(change, -(-stored // 32)):
        part, shift = divmod(32 * word + _lowest_bit(difference), dtype.stored_bits)
        low = _lowest_bit(difference) - shift  # of the part, in the word
        moved = abs(difference) >> low if low >= 0 else abs(difference) << -low
        bit = _bit(dtype, moved, to_nan=bool(counts[0][0]))
        if bit is not None and part < size * dtype.parts and _borne_out(a, b, part, bit):
            found.append(Flip(part // dtype.parts, part % dtype.parts * dtype.bits + bit))
    return found[0] if len(found) == 1 else None


def _lowest_bit(number: int) -> int:
    return (number & -number).bit_length() - 1


def _inverse(odd: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Modulo 2**64. Each of Newton's steps doubles the bits that are right."""
    inverse = odd
    for _ in range(5):
        inverse = inverse * (2 - odd * inverse)
    return inverse


def _changed_words(change: int, words: int) -> Iterator[tuple[int, int]]:
    """Each word that alone could have changed the checksum so, and by how much."""
    quotients, chunks = np.uint64(change) * _inverse(reference.WORD_KEYS), -(-words // mixer.CHUNK)
    for first in range(0, chunks if change else 0, _CHUNKS_AT_ONCE):
        numbers = np.arange(first, min(first + _CHUNKS_AT_ONCE, chunks), dtype=np.uint32)
        keys = _inverse(mixer.chunk_key(reference.NUMPY, numbers))
        differences = np.outer(keys, quotients).reshape(-1).view(np.int64)
        for i in np.flatnonzero((differences < 2**32) & (differences > -(2**32))).tolist():
            yield first * mixer.CHUNK + i, int(differences[i])


def _bit(dtype: DType, moved: int, *, to_nan: bool) -> int | None:
    """The bit whose flip moves a code by that much. Any NaN counts as the code of all ones."""
    if not to_nan or dtype.special == "fnuz":
        return _lowest_bit(moved) if moved.bit_count() == 1 and moved <= dtype.mask else None
    code = dtype.mask - moved
    if code < 0 or dtype.bits == 64:
        return None
    neighbours = (code ^ (1 << np.arange(dtype.bits))).astype(np.uint32)
    nans = np.flatnonzero(np.asarray(mixer.classify(reference.NUMPY, dtype, [neighbours]).nan))
    return int(nans[0]) if len(nans) == 1 else None


def _borne_out(a: Columns, b: Columns, part: int, bit: int) -> bool:
    """Whether the sketch moved as one part would move it, by an amount that fits the bit."""
    dtype, unit = dtypes.ALL[a.dtype[0]], reference.sketch_of(np.ones(1), part)
    sizes = [estimate.length(each.sketch)[0] / mixer.WEIGHT_RMS for each in (a, b)]
    if (largest := max(a.largest[0], b.largest[0])) < 2.0**mixer.HUGE_EXPONENT:
        sizes += [estimate.norm_of(each)[0] for each in (a, b)]
    slack = 4 * estimate.noise(np.array(max(sizes)), a.size * dtype.parts)[0] * mixer.WEIGHT_RMS
    change = b.sketch[0].astype(np.float64) - a.sketch[0]
    moved = change @ unit / (unit @ unit)
    aside = a.set_aside[0] != b.set_aside[0]
    if estimate.length(change - moved * unit) > slack and not (aside and dtype.parts > 1):
        return False
    if aside:
        return dtype.is_float
    slack, moved = slack / estimate.length(unit), abs(moved)
    if max(abs(a.min - b.min)[0], abs(a.max - b.max)[0]) > moved + slack:
        return False
    if dtype.mantissa is None:
        return bool(abs(moved - 2.0**bit) <= slack)
    if bit >= dtype.mantissa or moved <= slack:
        return bool(moved <= 2 * largest + slack)
    step = 2.0 ** round(math.log2(moved))
    within = moved - slack <= max(largest, _least_normal(dtype)) * 2.0 ** (bit - dtype.mantissa)
    return bool(within and abs(moved - step) <= 2 * slack)


def _least_normal(dtype: DType) -> float:
    return 2.0 ** (1 - dtype.bias)
