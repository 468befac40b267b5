"""Which devices there are, and which native kernels go with them."""

from __future__ import annotations

__lazy_modules__ = ["jax.experimental"]

from functools import cache
from typing import Any

import jax
from jax.experimental import topologies

from hlosum.errors import DeviceError, InputError, one_line
from hlosum.formats.log import RowFormat
from hlosum.gpu_runtime.cpu import CpuKernels
from hlosum.gpu_runtime.cuda import CudaKernels

Native = CpuKernels | CudaKernels
NATIVE: dict[str, type[Native]] = {"cpu": CpuKernels, "cuda": CudaKernels}

_H100 = """
gpu_device_info {
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  l2_cache_size: 52428800 memory_bandwidth: 3352320000000 device_memory_size: 84942979072
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
}
platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3"
"""
GPUS = {"h100": _H100}


def kernels(platform: str | None, rows: RowFormat) -> Native | None:
    return NATIVE[platform](rows) if platform in NATIVE else None


def platform_of(device: Any) -> str:
    """`cpu`, `cuda`, or a platform that has no native kernels, such as `tpu` or `rocm`."""
    if device.platform != "gpu":
        return str(device.platform)
    # On jax 0.11, a device that is only compiled for gives its name, and not CUDA's.
    version = device.client.platform_version.lower().replace("nvidia", "cuda")
    return next((name for name in ("rocm", "oneapi", "cuda") if name in version), "gpu")


def devices(platform: str | None = None, count: int = 1) -> list[Any]:
    """The first devices of a platform. JAX's default is the GPU where there is one."""
    try:
        found = jax.devices(platform)
    except RuntimeError as error:
        advice = "; a GPU needs pip install 'hlosum[cuda]'" if platform in ("cuda", "gpu") else ""
        raise DeviceError(
            f"no {platform or 'JAX'} device: {one_line(error, 200)}{advice}"
        ) from None
    if len(found) < count:
        raise DeviceError(
            f"the module needs {count} devices and there are {len(found)}: on the CPU, "
            f"set JAX_NUM_CPU_DEVICES={count}"
        )
    return list(found[:count])


def absent_gpus(gpu: str, count: int = 1) -> list[Any]:
    """Devices to compile for, on a machine that need not have them."""
    if gpu not in GPUS:
        raise InputError(f"unknown GPU {gpu!r}: choose from {', '.join(GPUS)}")
    return _topology(gpu, max(8, count))[:count]


@cache
def _topology(gpu: str, count: int) -> list[Any]:

    try:
        shape = f"1x1x{count}"
        return list(
            topologies.get_topology_desc(
                "", "cuda", target_config=GPUS[gpu], topology=shape
            ).devices
        )
    except (RuntimeError, NotImplementedError) as error:
        raise DeviceError(
            f"compiling for a GPU needs pip install 'hlosum[cuda-compile]': {one_line(error, 200)}"
        ) from None
