"""The stand-in's own PTX instructions, against references written here.

Each case first goes through the real ptxas, so that it is PTX that a GPU would take.
"""

import ctypes
import functools
import math
import operator
import os
import subprocess
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any

import ml_dtypes
import numpy as np
import pytest

from tests.standin.build import find_in_toolkit

pytestmark = [pytest.mark.gpu, pytest.mark.standin]

THREADS = 1024
# Thread i has a, b and c from row i, and leaves d there. `row` is the address of a.
KERNEL = """.version 8.0
.target sm_90
.address_size 64
.visible .entry check(.param .u64 rows) {
.reg .b32 a, b, c, d, i; .reg .b64 row, wide; .reg .pred p, q;
ld.param.u64 row, [rows]; mov.u32 i, %tid.x; mad.wide.u32 row, i, 16, row;
ld.global.v4.b32 {a, b, c, d}, [row];
BODY
st.global.b32 [row+12], d;
ret;
}
"""
HALVES = {"bf16": ml_dtypes.bfloat16, "f16": np.float16}
NAN = 0x7FFF

Reference = Callable[[int, int, int], int]


def inputs() -> Any:
    """Random words, half of whose halves are zeros, infinities, NaNs and other edge cases."""
    random = np.random.default_rng(0)
    edges = [0, 0x8000, 1, 0x8001, 0x3C00, 0x3F80, 0x7C00, 0xFC00, 0x7F80, 0xFF80, 0x7FC1, 0xFFFF]
    shape = (THREADS, 8)
    halves = np.where(
        random.random(shape) < 0.5,
        random.choice(edges, shape),
        random.integers(1 << 16, size=shape),
    )
    return halves.astype(np.uint16).view(np.uint32)


def launch(body: str, rows: Any) -> int:
    """The driver's status."""
    ptx = KERNEL.replace("BODY", body).encode()
    ptxas = find_in_toolkit("bin/ptxas", "nvidia-cuda-nvcc")
    subprocess.run([ptxas, "-arch=sm_90", "-o", os.devnull, "-"], input=ptx, check=True)
    cuda = ctypes.CDLL("libcuda.so.1")
    module, function, address = (
        ctypes.c_void_p(),
        ctypes.c_void_p(),
        ctypes.c_void_p(rows.ctypes.data),
    )
    cuda.cuModuleLoadData(ctypes.byref(module), ptx)
    cuda.cuModuleGetFunction(ctypes.byref(function), module, b"check")
    arguments = (ctypes.c_void_p * 1)(ctypes.addressof(address))
    return int(cuda.cuLaunchKernel(function, 1, 1, 1, THREADS, 1, 1, 0, None, arguments, None))


def parts(word: int, bits: int, sign: str = "u") -> list[int]:
    values = [word >> shift & (1 << bits) - 1 for shift in range(0, 32, bits)]
    return [v - (1 << bits) if sign == "s" and v >> bits - 1 else v for v in values]


def nearest(exact: Fraction, kind: Any) -> float:
    """Rounded once, ties to even."""
    info = ml_dtypes.finfo(kind)
    step = Fraction(2) ** (max(math.frexp(exact)[1] - 1, int(info.minexp)) - int(info.nmant))
    return math.copysign(round(exact / step) * step, exact)


def packed(kind: Any, lane: Callable[..., float]) -> Reference:
    def reference(*words: int) -> int:
        result = 0
        for shift in (0, 16):
            value = lane(*(float(np.uint16(word >> shift & 0xFFFF).view(kind)) for word in words))
            result |= (NAN if math.isnan(value) else int(kind(value).view(np.uint16))) << shift
        return result

    return reference


def float_cases(name: str, kind: Any) -> Iterator[tuple[str, Reference]]:
    def extreme(pick: Callable[..., float], keeps_nan: bool, a: float, b: float, _: float) -> float:
        numbers = [x for x in (a, b) if not math.isnan(x)]
        if not numbers or (keeps_nan and len(numbers) < 2):
            return math.nan
        return pick(numbers, key=lambda x: (x, math.copysign(1, x)))

    def fma(a: float, b: float, c: float) -> float:
        if a * b + c == 0 or not math.isfinite(a * b + c):
            return a * b + c
        return nearest(Fraction(a) * Fraction(b) + Fraction(c), kind)

    for pick in (min, max):
        for nan in ("", ".NaN"):
            lane = functools.partial(extreme, pick, bool(nan))
            yield f"{pick.__name__}{nan}.{name}x2 d, a, b;", packed(kind, lane)
    yield f"fma.rn.{name}x2 d, a, b, c;", packed(kind, fma)
    unordered = packed(kind, lambda a, b, _: float(not a <= b))
    yield f"set.gtu.{name}x2.{name}x2 d, a, b;", unordered
    less = packed(kind, lambda a, b, _: float(a < b))

    def mask(*words: int) -> int:
        return sum(0xFFFF << 16 * i for i, half in enumerate(parts(less(*words), 16)) if half)

    yield f"set.lt.u32.{name}x2 d, a, b;", mask
    yield f"setp.lt.{name}x2 p|q, a, b; selp.b32 d, 65535, 0, p; @q or.b32 d, d, 0xffff0000;", mask


def dot(signs: str, bits: int, first: int) -> Reference:
    return lambda a, b, c: (
        c + sum(map(operator.mul, parts(a, bits, signs[0]), parts(b, 8, signs[1])[first:]))
    )


def permute(a: int, b: int, c: int) -> int:
    chosen = [([*parts(a, 8), *parts(b, 8)][n & 7], n & 8) for n in parts(c, 4)[:4]]
    return sum(
        (255 * (byte >> 7) if sign else byte) << 8 * i for i, (byte, sign) in enumerate(chosen)
    )


def signed(word: int) -> int:
    return parts(word, 32, "s")[0]


def through_fp8(kind: Any) -> Reference:
    largest = float(ml_dtypes.finfo(kind).max)
    return packed(np.float16, lambda a, *_: float(kind(np.clip(a, -largest, largest))))


def thread_cases() -> Iterator[tuple[str, Reference]]:
    for name, kind in HALVES.items():
        yield from float_cases(name, kind)
    for name, kind in {"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2}.items():
        there = f".reg .b16 pair; cvt.rn.satfinite.{name}x2.f16x2 pair, a;"
        yield f"{there} cvt.rn.f16x2.{name}x2 d, pair;", through_fp8(kind)
    for left, right in ("uu", "us", "su", "ss"):
        yield f"dp4a.{left}32.{right}32 d, a, b, c;", dot(left + right, 8, 0)
        yield f"dp2a.lo.{left}32.{right}32 d, a, b, c;", dot(left + right, 16, 0)
        yield f"dp2a.hi.{left}32.{right}32 d, a, b, c;", dot(left + right, 16, 2)
    high = "mov.b64 wide, {c, c}; mad.wide.%s wide, a, b, wide; mov.b64 {_, d}, wide;"
    yield high % "u32", lambda a, b, c: (a * b + (c << 32 | c)) >> 32
    yield high % "s32", lambda a, b, c: (signed(a) * signed(b) + (c << 32 | c)) >> 32
    yield "lop3.b32 d, a, b, c, 0xCA;", lambda a, b, c: a & b | ~a & c
    yield "prmt.b32 d, a, b, c;", permute
    yield "prmt.b32.f4e d, a, b, c;", lambda a, b, c: (b << 32 | a) >> 8 * (c & 3)
    yield "bfe.s32 d, a, 8, 8;", lambda a, b, c: parts(a, 8, "s")[1]
    yield "bfi.b32 d, a, b, 8, 8;", lambda a, b, c: b & ~0xFF00 | (a & 255) << 8
    yield "add.cc.u32 d, a, b; addc.u32 d, c, 0;", lambda a, b, c: c + (a + b >> 32)
    yield (
        "max.u16x2 d, a, b;",
        lambda a, b, c: max(a >> 16, b >> 16) << 16 | max(a & 65535, b & 65535),
    )
    yield (
        "cvt.rz.f32.u32 d, a; cvt.rzi.u32.f32 d, d;",
        lambda a, b, c: a & -1 << max(a.bit_length() - 24, 0),
    )
    reread = " ld.acquire.gpu.global.b32 d, [row];"
    yield "red.release.gpu.global.add.u32 [row], b;" + reread, lambda a, b, c: a + b
    yield "red.relaxed.sys.max.s32 [row], b;" + reread, lambda a, b, c: max(signed(a), signed(b))
    yield "atom.acq_rel.cta.global.inc.u32 d, [row], b;" + reread, lambda a, b, c: (a < b) * (a + 1)
    yield "atom.acquire.gpu.cas.b32 d, [row], a, c;" + reread, lambda a, b, c: c
    yield (
        "red.global.add.noftz.bf16x2 [row], b;" + reread,
        packed(HALVES["bf16"], lambda a, b, _: a + b),
    )
    yield (
        "T: .branchtargets A, B; and.b32 i, c, 1; mov.b32 d, a; brx.idx i, T; B: mov.b32 d, b; A:",
        lambda a, b, c: b if c & 1 else a,
    )


def warp_cases() -> Iterator[tuple[str, Callable[[list[int], int], int]]]:
    """A reference gets each lane's a, and the lane."""
    yield "redux.sync.add.u32 d, a, -1;", lambda a, _: sum(a)
    yield "redux.sync.min.s32 d, a, -1;", lambda a, _: min(map(signed, a))
    yield "redux.sync.xor.b32 d, a, -1;", lambda a, _: functools.reduce(operator.xor, a)
    yield (
        "and.b32 i, i, 31; setp.lt.u32 p, i, 5; mov.b32 d, a; @p redux.sync.max.u32 d, a, 31;"
        " redux.sync.add.u32 d, d, -1;",
        lambda a, _: 5 * max(a[:5]) + sum(a[5:]),
    )
    yield "shfl.sync.up.b32 d, a, 3, 0, -1;", lambda a, lane: a[lane - 3 if lane >= 3 else lane]
    yield (
        "setp.lt.s32 p, a, 0; vote.sync.ballot.b32 d, p, -1;",
        lambda a, _: sum(word >> 31 << lane for lane, word in enumerate(a)),
    )


def results(body):
    rows = inputs()
    assert launch(body, rows) == 0
    return rows[:, 3].tolist()


@pytest.mark.parametrize(
    ("body", "reference"), list(thread_cases()), ids=lambda x: str(x)[:40] * isinstance(x, str)
)
def test_a_thread(body, reference):
    with np.errstate(all="ignore"):
        assert results(body) == [reference(*row) % 2**32 for row in inputs()[:, :3].tolist()]


@pytest.mark.parametrize(
    ("body", "reference"), list(warp_cases()), ids=lambda x: str(x)[:40] * isinstance(x, str)
)
def test_a_warp(body, reference):
    warps = inputs()[:, 0].reshape(-1, 32).tolist()
    assert results(body) == [reference(warp, lane) % 2**32 for warp in warps for lane in range(32)]


@pytest.mark.parametrize(
    "body", ["sad.u32 d, a, b, c;", "add.sat.s32 d, a, b;", "mov.u32 d, %clock;"]
)
def test_an_unknown_instruction_fails_the_launch(body):
    assert launch(body, inputs()) != 0
