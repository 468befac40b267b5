"""A job of two processes, with two devices each."""

import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import hlosum
from tests.conftest import ROOT, search_path

_RANK = """
import sys, jax, numpy as np
jax.distributed.initialize(sys.argv[1], 2, int(sys.argv[2]))
mesh = jax.make_mesh((4,), ("data",), (jax.sharding.AxisType.Auto,))
x = np.random.default_rng(0).normal(size=(8, 16)).astype("f4")
x = jax.make_array_from_callback(x.shape, jax.NamedSharding(mesh, jax.P("data")), x.__getitem__)
w = np.ones((16, 64), "f4")
step = jax.jit(lambda w, x: w - 0.01 * x.T @ jax.numpy.tanh(x @ w))
for _ in range(3):
    w = step(w, x)
    if jax.process_index():  # which must not put the ranks out of step
        jax.jit(abs)(-1.0)
w.block_until_ready()
"""


def recorded(folder, *options):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    env = {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu", "PYTHONPATH": search_path(ROOT)}

    def run(rank):
        script = sys.executable, "-c", _RANK, address, rank
        command = sys.executable, "-m", "hlosum", "record", "-o", folder, *options, "--", *script
        return subprocess.run(command, env=os.environ | env, capture_output=True, timeout=300)

    with ThreadPoolExecutor() as pool:
        ranks = list(pool.map(run, "01"))
    assert [rank.returncode for rank in ranks] == [0, 0], ranks
    return hlosum.load(folder)
