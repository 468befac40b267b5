"""The environment in which JAX takes the stand-in for an H100."""

import os
import runpy
import shlex
import sys
from pathlib import Path

from tests.standin import build

XLA_FLAGS = [
    # There is no cuBLAS and no clock, so dots become plain kernels and nothing is tuned.
    "--xla_gpu_autotune_level=0",
    "--xla_gpu_enable_triton_gemm=false",
    "--xla_gpu_gemm_rewrite_size_threshold=1000000000000",
    # This kernel spins until its twin on another device runs, and kernels run one at a time.
    "--xla_gpu_unsupported_use_all_reduce_one_shot_kernel=false",
]
DEFAULTS = {
    "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
}


ON_CUDA = {"JAX_PLATFORMS": "cuda,cpu", "JAX_PLATFORM_NAME": "cuda"}
"""The second makes a process that has lost its GPU fail, where JAX would fall back to the CPU."""


def is_active() -> bool:
    return "_STANDIN_BUILD" in os.environ


def activate() -> None:
    """For this process, which must not have imported JAX yet, and for those that it starts."""
    if not is_active():
        folder = build.built()
        os.environ.update(environment(folder))
        sys.path.append(str(folder / "startup"))
        runpy.run_path(str(folder / "startup/sitecustomize.py"))


def environment(built: Path) -> dict[str, str]:
    """The caller's environment plus the stand-in. The caller's XLA flags come last, and win."""

    def before(name: str, ours: object, separator: str = os.pathsep) -> dict[str, str]:
        return {name: separator.join(filter(None, [str(ours), os.environ.get(name)]))}

    toolkit = str(built / "cuda")
    flags = [f"--xla_gpu_cuda_data_dir={shlex.quote(toolkit)}", *XLA_FLAGS]
    return {
        **DEFAULTS,
        **os.environ,
        **before("LD_LIBRARY_PATH", built / "lib"),
        **before("PYTHONPATH", built / "startup"),
        **before("XLA_FLAGS", " ".join(flags), " "),
        **ON_CUDA,
        "CUDA_ROOT": toolkit,
        "_STANDIN_BUILD": str(built),
        "_STANDIN_PYTHON": sys.executable,
    }
