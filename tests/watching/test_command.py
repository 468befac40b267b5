"""`hlosum watch` around unedited scripts, on one process and on two."""

import socket
import stat
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import hlosum

JOB = """
import jax, numpy as np
step = jax.jit(lambda w, x: (w * 0.9 + jax.numpy.sqrt(x), w.sum()), donate_argnums=0)
w = jax.numpy.ones(4)
for i in range(30):
    w, total = step(w, np.full(4, 20.0 - i))
    jax.debug.print("{}", total)
raise SystemExit(7)
"""


def test_a_script_keeps_its_output_and_status_and_gets_a_verdict(python, tmp_path):
    (script := tmp_path / "train.py").write_text(JOB)
    plain = python(script)
    watched = python("-m", "hlosum", "watch", "-o", tmp_path / "run", "--", sys.executable, script)
    assert (watched.returncode, watched.stdout) == (7, plain.stdout) and plain.returncode == 7
    assert "train.py:3, in step 21" in watched.stderr
    assert stat.S_IMODE((tmp_path / "run").stat().st_mode) == 0o700
    assert hlosum.find_nan(tmp_path / "run").first.op == "stablehlo.sqrt"


RANK = """
import hashlib, sys, jax, numpy as np, hlosum, contextlib
from jax._src.interpreters import pxla
from jax import make_array_from_callback as make
address, rank, fault, folder = sys.argv[1], int(sys.argv[2]), *sys.argv[3:]
jax.distributed.initialize(address, 2, rank)
mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,))
def placed(x, *spec):
    return make(x.shape, jax.NamedSharding(mesh, jax.P(*spec)), x.__getitem__)
def train(w, x):
    return w - 0.01 * jax.numpy.sqrt(x).T @ jax.numpy.tanh(x @ w), x.mean()
w, x = placed(np.ones((4, 4), "f4")), placed(np.ones((8, 4), "f4"), "data")
step = jax.jit(train, donate_argnums=0).lower(w, x).compile()
real, calls = pxla.ExecuteReplicated.__call__, []
def faulty(self, *arguments):
    results = real(self, *arguments)
    calls.extend([0] * ("train" in self.name))
    if "train" in self.name and len(calls) == 101 and rank:
        results[0] = placed(np.array(results[0].addressable_data(0)) + 1)
    return results
if fault == "device":
    pxla.ExecuteReplicated.__call__ = faulty
with hlosum.watch(folder, every=1) if folder else contextlib.nullcontext():
    for i in range(200):
        x = np.random.default_rng(i).uniform(1, 2, size=(8, 4)).astype("f4")
        x[7, 0] *= -1 if (fault, i) == ("nan", 100) else 1
        w, _ = step(w, placed(x, "data"))
        if rank:  # which must not put the ranks out of step
            jax.jit(abs)(-1.0)
print(hashlib.sha256(np.array(w.addressable_data(0))).hexdigest())
"""


@pytest.mark.slow
@pytest.mark.cpu
@pytest.mark.parametrize("fault", ["nan", "device"])
def test_two_processes_replay_together(python, tmp_path, fault):
    def job(folder):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            address = f"127.0.0.1:{probe.getsockname()[1]}"

        def rank(number):
            return python(script, address, number, fault, folder, env={"JAX_NUM_CPU_DEVICES": "1"})

        with ThreadPoolExecutor() as pool:
            ranks = list(pool.map(rank, range(2)))
        assert [each.returncode for each in ranks] == [0, 0], ranks
        assert "stopped" not in ranks[0].stderr + ranks[1].stderr
        return [each.stdout.split()[-1] for each in ranks]

    (script := tmp_path / "rank.py").write_text(RANK)
    weights = job(tmp_path / "run")
    if fault == "nan":
        assert weights == job("")
        first = hlosum.find_nan(tmp_path / "run").first
        assert (first.step, first.line) == (100, 11)
    else:
        report = hlosum.check_replicas(tmp_path / "run")
        assert "transient fault on device 1" in report.summary and report.first.step == 100
