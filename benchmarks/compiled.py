"""What compiling for an H100 tells, with no GPU: instructions, launches and memory."""

from __future__ import annotations

import re
from typing import NamedTuple

import jax

from benchmarks import sass, targets, timing
from benchmarks.workloads import chosen
from hlosum.formats import dtypes, log
from hlosum.formats.options import Options
from hlosum.formats.plan import Variant
from hlosum.gpu_runtime import cuda, cuda_kernel
from hlosum.running import costs

LEVELS = ("kernel", "op")


class Assembled(NamedTuple):
    registers: int
    spilled_bytes: int
    loop: list[str]
    """The opcodes of the loop for ordinary numbers in row-major order."""
    per_element: float


def assembled(name: str) -> Assembled:
    dtype, most = dtypes.BY_NAME[name], cuda.CudaKernels.most_reads
    said, code = sass.assemble(
        cuda.ptx(cuda_kernel.checksums, (Variant(dtype),), log.CURRENT, most)
    )
    loop = sass.main_loop(code)
    spilled, registers = map(int, re.findall(r"(\d+) (?:bytes spill stores|registers)", said))
    elements = sass.loaded_bytes(loop) / dtype.numpy.itemsize
    return Assembled(registers, spilled, loop, len(loop) / elements)


def kernels(only: str, budget: float) -> None:
    timing.table("CUDA kernel, sm_90", "instructions an element", "registers", "spilled bytes")
    for name in filter(re.compile(only).search, ("float32", "bfloat16", "float16", "int8")):
        found = assembled(name)
        timing.row(name, found.per_element, str(found.registers), str(found.spilled_bytes))
        targets.note(f"instructions {name}", found.per_element)


def programs(only: str, budget: float) -> None:
    facts = ("launches added", "graphs", "memory")
    columns = (f"{level}: {fact}" for level in LEVELS for fact in facts)
    timing.table("Compiled for an H100", "launches", "graphs", *columns)
    for title, (function, arguments) in chosen(only, ["large"]):
        traced, cells = jax.jit(function).trace(*arguments), list[str | float]()
        for level in LEVELS:
            module = traced.lower(lowering_platforms=("cuda",)).compiler_ir()
            found = costs.for_gpu(module, "h100", Options(level))
            plain, graphs = len(found.before.launches), found.after.figures()["cuda_graphs"]
            added = len(found.after.launches) / plain - 1
            memory = (found.after.peak_bytes - found.log_bytes) / found.before.peak_bytes
            cells += [added, str(graphs), memory]
            targets.note(f"launches {level}", added)
        timing.row(title, str(plain), str(found.before.figures()["cuda_graphs"]), *cells)
