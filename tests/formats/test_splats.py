import numpy as np
import pytest

from hlosum.formats import reference, splats
from tests import values


@pytest.mark.parametrize("dtype", values.KNOWN, ids=lambda dtype: dtype.name)
def test_a_splat_has_the_row_of_its_array(dtype):
    for element in (*values.any_bits(dtype, 12), *values.moderate(dtype, 2)):
        for size in (3, 64, 1000):
            row = splats.measure(np.asarray(element), size)
            expected = reference.measure(np.full(size, element))
            values.assert_same_row(row, expected, sketch=True)


@pytest.mark.parametrize("element", np.float32([0.3, -np.inf]))
def test_a_splat_of_several_runs(element):
    size = 2**19 + 77
    row = splats.measure(np.asarray(element), size)
    values.assert_same_row(row, reference.measure(np.full(size, element)), sketch=True)
