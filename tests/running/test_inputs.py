import re

import jax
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


@pytest.mark.parametrize(
    "keys",
    [
        "bias x",
        "arg1 arg0",
        "arr_1 arr_0",
        "1 0",
        "input_10 input_9",
        "bias arr_0",
        "arg1 x",
        "bias other",
        "bias x unused",
    ],
)
def test_an_npz_is_bound_by_its_keys_where_they_name_the_arguments(keys, tmp_path):
    np.savez(tmp_path / "in.npz", **dict(zip(keys.split(), (B, A, B), strict=False)))
    assert checksums(tmp_path / "in.npz") == [hlosum.checksum(A), hlosum.checksum(B)]


@pytest.mark.parametrize("form", ["debug_info", "hlo", "by hand"])
def test_each_form_of_text_names_its_arguments(form, tmp_path):
    lowered = jax.jit(lambda a, b, c: a - 2 * b + 4 * c).lower(1.0, 1.0, 1.0)
    text = {
        "debug_info": lowered.as_text(debug_info=True),
        "hlo": lowered.as_text("hlo"),
        "by hand": re.sub(r"%arg(\d)", lambda m: "%" + "abc"[int(m[1])], lowered.as_text()),
    }[form]
    one, two, three = np.float32([1, 2, 3])
    np.savez(tmp_path / "in.npz", c=three, a=one, b=two)
    assert hlosum.run(text, tmp_path / "in.npz")[0] == [9]
    for keys in ("c p q", "c arg0 arg2"):
        np.savez(tmp_path / "in.npz", **dict.fromkeys(keys.split(), one))
        with pytest.raises(hlosum.InputError, match="name them a, b, c"):
            hlosum.run(text, tmp_path / "in.npz")


def test_seeds():
    assert hlosum.run(MODULE, seed=3)[1].provenance["seed"] == "3"
    assert "seed" not in hlosum.run(MODULE, [A, B])[1].provenance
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
