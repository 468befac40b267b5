"""The CUDA native kernels: PTX that XLA's built-in custom call launches on its own stream."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

from llvmlite import binding

from hlosum.formats import plan
from hlosum.formats.log import RowFormat
from hlosum.formats.plan import Action, Batch, NativeCall, Probe, Read, Tiling, Variant
from hlosum.gpu_runtime import cuda_kernel, llvm, sums
from hlosum.gpu_runtime.cuda_kernel import MOST_THREADS, WARP

TARGET = "__gpu$xla.gpu.ptx"
MOST_BLOCKS = 264
"""For one buffer: as many as an H100's 132 SMs hold at once. A smaller GPU runs them in waves."""
_REGISTERS = 128  # for a thread, so that two blocks fit on an SM
_TILES_PER_THREAD = 4  # with fewer, adding up the threads' totals takes longer than making them


class CudaKernels:
    platform = "cuda"
    most_reads = 32
    cache_bytes = 2**25

    def __init__(self, rows: RowFormat) -> None:
        self.rows = rows

    def append(self, batch: Batch, capacity: int) -> NativeCall:
        """The text depends on the dtypes alone, so the driver compiles few and caches them."""
        tilings = [_tiling(read) if read.dtype else None for read in batch.reads]
        tiles = [tiling.tiles if tiling else 0 for tiling in tilings]
        threads = min(MOST_THREADS, max(1, -(-max(tiles) // WARP)) * WARP)
        blocks = [min(MOST_BLOCKS, -(-n // (threads * _TILES_PER_THREAD))) for n in tiles]
        numbers = sorted({read.kernel for read in batch.reads if read.dtype})
        variants = tuple(map(Variant.numbered, numbers))
        text = ptx(cuda_kernel.checksums, variants, self.rows, self.most_reads)
        words = plan.encode(batch, capacity, tilings, blocks)
        config = _config(text, max(1, sum(blocks)), threads)
        return NativeCall(TARGET, config, words, self.most_reads)

    def measure(self, read: Read) -> None:
        """A row off the log would need a launch of its own to zero it."""

    def probe(self, probe: Probe) -> NativeCall:
        text = ptx(cuda_kernel.probe, 2 if probe.action == Action.FLIP else 1)
        grid = (MOST_BLOCKS, MOST_THREADS) if probe.action == Action.COPY else (1, 1)
        return NativeCall(TARGET, _config(text, *grid), probe.encode())

    def load(self, variants: Iterable[Variant]) -> None:
        """The calls carry their own PTX."""


def _tiling(read: Read) -> Tiling:
    """Neighbouring threads take neighbouring rows, if those are the neighbours in memory."""
    assert read.dtype is not None
    *others, columns = read.view
    near = [axis for axis in others if axis.step == 1 < columns.step]
    rows, length = near[0] if near else plan.ONE_ROW, sums.block_parts(read.dtype)
    rest = [axis for axis in reversed(others) if axis is not rows]
    return Tiling(columns, rows, rest, length // read.dtype.parts, 1)


@cache
def ptx(build: Callable[..., Any], *arguments: Any) -> str:
    """PTX for one of `cuda_kernel`'s kernels. The driver compiles it for any GPU from Turing on."""
    with llvm.LOCK:
        binding.initialize_all_targets()
        binding.initialize_all_asmprinters()
        target = binding.Target.from_triple("nvptx64-nvidia-cuda")
        machine = target.create_target_machine(cpu="sm_75", features="+ptx70", opt=2)
        text = machine.emit_assembly(llvm.optimised(str(build(*arguments)), machine))
    text = text.replace(")\n{", f")\n.maxnreg {_REGISTERS}\n{{", 1)
    # Every call carries a copy, so the comments and the padding go.
    lines = (" ".join(re.sub(r"//.*", "", line).split()) for line in text.splitlines())
    return "\n".join(filter(None, lines)) + "\n"


@cache
def _config(text: str, blocks: int, block: int) -> str:
    sizes = {"grid_x": blocks, "grid_y": 1, "grid_z": 1, "block_x": block, "block_y": 1}
    sizes |= {"block_z": 1, "shared_mem_bytes": 0}
    quoted = text.replace('"', r"\22").replace("\n", r"\0A")
    numbers = ", ".join(f"{name} = {size} : i32" for name, size in sizes.items())
    return (
        f'{{name = "{cuda_kernel.NAME}", kernel_type = "ptx", kernel_data = "{quoted}", {numbers}}}'
    )
