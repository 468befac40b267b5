import math

import numpy as np
import pytest

from hlosum.analysis.accuracy import Exact

VALUES = np.random.default_rng(0).normal(size=200_000)


@pytest.mark.parametrize("scale", [1e-200, 1, 1e200, 1j])
def test_the_error_is_the_ratio_of_norms_at_any_scale(scale):
    noise = np.roll(VALUES, 1) * 1e-3
    error = Exact(VALUES * scale).error((VALUES + noise) * scale)
    assert error.rms == pytest.approx(1e-3) and error.size == error.rms


def test_one_wrong_element_is_not_averaged_away():
    wrong = VALUES.copy()
    wrong[7] += 1
    error = Exact(VALUES).error(wrong)
    assert error.rms < 0.01 < 0.05 < error.size


@pytest.mark.parametrize("fill", [-1e9, -3e38, -math.inf])
def test_a_masks_fill_hides_nothing(fill):
    exact = np.where(VALUES > 0, VALUES, fill)
    assert Exact(exact).error(np.where(VALUES > 0, VALUES * 1.5, fill)).rms == pytest.approx(0.5)


def test_nans_and_infs_must_agree_and_large_integers_must_be_equal():
    exact = Exact(np.array([1, math.nan, math.inf]))
    assert exact.has_nans and exact.error(np.float32([1, math.nan, math.inf])).size == 0
    assert exact.error(np.float32([1, math.nan, 3e38])).size == math.inf
    assert Exact(np.int64([2**60])).error(np.int64([2**60 + 1])).size > 0
