import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import hlosum

pytestmark = pytest.mark.core
A, B = np.float64([[1, 2, 2**-40], [4, 5, 6]]), np.array([7, -8], ml_dtypes.bfloat16)
MODULE = """func.func @main(%a: tensor<2x3xf64> loc("x"), %b: tensor<2xbf16> loc("bias"))
  -> (tensor<2x3xf64>, tensor<2xbf16>) { return %a, %b : tensor<2x3xf64>, tensor<2xbf16> }"""


def checksums(inputs=None, **options):
    return [record.checksum for record in hlosum.run(MODULE, inputs, **options)[1].records]


@pytest.mark.parametrize(
    "save",
    [
        lambda path: np.savez(path.open("wb"), z=A, a=B),
        lambda path: np.savez_compressed(path.open("wb"), np.asfortranarray(A).astype(">f8"), B),
        lambda path: safetensors.numpy.save_file({"bias": B, "x": A}, path),
        lambda path: safetensors.numpy.save_file({"arg10": B, "arg9": A}, path),
    ],
)
def test_files(save, tmp_path):
    save(tmp_path / "inputs")
    assert checksums(tmp_path / "inputs") == [hlosum.checksum(A), hlosum.checksum(B)]


def test_safetensors_in_no_known_order_is_refused(tmp_path):
    safetensors.numpy.save_file({"p": A, "q": B}, tmp_path / "inputs")
    with pytest.raises(hlosum.InputError, match="name them x, bias"):
        checksums(tmp_path / "inputs")


def test_seeds():
    assert checksums() == checksums(seed=0) != checksums(seed=1)


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        ([A], "takes 2 arrays, but 1"),
        ([A.T, B], r"argument 0 must be float64\[2, 3\], not float64\[3, 2\]"),
        ([A.astype(np.int64), B], "argument 0 must be float64"),
        ([A, B.astype(np.float16)], "argument 1 must be bfloat16"),
    ],
)
def test_the_right_number_of_bytes_is_not_enough(inputs, cause):
    with pytest.raises(hlosum.InputError, match=cause):
        checksums(inputs)
