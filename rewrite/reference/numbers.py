"""A dtype's limits, and its rounding written as ops on wide values."""

from __future__ import annotations

import re

import ml_dtypes
from jax.extend.mlir import ir

from hlosum.dialects.mlir import builder
from hlosum.dialects.mlir import module as mlir
from hlosum.dialects.mlir.builder import Tensor
from hlosum.formats import dtypes
from hlosum.formats.dtypes import DType
from hlosum.rewrite.reference import roles
from hlosum.rewrite.reference.listing import Listing

_TF32_BITS = 10


def largest(dtype: DType) -> float:
    return float((ml_dtypes.finfo if dtype.is_float else ml_dtypes.iinfo)(dtype.numpy).max)


def smallest_normal(dtype: DType) -> float:
    return float(ml_dtypes.finfo(dtype.numpy).smallest_normal)


def digits(listing: Listing, site: int, platform: str) -> int:
    """How many bits of mantissa a float op works with. A product has no more than its operands."""
    op, bits = listing.ops[site], listing.dtype(site).mantissa or 0
    if op.name == "stablehlo.reduce_precision":
        return min(bits, mlir.attribute(op, "mantissa_bits"))
    if op.name not in roles.PRODUCTS:
        return bits
    bits = min(bits, *(listing.dtype(i).mantissa or bits for i in listing.sites[site].operands))
    given = {name: str(value) for name, value in mlir.attributes(op).items()}
    if asked := re.search(r"lhs_precision_type = (\w+)", given.get("algorithm", "")):
        named = dtypes.BY_MLIR.get(asked[1])
        return min(bits, named.mantissa or 0 if named else _TF32_BITS)
    uses_tf32 = platform == "cuda" and "HIGHEST" not in given.get("precision_config", "")
    return _TF32_BITS if uses_tf32 and bits == 23 else bits


def with_digits(value: Tensor, bits: int, exponent: int = 11) -> Tensor:
    whole = ir.IntegerType.get_signless(32)
    return value.apply(
        "reduce_precision",
        exponent_bits=ir.IntegerAttr.get(whole, exponent),
        mantissa_bits=ir.IntegerAttr.get(whole, bits),
    )


def rounded(value: Tensor, dtype: DType) -> Tensor:
    """A wide value as `dtype` would hold it. XLA keeps this only without excess precision."""
    if dtype.name == "bfloat16":
        return with_digits(value, 7, 8)
    narrow = value.convert("f32") if dtype.is_float and dtype.bits < 32 else value
    return narrow.convert(dtype.mlir).convert(value.element)


def scalar(number: float, like: Tensor) -> Tensor:
    """A number in any element type, which a constant cannot always be written in."""
    return like.like(builder.constant(number, "f64").convert(like.element))


def magnitude(value: Tensor) -> Tensor:
    return value.apply("abs", element="f64") if "complex" in value.element else value.apply("abs")
