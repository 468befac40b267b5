"""The checksum and the sketch of format version 1, over the mixer's algebra.

A stored module, bundle or golden trace of that version is run with them, so that its records can
be compared bit for bit.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from operator import add

from hlosum.formats.dtypes import DType
from hlosum.formats.mixer import Algebra, Classes, Lanes, scramble

BUCKETS = 8
"""Element `i` goes to sum `i % BUCKETS` of the sketch."""


def terms(
    algebra: Algebra, dtype: DType, classes: Classes, numbers: Sequence[Lanes], position: Lanes
) -> tuple[Lanes, Lanes, Lanes]:
    """What elements at a 64-bit `position` add to the checksum's two lanes, and to the sketch.

    `numbers` has each part as a float32.
    """
    key = algebra.resized(position, 32) * 0x9E3779B1 + 0x7F4A7C15
    wide_key = key + algebra.resized(position >> 32, 32) * 0x85EBCA77
    first, *rest = (
        algebra.resized(code >> shift if shift else code, 32)
        for code in classes.codes
        for shift in range(0, dtype.lane_bits, 32)
    )
    carry = key ^ key
    for word in reversed(rest):
        carry = scramble((word ^ wide_key) + carry)
    low = scramble((first + carry) ^ key)
    high = ((low ^ wide_key) + carry) * 0xC2B2AE3D
    signed = reduce(add, (algebra.flip_sign(x, key * key << i) for i, x in enumerate(numbers)))
    if classes.special is not None:
        signed = algebra.where(classes.special, 0, signed)
    return low, high ^ (high >> 15), signed
