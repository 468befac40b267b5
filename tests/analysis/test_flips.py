"""A single flipped bit is decoded from two traces, and nothing else is taken for one."""

import jax.numpy as jnp
import numpy as np
import pytest

import hlosum
from benchmarks import changes
from tests import values
from tests.analysis.records import trace_of

X = np.random.default_rng(0).normal(size=(32, 48)).astype(np.float32)


def decoded(a, b):
    cause = hlosum.diff(trace_of(a), trace_of(b)).causes[0]
    return cause.element, cause.bit


@pytest.mark.parametrize("dtype", values.KNOWN, ids=lambda dtype: dtype.name)
def test_every_bit_of_every_dtype(dtype):
    random, x = np.random.default_rng(0), values.moderate(dtype, (9, 31))
    for bit in range(dtype.bits * dtype.parts):
        y = changes.flipped(x, element := int(random.integers(x.size)), bit)
        lost_in_a_nan = dtype.bits == 64 and np.isnan(y).any()
        if hlosum.checksum(x) != hlosum.checksum(y):
            assert decoded(x, y) == ((None, None) if lost_in_a_nan else (element, bit))


def test_a_flip_that_makes_a_nan_is_decoded_from_either_side():
    x = np.full(100, 1.5, np.float32)
    y = changes.flipped(x, 77, 30)
    assert np.isnan(y[77]) and decoded(x, y) == decoded(y, x) == (77, 30)


@pytest.mark.parametrize("change", changes.CHANGES)
def test_another_change_is_no_flip(change):
    random = np.random.default_rng(0)
    for _ in range(10):
        a, b, _ = changes.pair(change, random)
        bits = np.bitwise_count(a.view(np.uint32) ^ b.view(np.uint32)).sum()
        assert bits == 1 or decoded(a, b) == (None, None)


def test_a_checksum_that_matches_by_chance_is_not_believed():
    forged, flip = trace_of(-X), trace_of(changes.flipped(X, 5, 20))
    forged.parts[0].rows[0, 2:4] = flip.parts[0].rows[0, 2:4]
    assert hlosum.diff(trace_of(X), forged).causes[0].bit is None


@pytest.mark.core
@pytest.mark.smoke
@pytest.mark.parametrize("level", ["op", "kernel"])
def test_a_planted_flip_points_to_hardware(level):
    clean = hlosum.trace(jnp.tanh, level=level)(X)[1]
    fault = hlosum.Fault(clean.records[-1].site, element=1234, bit=2)
    (cause,) = hlosum.diff(clean, hlosum.trace(jnp.tanh, level=level, fault=fault)(X)[1]).causes
    assert (cause.element, cause.bit) == (1234, 2) and "hardware" in cause.why


def test_a_last_bit_between_two_compilations_is_not_laid_on_hardware():
    clean = hlosum.trace(jnp.sum)(X)[1]
    fault, flag = hlosum.Fault(clean.records[-1].site), {"xla_allow_excess_precision": False}
    report = hlosum.diff(clean, hlosum.trace(jnp.sum, fault=fault, compiler_options=flag)(X)[1])
    assert report.causes[0].bit is None and "hardware" not in str(report)
