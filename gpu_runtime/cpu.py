"""The CPU's native kernels: compiled in this process by LLVM, and registered with XLA's FFI."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable
from functools import cache
from typing import Any

import jax
from llvmlite import binding

from hlosum.formats import plan
from hlosum.formats.log import RowFormat
from hlosum.formats.plan import Batch, NativeCall, Probe, Read, Tiling, Variant
from hlosum.gpu_runtime import cpu_handlers, cpu_tile, llvm

_TILE_BYTES = 2**17
_LARGE = 2**12
_LINE_BYTES = 64


class CpuKernels:
    platform = "cpu"
    most_reads = 64
    cache_bytes = 2**17

    def __init__(self, rows: RowFormat) -> None:
        self.rows = rows

    def append(self, batch: Batch, capacity: int) -> NativeCall:
        tilings = [_tiling(read) if read.dtype else None for read in batch.reads]
        words = plan.encode(batch, capacity, tilings, [0] * len(tilings))
        return NativeCall(cpu_handlers.target(cpu_handlers.APPEND, self.rows), "{}", words)

    def measure(self, read: Read) -> NativeCall | None:
        # A value that waited for its turn at the log would stay in memory until then.
        if read.size < _LARGE:
            return None
        call = self.append(Batch([read._replace(site=0)]), 0)
        return call._replace(target=cpu_handlers.target(cpu_handlers.MEASURE, self.rows))

    def probe(self, probe: Probe) -> NativeCall:
        return NativeCall(cpu_handlers.target(cpu_handlers.PROBE, self.rows), "{}", probe.encode())

    def load(self, variants: Iterable[Variant]) -> None:
        """Register the handlers, which XLA needs to compile, and the variants, needed to run."""
        with llvm.LOCK:
            table = _register(self.rows)
            for variant in variants:
                table[variant.number] = _tile_address(variant, self.rows, vector_bits())


def _tiling(read: Read) -> Tiling:
    assert read.dtype is not None
    (*others, columns), width = read.view, read.dtype.numpy.itemsize
    in_place = not others and columns.step == 1 and not read.packed
    room = (_TILE_BYTES if in_place else cpu_tile.SCRATCH_BYTES) // width
    rows, height = others[-1] if others else plan.ONE_ROW, 1
    if columns.step > 1 and (near := [axis for axis in others if axis.step == 1]):
        rows, height = near[0], min(near[0].size, _LINE_BYTES // width)
    length = min(columns.size, room // height)
    return Tiling(columns, rows, [x for x in others if x is not rows], length, room // length)


def host_machine() -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding.Target.from_default_triple().create_target_machine(
        cpu=binding.get_host_cpu_name(), features=binding.get_host_cpu_features().flatten(), opt=2
    )


@cache
def vector_bits() -> int:
    return 512 if binding.get_host_cpu_features().get("avx512bw") else 256


@cache
def _engine(text: str) -> Any:
    """Machine code for `text`. The cache keeps it mapped, since XLA holds its addresses."""
    machine = host_machine()
    engine = binding.create_mcjit_compiler(llvm.optimised(text, machine), machine)
    engine.finalize_object()
    return engine


@cache
def _register(rows: RowFormat) -> Any:
    engine = _engine(str(cpu_handlers.handlers(rows)))
    for name in cpu_handlers.HANDLERS:
        function = jax.ffi.pycapsule(ctypes.CFUNCTYPE(None)(engine.get_function_address(name)))
        jax.ffi.register_ffi_target(cpu_handlers.target(name, rows), function, platform="cpu")
    address = engine.get_global_value_address(cpu_handlers.TABLE)
    return (ctypes.c_uint64 * plan.VARIANTS).from_address(address)


@cache
def _tile_address(variant: Variant, rows: RowFormat, width: int) -> int:
    text = str(cpu_tile.tile_function(variant, rows, "tile", width))
    return int(_engine(text).get_function_address("tile"))
