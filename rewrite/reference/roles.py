"""What each op does to numbers, and so what a wider type would change about it."""

from __future__ import annotations

from enum import Enum, auto

from jax.extend.mlir import ir

from hlosum.dialects.mlir import builder
from hlosum.dialects.mlir import module as mlir
from hlosum.formats.dtypes import DType


class Role(Enum):
    ROUNDS = auto()
    """It makes a float that its dtype may not hold."""
    WRAPS = auto()
    """It makes an integer that its dtype may not hold."""
    EXACT = auto()
    """It moves, picks or compares values, and loses nothing."""
    BITS = auto()
    """It depends on the width of its types, and keeps them."""
    GIVEN = auto()
    """It has no wider form, and is taken as given."""


def named(names: str) -> frozenset[str]:
    return frozenset(name if "." in name else f"stablehlo.{name}" for name in names.split())


PRODUCTS = named("dot dot_general convolution dynamic_conv chlo.ragged_dot")
SUMS = named("reduce reduce_window scatter select_and_scatter all_reduce reduce_scatter")
ADDITIONS = named("add subtract")
STEPS = named("compare sort floor ceil round_nearest_even round_nearest_afz sign chlo.top_k")
"""Ops whose result jumps where a float operand changes by next to nothing."""

_MOVES = named(
    """reshape transpose broadcast_in_dim broadcast slice dynamic_slice dynamic_update_slice gather
    concatenate pad reverse select clamp maximum minimum real imag complex is_finite
    optimization_barrier all_gather all_to_all collective_permute collective_broadcast"""
)
_OVERFLOWING = named("add subtract multiply negate abs power chlo.square") | PRODUCTS
_WITHIN_RANGE = named("divide remainder shift_right_arithmetic")
_KEEP_WIDTH = named(
    """constant bitcast_convert rng rng_bit_generator tuple get_tuple_element send recv infeed
    outfeed uniform_quantize uniform_dequantize get_dimension_size chlo.next_after chlo.constant"""
)
_MOVING_CALLS = {"Sharding", "LayoutConstraint", "annotate_device_placement"}
_FACTORISATIONS = ("getrf", "potrf", "trsm", "geqrf", "orgqr", "ungqr", "gtsv")
"""Those whose answer is unique. Eigenvectors may change their signs with the precision."""


def dtype_of(value: ir.Value) -> DType | None:
    described = builder.describe(value.type)
    return described[1] if described else None


def is_float(value: ir.Value) -> bool:
    dtype = dtype_of(value)
    return dtype is not None and dtype.is_float


def wider_target(op: ir.Operation) -> str | None:
    """The library call that does a custom call's job in float64, if there is one."""
    library, _, rest = (target := mlir.call_target(op)).partition("_")
    if library == "cusolver" and rest.removesuffix("_ffi") in _FACTORISATIONS:
        return target
    if library == "lapack" and rest[1:].removesuffix("_ffi") in _FACTORISATIONS:
        return f"lapack_{'z' if rest[0] in 'cz' else 'd'}{rest[1:]}"
    return None


def role_of(op: ir.Operation) -> Role:
    """For an op that is not control flow."""
    name = op.name
    dtype = dtype_of(op.results[0]) if len(op.results) else None
    if name == "stablehlo.custom_call":
        if mlir.call_target(op) in _MOVING_CALLS:
            return Role.EXACT
        return Role.ROUNDS if wider_target(op) else Role.GIVEN
    if dtype is None or name in _KEEP_WIDTH:
        return Role.BITS
    if name in _MOVES or name in STEPS or (name.startswith("sdy.") and not len(op.regions)):
        return Role.EXACT
    if mlir.callee(op) or not name.startswith(("stablehlo.", "chlo.")):
        return Role.GIVEN
    if name == "stablehlo.convert":
        return _of_convert(dtype_of(op.operands[0]), dtype)
    if len(op.regions):
        inside = [each for each in mlir.walk(op)[1:] if each.name in _OVERFLOWING or _calls(each)]
        return _losing(dtype) if inside else Role.EXACT
    if dtype.is_float:
        is_sign = name in ("stablehlo.negate", "stablehlo.abs")
        return Role.EXACT if is_sign and dtype_of(op.operands[0]) is dtype else Role.ROUNDS
    if name in PRODUCTS and all(_bits(each) * 4 <= dtype.bits for each in op.operands):
        return Role.BITS  # a quantised product, whose accumulator has room to spare
    if name in _OVERFLOWING:
        return _losing(dtype)
    narrow_shift = name == "stablehlo.shift_right_logical" and not dtype.signed and dtype.bits < 32
    return Role.EXACT if name in _WITHIN_RANGE or narrow_shift else Role.BITS


def _calls(op: ir.Operation) -> bool:
    return mlir.callee(op) is not None


def _bits(value: ir.Value) -> int:
    dtype = dtype_of(value)
    return dtype.bits if dtype else 64


def _losing(dtype: DType) -> Role:
    if dtype.is_float:
        return Role.ROUNDS
    return Role.WRAPS if 1 < dtype.bits < 64 else Role.EXACT


def _of_convert(source: DType | None, target: DType) -> Role:
    if source is None or source is target or 1 in (source.bits, target.bits):
        return Role.EXACT
    if target.is_float:
        if not source.is_float:
            return Role.ROUNDS
        holds = (target.mantissa or 0) >= (source.mantissa or 0) and target.bias >= source.bias
        return Role.EXACT if holds else Role.ROUNDS
    if source.is_float:  # it saturates, which is what a quantiser asks of the narrow ones
        return Role.WRAPS if target.bits == 32 else Role.BITS
    if source.bits == target.bits or source.name == "uint64":
        return Role.BITS
    return Role.WRAPS if source.bits > target.bits else Role.EXACT


def indices_of(op: ir.Operation) -> range:
    """Which operands say where an op reads or writes."""
    count = len(op.operands)
    return {
        "stablehlo.gather": range(1, 2),
        "stablehlo.scatter": range(count // 2, count // 2 + 1),
        "stablehlo.dynamic_slice": range(1, count),
        "stablehlo.dynamic_update_slice": range(2, count),
    }.get(op.name, range(0))
