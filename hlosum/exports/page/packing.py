"""Columns of numbers as text that a script turns back into typed arrays."""

from __future__ import annotations

import base64
import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hlosum.exports.view import Arrays

_TYPES = ("u1", "i1", "u2", "i2", "u4", "i4", "f4", "f8")
_SAMPLE = 2**16


def packed(columns: Arrays) -> dict[str, dict[str, Any]]:
    """Each in the narrowest type that is exact. A checksum is two words, the low one first. A
    column of run b is given as its XOR with run a's, since most of the two is equal."""
    narrow = {name: _narrowest(values) for name, values in columns.items()}
    result = {}
    for name, values in narrow.items():
        raw, base = values.view(np.uint8), narrow.get(f"a.{name[2:]}")
        xor = name.startswith("b.") and base is not None and base.dtype == values.dtype
        data = (raw ^ base.view(np.uint8) if xor and base is not None else raw).tobytes()
        sample = data[len(data) // 2 :][:_SAMPLE]
        deflated = len(zlib.compress(sample, 1)) < 0.8 * len(sample)
        text = base64.b64encode(zlib.compress(data, 1) if deflated else data).decode()
        result[name] = {
            "type": values.dtype.str[1:],
            "xor": xor,
            "deflated": deflated,
            "text": text,
        }
    return result


def rounded(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """An estimate to the digits of a float32, and in its type where the range allows."""
    with np.errstate(over="ignore"):
        single = values.astype(np.float32)
    return np.where(np.isinf(single) | (abs(single) < 1e-37), values, single)


@np.errstate(all="ignore")
def _narrowest(values: NDArray[Any]) -> NDArray[Any]:
    if values.dtype == np.uint64:
        return values.astype("<u8").view("<u4")
    for name in _TYPES:
        if all(np.array_equal(x.astype(name), x, equal_nan=True) for x in (values[:64], values)):
            break
    return np.ascontiguousarray(values, f"<{name}")
