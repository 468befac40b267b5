"""The checksum against its specification, docs/checksum.md, and what it must never miss."""

import struct

import ml_dtypes
import numpy as np
import pytest

import hlosum
from hlosum.formats import dtypes, log, mixer, reference
from tests import values

pytestmark = pytest.mark.core
M = 2**32


def scramble(x):
    x = (x ^ x >> 16) * 0x7FEB352D % M
    x = (x ^ x >> 15) * 0x846CA68B % M
    return x ^ x >> 16


def specified(data, parts, first_word=0):
    """The specification in Python integers."""
    total = parts * 0x9E3779B97F4A7C15
    for j, (word,) in enumerate(struct.iter_unpack("<I", data + bytes(-len(data) % 4)), first_word):
        low = scramble((j // 16 + 0x7F4A7C15) % M)
        high = low * 0xC2B2AE3D % M
        chunk_key = (high ^ high >> 15) * M + (low | 1)
        total += word * (scramble(j % 16 + 0x2545F491) | 0x80000001) * chunk_key
    return total % M**2


VECTORS = [
    (np.float32([]), b"", 0),
    (np.float32([1, 2, 3]), struct.pack("<3f", 1, 2, 3), 0x0305C144C39F743F),
    (np.float32([-0.0, np.nan]), struct.pack("<2I", 0x80000000, 0xFFFFFFFF), 0x273D1ABCD08065BF),
    (np.array([[True], [False]]), b"\1\0", 0x783C7155B548BE0D),
    (np.int8([-1, 5]), b"\xff\5", 0xD194C5D87E848447),
    (np.array([-2, 7], ml_dtypes.int4), b"\x0e\7", 0x201D08D7E6D2FF94),
    (
        np.array([1, -np.inf], ml_dtypes.bfloat16),
        struct.pack("<2H", 0x3F80, 0xFF80),
        0x7A811BC4A4AAC6AA,
    ),
    (np.float64([0.1, -2]), struct.pack("<2d", 0.1, -2), 0x722A2C6701CA22AB),
    (np.complex64([1 + 2j]), struct.pack("<2f", 1, 2), 0xA445AFA38D14F82A),
    (np.complex128([0.1 - 3j]), struct.pack("<2d", 0.1, -3), 0x987AD078DD2222AB),
    (np.arange(99, dtype=np.uint16), struct.pack("<99H", *range(99)), 0xC46EB8FB69CD9F49),
]


@pytest.mark.parametrize(("array", "data", "frozen"), VECTORS)
def test_frozen_vectors(array, data, frozen):
    parts = array.size * (1 + (array.dtype.kind == "c"))
    assert hlosum.checksum(array) == specified(data, parts) == frozen


@pytest.mark.parametrize(
    ("array", "frozen"),
    [
        (np.float32([1, 2, 3]), 0xFE83527F392667BA),
        (np.float32([-0.0, np.nan]), 0xFD1F204039019E51),
        (np.array([-2, 7], ml_dtypes.int4), 0x3681959A4CBCEF0F),
        (np.array([1, -np.inf], ml_dtypes.bfloat16), 0x392667062CF3FF54),
        (np.complex128([0.1 - 3j]), 0x0D770094E31C5C5C),
    ],
)
def test_frozen_vectors_of_version_1(array, frozen):
    assert log.field(reference.measure(array, 0, log.VERSION_1), log.CHECKSUM) == frozen


def test_positions_past_two_to_the_32():
    row = reference.measure(np.uint32([9, 8, 7]), M - 1)
    assert log.field(row, log.CHECKSUM) == specified(struct.pack("<3I", 9, 8, 7), 3, M - 1)


@pytest.mark.parametrize("dtype", values.KNOWN, ids=lambda d: d.name)
def test_pieces_add_up_wherever_they_are_cut(dtype):
    x = values.any_bits(dtype, 150)
    rows = [reference.measure(x[i:j], i) for i, j in ((0, 3), (3, 70), (70, 150))]
    assert sum(int(log.field(row, log.CHECKSUM)) for row in rows) % M**2 == hlosum.checksum(x)


def test_structured_variants_of_one_array_are_told_apart():
    x = np.random.default_rng(0).normal(size=(64, 64)).astype(np.float32)
    signs = np.where(np.bitwise_count(np.arange(4096) & np.arange(1, 4096, 7)[:, None]) % 2, -1, 1)
    variants = [-x, 2 * x, x.T, x[::-1], *(np.roll(x, n) for n in range(300))]
    variants += list(x.reshape(-1) * signs.astype(np.float32))
    assert len(set(map(hlosum.checksum, variants))) == len(variants)


def test_memory_order_and_byte_order_do_not_count():
    x = values.moderate(dtypes.BY_NAME["float32"], (300, 200))
    forms = np.asfortranarray(x), x.astype(">f4"), np.repeat(x, 2, 1)[:, ::2]
    assert {hlosum.checksum(form) for form in forms} == {hlosum.checksum(x)}


def test_all_nans_are_one_and_the_zeros_are_two():
    nans = np.uint32([0x7FC00000, 0xFFC00000, 0x7F800001]).view(np.float32)
    assert len({hlosum.checksum(nan) for nan in nans}) == 1
    assert hlosum.checksum(np.float32(0.0)) != hlosum.checksum(np.float32(-0.0))


@pytest.mark.parametrize("dtype", [d for d in values.KNOWN if d.is_float], ids=lambda d: d.name)
def test_counts_agree_with_numpy(dtype):
    x = values.any_bits(dtype, 999)
    row = reference.measure(x)
    with np.errstate(all="ignore"):
        x = x.astype(np.complex128)
        expected = np.isnan(x).sum(), (np.isinf(x) & ~np.isnan(x)).sum(), (x == 0).sum()
    assert tuple(log.field(row, word) for word in (log.NAN, log.INF, log.ZERO)) == expected


def test_what_is_not_numbers_is_refused():
    with pytest.raises(hlosum.InputError, match="cannot checksum"):
        hlosum.checksum(["text"])


def checksums(codes, dtype):
    """Of each row, but for what its length adds."""
    words = codes.astype(f"<u{dtype.bits // 8}").view("<u4").astype(np.uint64)
    chunk, place = np.divmod(np.arange(words.shape[1], dtype=np.uint32), mixer.CHUNK)
    return words @ (reference.WORD_KEYS[place] * mixer.chunk_key(reference.NUMPY, chunk))


@pytest.mark.parametrize("trials", [10_000, pytest.param(1_000_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", ["float32", "bfloat16", "float64"])
def test_no_change_goes_unnoticed(name, trials):
    dtype, random, batch = dtypes.BY_NAME[name], np.random.default_rng(0), 2000
    lane, each = f"u{dtype.lane_bits // 8}", np.arange(batch)
    for _ in range(trials // batch):
        x = random.normal(size=(batch, 64))
        x[::2] = x[::2].round()  # repeated values and zeros, which cancel in weak checksums
        codes = x.astype(dtype.numpy).view(f"u{dtype.bits // 8}").astype(lane)
        i = random.integers(0, 64, batch)
        j = (i + random.integers(1, 64, batch)) % 64
        flipped, swapped, signs = codes.copy(), codes.copy(), codes.copy()
        flipped[each, i] ^= 1 << random.integers(0, dtype.bits, batch, lane)
        swapped[each, i], swapped[each, j] = codes[each, j], codes[each, i]
        signs[each, i] ^= dtype.sign
        signs[each, j] ^= dtype.sign
        transposed = codes.reshape(-1, 8, 8).transpose(0, 2, 1).reshape(-1, 64)
        with np.errstate(all="ignore"):
            before = checksums(codes, dtype)
            for changed in (flipped, swapped, signs, codes ^ dtype.sign, transposed):
                assert ((checksums(changed, dtype) != before) == (changed != codes).any(1)).all()
    assert (int(before[0]) + 64 * mixer.PART_KEY) % M**2 == hlosum.checksum(
        x[0].astype(dtype.numpy)
    )
