"""With a tolerance, saved traces never give a verdict that the arrays contradict."""

import ml_dtypes
import numpy as np
import pytest

import hlosum
from benchmarks import changes
from hlosum.formats import log
from tests.analysis.records import trace_of

pytestmark = pytest.mark.core
X = np.random.default_rng(0).normal(size=(32, 48)).astype(np.float32)


def verdict(a, b, rows=log.CURRENT, **tolerance):
    return hlosum.diff(trace_of(a, rows), trace_of(b, rows), **tolerance).verdict


@pytest.mark.parametrize("change", changes.CHANGES)
def test_a_structured_change_is_judged_by_its_size(change):
    random = np.random.default_rng(0)
    for _ in range(20):
        a, b, error = changes.pair(change, random)
        assert verdict(a, b, rtol=error / 10) == "different"
        assert verdict(a, b, rtol=max(error * 10, 1e-4)) == "same"
        assert verdict(a, b, log.VERSION_1, rtol=error / 1000) != "same"


@pytest.mark.parametrize("fill", [-2.4e38, -1e30, -np.inf, np.nan])
def test_a_mask_neither_raises_an_alarm_nor_drowns_one(fill):
    def masked(x):
        return np.where(np.tri(*X.shape, dtype=bool), x, np.float32(fill))

    assert verdict(masked(X), masked(np.nextafter(X, 9)), rtol=1e-4) == "same"
    assert verdict(masked(X), masked(X * np.float32(1.01)), rtol=1e-4) == "different"
    assert verdict(masked(X), masked(X)[::-1], rtol=1e-4) != "same"


@pytest.mark.parametrize(
    ("a", "b"),
    [([1, -np.inf], [1, np.inf]), ([np.nan, 0], [0, np.nan]), ([np.inf, np.nan], [np.nan, np.inf])],
)
@pytest.mark.parametrize("rows", log.FORMATS.values(), ids=lambda rows: rows.algorithm)
def test_no_tolerance_covers_a_non_finite_value_that_moved(a, b, rows):
    assert verdict(np.float32(a), np.float32(b), rows, rtol=1, atol=1) != "same"


@pytest.mark.parametrize("scale", [1, 1e-60, 1e-200, 1e30, 1e200])
def test_what_float32_sums_cannot_hold_is_not_the_same(scale):
    a = X.astype(np.float64) * scale
    b = a.copy()
    b[0, :2] *= 1 + 1e-9
    assert verdict(a, b, rtol=1e-13) == "inconclusive"
    assert verdict(a, a[::-1], rtol=1e-3) != "same"


def test_a_scalar_is_judged_exactly():
    a, b = np.array(1.0), np.array(1 + 1e-12)
    assert [verdict(a, b, rtol=rtol) for rtol in (0.9e-12, 1.1e-12)] == ["different", "same"]


def test_an_error_at_the_tolerance_is_inconclusive_and_says_what_would_settle_it():
    b = X + np.random.default_rng(1).normal(size=X.shape).astype(np.float32) / 1000
    report = hlosum.diff(trace_of(X), trace_of(b), rtol=1e-3)
    assert report.verdict == "inconclusive" and "hlosum.compare" in str(report)


@pytest.mark.parametrize("dtype", [np.float64, ml_dtypes.bfloat16, np.int8, np.complex64])
def test_rms_is_over_the_finite_elements(dtype):
    x = (X * 9).astype(dtype)
    expected = np.sqrt(np.mean(np.abs(x[1:].astype(np.complex128)) ** 2))
    if dtype is np.int8:
        x = x[1:]
    else:
        x[0] = np.inf
    assert trace_of(x).records[0].rms == pytest.approx(expected)
