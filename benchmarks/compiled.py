"""What compiling for an H100 tells, with no GPU: JAX_PLATFORMS=cpu python -m benchmarks.compiled"""

from __future__ import annotations

import importlib.util
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import jax

from benchmarks import timing
from benchmarks.kernels import NAMES
from benchmarks.steps import LEVELS, chosen
from hlosum.formats import dtypes
from hlosum.formats.options import Options
from hlosum.formats.plan import Variant
from hlosum.gpu_runtime import cuda, cuda_kernel
from hlosum.running import costs


def ptxas() -> Path | str | None:
    wheel = importlib.util.find_spec("nvidia")
    places = wheel.submodule_search_locations or () if wheel else ()
    found = next((path for place in places for path in Path(place).glob("*/bin/ptxas")), None)
    return found or shutil.which("ptxas")


def assembled(ptx: str) -> str:
    """What ptxas says of a kernel."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(ptx)
        command = [str(ptxas()), "-v", "-arch=sm_90", "kernel.ptx"]
        return subprocess.run(
            command, cwd=folder, capture_output=True, text=True, check=True
        ).stderr


def kernels() -> None:
    timing.table("CUDA kernel", "registers", "spilled bytes", "widest load, bits")
    for name in NAMES:
        ptx = cuda.ptx(cuda_kernel.checksum, Variant(dtypes.BY_NAME[name], flat=True))
        said = assembled(ptx)
        loads = re.findall(r"ld\.global\.(?:nc\.)?(?:v(\d)\.)?[a-z](\d+)", ptx)
        widest = max(int(lanes or 1) * int(bits) for lanes, bits in loads)
        facts = re.findall(r"(\d+) registers", said) + re.findall(r"(\d+) bytes spill stores", said)
        timing.row(name, *facts, str(widest))


def programs() -> None:
    facts = ("launches", "graphs", "MB read", "memory")
    timing.table("Large", "launches", "graphs", *(f"{a} {b}" for a in LEVELS for b in facts))
    for title, (function, arguments) in chosen("large"):
        traced, cells = jax.jit(function).trace(*arguments), list[str | float]()
        for level in LEVELS:
            module = traced.lower(lowering_platforms=("cuda",)).compiler_ir()
            found = costs.for_gpu(module, "h100", Options(level))
            before, after = (
                [str(len(cost.launches)), str(cost.figures()["cuda_graphs"])]
                for cost in (found.before, found.after)
            )
            memory = (found.after.peak_bytes - found.log_bytes) / found.before.peak_bytes
            cells += [*after, found.read_bytes / 1e6, memory]
        timing.row(title.removesuffix(", large"), *before, *cells)


if __name__ == "__main__":
    kernels()
    programs()
