"""What each element adds to a record. docs/checksum.md is the specification.

This is the only copy of the keys, the weights and the classes of numbers. It is written over
`Lanes`, unsigned integers with Python's operators, and is evaluated over NumPy arrays, StableHLO
values and LLVM vectors. Each evaluation adds the products up in the order that suits it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce
from operator import and_, or_
from typing import Any, NamedTuple, Protocol

from hlosum.formats.dtypes import DType

Lanes = Any

CHUNK = 16
"""How many neighbouring words share a key, and how many neighbouring parts share weights."""

PART_KEY = 0x9E3779B97F4A7C15
"""What each part adds to the checksum whatever its bits, so that zeros count."""

ROTATION = ((1, 1, 1, 1), (1, -1, 1, -1), (1, -1, -1, 1), (1, 1, -1, -1))
"""Quaternion multiplication: part `j` of four, times weight `k`, goes to sum `j ^ k` with the sign
`ROTATION[j][k]`. It keeps lengths, so no change to the four can cancel itself."""

WEIGHT_RMS = 2**32 / math.sqrt(3)
"""The typical length of a chunk's four weights."""

HUGE_EXPONENT = 56
"""A float from 2**56 up, such as a mask's fill value, would drown the others in the sketch."""


class Algebra(Protocol):
    """What the mixer needs besides operators."""

    def where(self, condition: Lanes, then: Lanes | int, otherwise: Lanes | int) -> Lanes: ...
    def maximum(self, a: Lanes, b: Lanes) -> Lanes: ...
    def resized(self, lanes: Lanes, bits: int) -> Lanes:
        """Zero-extended or truncated."""

    def signed_float(self, word: Lanes) -> Lanes:
        """The float32 nearest to a word that is read as a signed integer."""

    def flip_sign(self, number: Lanes, word: Lanes) -> Lanes:
        """`number`, negated where the top bit of `word` is set."""


def scramble(word: Lanes) -> Lanes:
    # The shifts and multipliers of Chris Wellons's lowbias32, which is in the public domain.
    word = (word ^ (word >> 16)) * 0x7FEB352D
    word = (word ^ (word >> 15)) * 0x846CA68B
    return word ^ (word >> 16)


def word_key(place: Lanes) -> Lanes:
    """The odd 32-bit key of a word's place in its chunk."""
    return scramble(place + 0x2545F491) | 0x80000001


def _chunk_hash(chunk: Lanes) -> tuple[Lanes, Lanes]:
    low = scramble(chunk + 0x7F4A7C15)
    high = low * 0xC2B2AE3D
    return low, high ^ (high >> 15)


def chunk_key(algebra: Algebra, chunk: Lanes) -> Lanes:
    """The odd 64-bit key of a chunk of words."""
    low, high = _chunk_hash(chunk)
    return algebra.resized(low | 1, 64) | (algebra.resized(high, 64) << 32)


def weights(algebra: Algebra, chunk: Lanes) -> list[Lanes]:
    """The four float32 weights of a chunk of parts."""
    return [algebra.signed_float(x) for word in _chunk_hash(chunk) for x in (word, word << 16)]


def aside(algebra: Algebra, dtype: DType, code: Lanes, position: Lanes) -> Lanes:
    """What a part that the sketch leaves out adds to the checksum of such parts."""
    if dtype.bits == 64:
        code = algebra.resized(code, 32) ^ scramble(algebra.resized(code >> 32, 32))
    return scramble(code ^ (position * 0x9E3779B1 + 0x7F4A7C15))


class Classes(NamedTuple):
    """Which elements are what. None stands for a class that the dtype does not have."""

    codes: list[Lanes]
    """Of each part, with all NaNs made one."""
    nan: Lanes | None
    inf: Lanes | None
    zero: Lanes | None
    special: Lanes | None
    """A NaN or an inf."""


def classify(algebra: Algebra, dtype: DType, codes: Sequence[Lanes]) -> Classes:
    """`codes` has the bits of each part: one for a real number, and two for a complex one."""
    parts = [_classify(algebra, dtype, code) for code in codes]

    def fold(operator: Callable[[Lanes, Lanes], Lanes], name: str) -> Lanes | None:
        flags = [getattr(part, name) for part in parts]
        return None if flags[0] is None else reduce(operator, flags)

    nan, inf = fold(or_, "nan"), fold(or_, "inf")
    if len(parts) > 1 and inf is not None and nan is not None:
        inf = inf & ~nan
    canonical = [part.codes[0] for part in parts]
    return Classes(canonical, nan, inf, fold(and_, "zero"), fold(or_, "special"))


def _classify(algebra: Algebra, dtype: DType, code: Lanes) -> Classes:
    if not dtype.is_float:
        return Classes([code], None, None, code == 0, None)
    if dtype.special == "fnuz":
        nan = code == dtype.sign
        return Classes([code], nan, None, code == 0, nan)
    size = magnitude(dtype, code)
    zero = size == 0 if dtype.mantissa else None
    if dtype.special == "none":
        return Classes([code], None, None, zero, None)
    special = size > dtype.largest
    nan, inf = special, None
    if dtype.special == "ieee":
        nan, inf = size > dtype.largest + 1, size == dtype.largest + 1
    # XLA keeps neither the payload nor the sign of a NaN, so all NaNs count as one.
    return Classes([algebra.where(nan, dtype.mask, code)], nan, inf, zero, special)


def magnitude(dtype: DType, code: Lanes) -> Lanes:
    return code & (dtype.mask ^ dtype.sign)


def left_out(dtype: DType, code: Lanes, special: Lanes | None) -> Lanes | None:
    """Whether a part stays out of the sketch: it is huge, or its element is `special`."""
    if dtype.bias <= HUGE_EXPONENT:
        return special
    return (magnitude(dtype, code) > dtype.power_of_two(HUGE_EXPONENT) - 1) | special


def range_keys(algebra: Algebra, dtype: DType, classes: Classes) -> tuple[Lanes, Lanes]:
    """What each element offers to the row's minimum and maximum. Both merge by their maximum."""
    order = [order_key(algebra, dtype, code) for code in classes.codes]
    low, high = reduce(algebra.maximum, (~key for key in order)), reduce(algebra.maximum, order)
    if classes.special is None:
        return low, high
    return algebra.where(classes.special, 0, low), algebra.where(classes.special, 0, high)


def order_key(algebra: Algebra, dtype: DType, code: Lanes) -> Lanes:
    """An unsigned integer that sorts as the number does."""
    if not dtype.signed:
        return code
    if not dtype.is_float:
        return code ^ dtype.sign
    return algebra.where(code > dtype.sign - 1, code ^ dtype.mask, code ^ dtype.sign)


def code_of_key(algebra: Algebra, dtype: DType, key: Lanes) -> Lanes:
    """The inverse of `order_key`."""
    if dtype.signed and dtype.is_float:
        return algebra.where(key > dtype.sign - 1, key ^ dtype.sign, key ^ dtype.mask)
    return key ^ dtype.sign
