"""Element types: their names in NumPy, MLIR and HLO, and how their bits encode numbers."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import ml_dtypes
import numpy as np

from hlosum.errors import InputError

Special = Literal["ieee", "fn", "fnuz", "none"]
"""What a float does with its top codes: inf and NaN; one NaN; NaN in place of -0; neither."""


@dataclass(frozen=True, eq=False)
class DType:
    """An element type. For a complex type, the fields from `bits` on describe one part."""

    name: str
    mlir: str
    hlo: int
    bits: int
    signed: bool = True
    mantissa: int | None = None
    bias: int = 0
    special: Special = "none"
    parts: int = 1

    @property
    def is_float(self) -> bool:
        return self.mantissa is not None

    @property
    def overflows_to_nan(self) -> bool:
        return self.special in ("fn", "fnuz")

    @property
    def mask(self) -> int:
        return (1 << self.bits) - 1

    @property
    def sign(self) -> int:
        return 1 << (self.bits - 1) if self.signed else 0

    @property
    def lane_bits(self) -> int:
        """The width of the integer that holds one part while it is measured."""
        return max(32, self.bits)

    @property
    def stored_bits(self) -> int:
        """The width of one part in memory, unless the layout packs it."""
        return max(8, self.bits)

    @property
    def largest(self) -> int:
        """The code of the largest finite magnitude of a float."""
        top = self.mask ^ self.sign
        return top - {"ieee": 1 << (self.mantissa or 0), "fn": 1}.get(self.special, 0)

    def power_of_two(self, exponent: int) -> int:
        """The code of a normal float."""
        return (self.bias + exponent) << (self.mantissa or 0)

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        return np.dtype(getattr(ml_dtypes, self.name, self.name))

    @property
    def part(self) -> DType:
        return self if self.parts == 1 else BY_NAME[f"float{self.bits}"]


_INTEGERS = {2: (26, 27), 4: (21, 22), 8: (2, 6), 16: (3, 7), 32: (4, 8), 64: (5, 9)}

ALL = (
    DType("bool", "i1", 1, 1, signed=False),
    *(DType(f"int{n}", f"i{n}", hlo, n) for n, (hlo, _) in _INTEGERS.items()),
    *(DType(f"uint{n}", f"ui{n}", hlo, n, signed=False) for n, (_, hlo) in _INTEGERS.items()),
    DType("float4_e2m1fn", "f4E2M1FN", 32, 4, True, 1, 1),
    DType("float6_e2m3fn", "f6E2M3FN", 36, 6, True, 3, 1),
    DType("float6_e3m2fn", "f6E3M2FN", 35, 6, True, 2, 3),
    DType("float8_e3m4", "f8E3M4", 29, 8, True, 4, 3, "ieee"),
    DType("float8_e4m3", "f8E4M3", 28, 8, True, 3, 7, "ieee"),
    DType("float8_e4m3b11fnuz", "f8E4M3B11FNUZ", 23, 8, True, 3, 11, "fnuz"),
    DType("float8_e4m3fn", "f8E4M3FN", 20, 8, True, 3, 7, "fn"),
    DType("float8_e4m3fnuz", "f8E4M3FNUZ", 25, 8, True, 3, 8, "fnuz"),
    DType("float8_e5m2", "f8E5M2", 19, 8, True, 2, 15, "ieee"),
    DType("float8_e5m2fnuz", "f8E5M2FNUZ", 24, 8, True, 2, 16, "fnuz"),
    DType("float8_e8m0fnu", "f8E8M0FNU", 33, 8, False, 0, 127, "fn"),
    DType("bfloat16", "bf16", 16, 16, True, 7, 127, "ieee"),
    DType("float16", "f16", 10, 16, True, 10, 15, "ieee"),
    DType("float32", "f32", 11, 32, True, 23, 127, "ieee"),
    DType("float64", "f64", 12, 64, True, 52, 1023, "ieee"),
    DType("complex64", "complex<f32>", 15, 32, True, 23, 127, "ieee", parts=2),
    DType("complex128", "complex<f64>", 18, 64, True, 52, 1023, "ieee", parts=2),
    DType("uint1", "ui1", 31, 1, signed=False),
    DType("float8_e5m3fnu", "f8E5M3FNU", 37, 8, False, 3, 15, "fn"),
)
"""New types go last: a type's position numbers its kernels in stored modules."""

BY_NAME = {dtype.name: dtype for dtype in ALL}
NUMBERS = {dtype.name: number for number, dtype in enumerate(ALL)}
BY_MLIR = {dtype.mlir: dtype for dtype in ALL}
BY_HLO = {dtype.hlo: dtype for dtype in ALL}


def of(dtype: np.dtype[Any]) -> DType:
    if dtype.name not in BY_NAME:
        raise InputError(f"cannot checksum {dtype} elements: pass an array of numbers or booleans")
    return BY_NAME[dtype.name]
