"""The CUDA kernels under NVIDIA's own assembler, which needs no GPU."""

import pytest

from benchmarks import compiled, sass
from hlosum.formats import dtypes, log
from hlosum.formats.plan import Variant
from hlosum.gpu_runtime import cuda, cuda_kernel
from tests import values
from tests.standin.build import BuildError, find_in_toolkit

try:
    find_in_toolkit("bin/nvdisasm", "nvidia-cuda-nvdisasm")
    find_in_toolkit("bin/ptxas", "nvidia-cuda-nvcc")
except BuildError as missing:
    pytest.skip(str(missing), allow_module_level=True)


@pytest.mark.parametrize(("name", "most"), [("float32", 12), ("bfloat16", 13)])
def test_the_main_loop_is_short_and_spills_nothing(name, most):
    found = compiled.assembled(name)
    assert found.registers <= 128 and 0 < found.per_element <= most
    assert not any(opcode.startswith("STL") for opcode in found.loop)


@pytest.mark.slow
def test_ptxas_takes_every_kernel():
    packed = Variant(dtypes.BY_NAME["int4"], packed=True)
    kinds = {(d.stored_bits, d.parts, d.special, d.is_float): d for d in values.KNOWN}
    texts = [
        cuda.ptx(cuda_kernel.checksums, (*map(Variant, kinds.values()), packed), log.CURRENT, 32),
        cuda.ptx(cuda_kernel.checksums, (packed,), log.VERSION_1, 32),
        cuda.ptx(cuda_kernel.probe, 2),
    ]
    for text in texts:
        assert "registers" in sass.assemble(text)[0]
