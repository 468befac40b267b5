"""What only CUDA does, on a GPU or on the stand-in."""

import os
import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import hlosum
from hlosum.formats import log
from tests.conftest import ROOT, devices
from tests.random_functions import bits, random_function

pytestmark = [pytest.mark.gpu, pytest.mark.smoke]
both_levels = pytest.mark.parametrize("level", ["op", "kernel"])
X = np.random.default_rng(0).uniform(1, 2, (20, 33)).astype(np.float32)


def test_the_readmes_example_runs(tmp_path, capsys):
    code = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    (file := tmp_path / "example.py").write_text(code)
    exec(compile(code, file, "exec"), {})
    assert capsys.readouterr().out.startswith(("same", "different", "clean", "found"))


def test_compare_says_whether_jit_and_eager_agree():
    for function in (lambda x: x * x - 1.1 * x, lambda x: jnp.abs(x) * 2):
        agree = bits(jax.jit(function)(X)) == bits(function(jnp.asarray(X)))
        assert hlosum.compare(function, X).verdict == ("same" if agree else "different")


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_strict_rounds_after_each_op(dtype):
    x = X.astype(dtype)
    out, _ = hlosum.trace(lambda a, b: a * a - b * b + a * b, strict=True)(x, x)
    assert bits(out) == bits(x * x - x * x + x * x)


@pytest.mark.parametrize(
    "function",
    [
        pytest.param(lambda x, y: (x * 2, x), id="an argument returned"),
        pytest.param(lambda x, y: (x * 2, np.float32([1, 2])), id="a constant"),
        pytest.param(lambda x, y: x.reshape(-1), id="a reshaped argument"),
        pytest.param(lambda x, y: ({"w": x - 0.1 * y, "frozen": y}, x.max()), id="a frozen weight"),
    ],
)
@pytest.mark.parametrize("donated", [(), (0, 1)])
@pytest.mark.filterwarnings("ignore:Some donated buffers")
def test_the_kernel_level_takes_results_that_no_kernel_writes(function, donated):
    traced = hlosum.trace(function, level="kernel", donate_argnums=donated)
    out, trace = traced(*jax.device_put((X, X + 1)))
    assert bits(out) == bits(jax.jit(function)(X, X + 1)) and trace.complete
    assert hlosum.checksum(X) in {record.checksum for record in trace.records}


def scan(xs):
    return lax.scan(lambda h, x: (jnp.abs(h - x), h * 2), xs[0], xs)


@both_levels
@pytest.mark.parametrize(
    "flag",
    ["xla_gpu_enable_command_buffer=+WHILE", "xla_gpu_command_buffer_scheduling_mode=CONCURRENT"],
)
def test_a_loop_keeps_its_records_under_other_command_buffers(level, flag, python, tmp_path):
    script = (
        "import sys, hlosum; from tests.gpu_runtime.test_cuda import X, scan; "
        "hlosum.trace(scan, level=sys.argv[1])(X)[1].save(sys.argv[2])"
    )
    flags = {"XLA_FLAGS": f"{os.environ.get('XLA_FLAGS', '')} --{flag}"}
    ran = python("-c", script, level, tmp_path / "a.hsum", env=flags)
    assert ran.returncode == 0, ran.stderr
    trace, state = hlosum.load(tmp_path / "a.hsum"), X[0]
    logged = {(record.iteration, record.checksum) for record in trace.records}
    for trip, x in enumerate(X):
        assert ((trip,), hlosum.checksum(state := np.abs(state - x))) in logged
    assert trace.complete


def summary(trace):
    return [(record.site, record.iteration, record.checksum) for record in trace.records]


@pytest.mark.standin
@pytest.mark.parametrize("seed", [2, 4])
@both_levels
def test_no_order_of_a_graphs_nodes_changes_a_record(level, seed, monkeypatch):
    function, arguments, _ = random_function(seed)
    everything = {"xla_gpu_graph_min_graph_size": 1}
    traced, seen = hlosum.trace(function, level=level, compiler_options=everything), []
    for order in "012":
        monkeypatch.setenv("STANDIN_ORDER", order)
        out, trace = traced(*arguments)
        seen.append((bits(out), summary(trace)))
        assert trace.complete
    assert seen[0] == seen[1] == seen[2]
    logged = {checksum for *_, checksum in seen[0][1]}
    assert set(map(hlosum.checksum, out)) <= logged


@both_levels
def test_rows_that_do_not_fit_are_counted_and_digested(level):
    traced = hlosum.trace(scan, level=level, capacity=3)
    whole = hlosum.trace(scan, level=level)(X)[1].parts[0]
    part = traced(X)[1].parts[0]
    weights = 2 * np.arange(len(whole.rows), dtype=np.uint64) + 1
    lost = (log.field(whole.rows, log.CHECKSUM) * weights)[3:]
    assert (part.lost, part.lost_digest) == (len(lost), lost.sum())


@both_levels
def test_two_devices(level):
    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,), devices=devices(2))
    whole = np.floor(8 * X)
    x = jax.device_put(whole, jax.NamedSharding(mesh, jax.P("data")))
    out, trace = hlosum.trace(lambda x: x - x.sum(0), level=level)(x)
    assert bits(out) == bits(whole - whole.sum(0))
    pieces = [out] if level == "op" else np.split(np.asarray(out), 2)
    last = {record.device: record.checksum for record in trace.records}
    assert list(last.values()) == list(map(hlosum.checksum, pieces))


def test_a_fault_in_a_recorded_training_run_is_found(python, tmp_path):
    def record(folder, *options):
        script = "--", sys.executable, ROOT / "samples/train.py", "--steps", 3
        chosen = "--function", "train_step", *options
        ran = python("-m", "hlosum", "record", "-o", tmp_path / folder, *chosen, *script)
        assert ran.returncode == 0, ran.stderr
        return hlosum.load(tmp_path / folder)

    clean = record("a")
    assert all("cuda" in part.device_name for part in clean.parts)
    site = next(r.site for r in clean.records if r.op != "argument" and r.shape == (32, 64))
    first = hlosum.diff(clean, record("b", "--fault", f"site={site},step=1,bit=20")).first
    assert (first.step, first.site) == (1, site)
