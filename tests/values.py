"""Arrays of every dtype, with every kind of bit pattern."""

import numpy as np

from hlosum.formats import dtypes, log

KNOWN = [dtype for dtype in dtypes.ALL if dtype.name in np.sctypeDict or dtype.name == "bool"]
"""The dtypes that the installed ml_dtypes has."""


def any_bits(dtype, shape, seed=0):
    """Random codes, a third of them all zeros, all ones or the largest finite one's neighbours."""
    random, count = np.random.default_rng(seed), int(np.prod(shape)) * dtype.parts
    codes = random.integers(0, dtype.mask, count, np.uint64, endpoint=True)
    edges = [0, dtype.mask, dtype.sign, dtype.largest, (dtype.largest + 1) & dtype.mask]
    codes = np.where(random.random(count) < 1 / 3, random.choice(np.uint64(edges), count), codes)
    return codes.astype(f"u{dtype.stored_bits // 8}").view(dtype.numpy).reshape(shape)


def moderate(dtype, shape, seed=0):
    values = np.random.default_rng(seed).uniform(-1.9, 1.9, shape)
    values = values + 1j * values[::-1] if dtype.parts == 2 else values
    return (values if dtype.signed else np.abs(values)).astype(dtype.numpy)


def assert_same_row(row, expected, *, sketch, rows=log.CURRENT):
    """Float sums may differ by their order of addition."""
    for field in rows.fields:
        got, wanted = field.of(row), field.of(expected)
        if wanted.dtype.kind != "f":
            assert got.tolist() == wanted.tolist()
        elif sketch:
            np.testing.assert_allclose(got, wanted, atol=1e-4 * np.abs(wanted).max())
