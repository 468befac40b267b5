"""The CPU's loops at each width of vector, whichever this machine has."""

import pytest

from hlosum.formats import dtypes, reference
from hlosum.gpu_runtime import cpu
from tests import values
from tests.gpu_runtime.test_lowerings import rows_of


@pytest.mark.cpu
@pytest.mark.parametrize("name", ["bool", "int8", "bfloat16", "float32", "complex128"])
def test_the_other_width_gives_the_reference_row(name, monkeypatch):
    other, dtype = 768 - cpu.vector_bits(), dtypes.BY_NAME[name]
    arrays = [values.any_bits(dtype, 3001), values.moderate(dtype, 3001)]
    arrays[1][::7] = 0
    with monkeypatch.context() as patch:
        patch.setattr(cpu, "vector_bits", lambda: other)
        rows = rows_of(arrays, {})
    for i, row in enumerate(rows):
        values.assert_same_row(row, reference.measure(arrays[i]), sketch=i == 1)
