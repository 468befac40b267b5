"""The bits of a StableHLO value's elements, and the mixer's algebra over StableHLO values."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from operator import add
from typing import Any

from hlosum.dialects.mlir import builder
from hlosum.dialects.mlir.builder import Tensor
from hlosum.formats import dtypes, plan
from hlosum.formats.dtypes import DType


def dtype_of(value: Tensor) -> DType:
    return dtypes.BY_MLIR[value.element]


def parts_of(value: Tensor) -> list[Tensor]:
    dtype = dtype_of(value)
    if dtype.parts == 1:
        return [value]
    return [value.apply(name, element=dtype.part.mlir) for name in ("real", "imag")]


def code_of(part: Tensor, width: int) -> Tensor:
    """The bits of a real value's elements, zero-extended to `width`."""
    dtype, unsigned = dtype_of(part), f"ui{width}"
    if dtype.bits == 1:
        return part.convert(unsigned)
    if dtype.bits < 8 and not dtype.is_float:
        return part.convert("i32").bitcast("ui32").convert(unsigned) & dtype.mask
    if dtype.bits == 6:
        return _small_float_code(part, dtype).convert(unsigned)
    return part.bitcast(f"ui{dtype.bits}").convert(unsigned)


def _small_float_code(part: Tensor, dtype: DType) -> Tensor:
    """No integer is 6 bits wide, so the code is rebuilt from the float32, which is exact."""
    # XLA may merge a narrowing with the widening after it, and so skip its rounding.
    number, mantissa = part.apply("optimization_barrier").convert("f32"), dtype.mantissa or 0
    bits, size = number.bitcast("ui32"), number.apply("abs")
    normal = ((bits & 0x7FFFFFFF) >> (23 - mantissa)) - ((127 - dtype.bias) << mantissa)
    small = (size * 2.0 ** (dtype.bias - 1 + mantissa)).convert("ui32")
    magnitude = builder.where(size < 2.0 ** (1 - dtype.bias), small, normal)
    return magnitude | ((bits >> 31) << (dtype.bits - 1))


def positions(shape: Sequence[int]) -> Tensor:
    """Each element's row-major position. Flattening instead would gather a sharded value."""
    element = "ui64" if math.prod(shape) >= 2**32 else "ui32"
    axes = [(axis, stride) for axis, stride in enumerate(plan.row_major(shape)) if shape[axis] > 1]
    if not axes:
        return builder.constant(0, element).broadcast(shape, ())
    return reduce(add, (builder.iota(shape, axis, element) * stride for axis, stride in axes))


class _Algebra:
    def where(self, condition: Tensor, then: Any, otherwise: Any) -> Tensor:
        return builder.where(condition, then, otherwise)

    def maximum(self, a: Tensor, b: Tensor) -> Tensor:
        return a.apply("maximum", b)

    def resized(self, lanes: Tensor, bits: int) -> Tensor:
        return lanes.convert(f"ui{bits}")

    def signed_float(self, word: Tensor) -> Tensor:
        return word.bitcast("i32").convert("f32")

    def flip_sign(self, number: Tensor, word: Tensor) -> Tensor:
        return (number.bitcast("ui32") ^ (word & 0x80000000)).bitcast("f32")


STABLEHLO = _Algebra()
