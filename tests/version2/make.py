"""Writes one file of each stored kind into the current folder: python -m tests.version2.make

It uses only the public interface, so any release can run it. A released version's files are never
made again.
"""

from pathlib import Path

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import hlosum
from hlosum.cli.main import run

MODEL = """import jax, jax.numpy as jnp
def model(x):
    h = jnp.abs(x.T) + x[0, :, None]
    h = jax.lax.fori_loop(0, 2, lambda _, h: h * h, h)
    return jnp.sqrt(h.max(0) - 5)
"""
X = (np.arange(64 * 80) % 11 / 4 - 1).astype(np.float32).reshape(64, 80)


def main():
    jax.config.update("jax_num_cpu_devices", 4)
    jax.config.update("jax_hlo_source_file_canonicalization_regex", ".*/")
    names = {}
    exec(compile(MODEL, "model.py", "exec"), names)
    model = jax.jit(names["model"])
    split = NamedSharding(Mesh(np.array(jax.devices()), ("i",)), PartitionSpec(None, "i"))

    for name, x in (("model", X), ("nudged", X * np.float32(1 + 2**-14)), ("moved", X[::-1])):
        hlosum.trace(model)(x)[1].save(f"{name}.hsum")
    with hlosum.record("recording"):
        for scale in (4, 1 / 4):
            model(X * scale)
    for level in ("op", "kernel"):
        hlosum.capture(model, X, to=f"{level}.hbundle", level=level)
    hlosum.find_nan(model, X / 4).reproducer("reproducer")
    source = "model.mlir"
    for name, x, how in [
        ("calls", X, []),
        ("portable", X, ["--lower", "portable"]),
        ("native", X, ["--lower", "cpu"]),
        ("sharded", jax.device_put(X, split), ["--lower", "cpu"]),
        ("cuda", X, ["--lower", "cuda"]),
    ]:
        Path(source).write_text(model.lower(x).as_text(debug_info=True))
        assert run(["rewrite", source, *how, "-o", f"{name}.vhlo"]) == 0
    Path(source).unlink()


if __name__ == "__main__":
    main()
