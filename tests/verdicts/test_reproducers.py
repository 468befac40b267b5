import csv

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import hlosum
from tests.verdicts.test_comparison import W, X, project, residue, split
from tests.verdicts.test_verdicts import noisy


def rows(folder):
    with open(folder / "differences.csv") as file:
        return list(csv.DictReader(file))


def only(path):
    with np.load(path) as arrays:
        return list(arrays.values())


def test_a_difference_shows_again_in_a_fresh_process(tmp_path, python):
    report = hlosum.compare(lambda a, b: residue(jnp.abs(a), b), X, X * X)
    if report.verdict == "same":
        pytest.skip("this processor has no fused multiply-add")
    report.reproducer(tmp_path)
    module = (tmp_path / "a.mlir").read_text()
    assert "multiply" in module
    assert "stablehlo.while" not in module
    (a,), (b,) = only(tmp_path / "a.result.npz"), only(tmp_path / "b.result.npz")
    assert (hlosum.checksum(a), hlosum.checksum(b)) == (
        report.first.checksum,
        report.causes[0].other.checksum,
    )
    assert len(rows(tmp_path)) == (a != b).sum()
    ran = python(tmp_path / "run.py")
    assert ran.returncode == 1, ran.stderr
    assert f"shows in {(a != b).sum()} of" in ran.stdout


@pytest.mark.core
def test_a_nan_is_cut_down_to_its_op_and_its_trip(tmp_path):
    def drain(level):
        return lax.scan(lambda h, _: (h - 1, jnp.sqrt(h)), level, length=9)

    hlosum.find_nan(drain, np.float32([20, 5.5])).reproducer(tmp_path)
    np.testing.assert_array_equal(only(tmp_path / "a.operands.npz"), [[14, -0.5]])
    assert rows(tmp_path) == [{"index": "[1]", "a": "nan"}]
    assert hlosum.replay(tmp_path).first.op == "stablehlo.sqrt"


def test_a_sharded_difference_keeps_its_shardings_and_counts_ulps(tmp_path):
    P = jax.sharding.PartitionSpec
    hlosum.compare(project, X, W, b=split(P(None, "k"), P("k"))).reproducer(tmp_path)
    row = rows(tmp_path)[0]
    bits = np.float32([row["a"], row["b"]]).view(np.int32)
    assert int(row["ulps"]) == abs(bits[0] - bits[1]) > 0
    assert "maximum" not in (tmp_path / "b.mlir").read_text()
    assert hlosum.replay(tmp_path).first.op == "stablehlo.dot_general"


def test_a_kernel_is_reproduced_through_its_last_op(tmp_path):
    report = hlosum.find_nan(lambda x: jnp.sort(jnp.log(x) * 2), X, level="kernel")
    assert hlosum.replay(report.reproducer(tmp_path)).first.op == "stablehlo.log"


def test_a_callback_leaves_its_values_and_says_why_there_is_no_more(tmp_path):
    report = hlosum.check_determinism(noisy(), X, runs=2)
    with pytest.raises(hlosum.InputError, match="callback"):
        report.reproducer(tmp_path)
    np.testing.assert_array_equal(only(tmp_path / "a.operands.npz")[0], jnp.tanh(X))


def test_no_file_is_written_over(tmp_path):
    (tmp_path / "run.py").write_text("mine")
    with pytest.raises(hlosum.InputError, match="exists already"):
        hlosum.find_nan(jnp.log, X).reproducer(tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_traces_alone_are_not_enough(tmp_path):
    with pytest.raises(hlosum.InputError, match="needs the program"):
        hlosum.find_nan(hlosum.trace(jnp.log)(X)[1]).reproducer(tmp_path)
