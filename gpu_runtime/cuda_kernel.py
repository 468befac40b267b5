"""The CUDA kernels, in LLVM IR.

XLA passes a pointer for each operand and then one for each result. The log is both, at one
address, and the kernels use the operand.
"""

from __future__ import annotations

from llvmlite import ir

from hlosum.formats import log, plan
from hlosum.formats.plan import Variant
from hlosum.gpu_runtime import kernel
from hlosum.gpu_runtime.llvm import F32, I32, I64, VOID, Code, Value

NAME = "hlosum"
WARP = 32
_GLOBAL, _SHARED = 1, 3


def lanes(variant: Variant) -> int:
    """Elements per thread and step: all the sketch's buckets, and at least one 16-byte load."""
    return 16 if variant.flat and variant.dtype.stored_bits == 8 else log.BUCKETS


def checksum(variant: Variant) -> ir.Module:
    """Every block merges its share into the row at the cursor; the last to finish closes it."""
    code = _kernel(parameters=4)
    words, data, the_log, _ = code.arguments
    entry, capacity = words.at(plan.FIRST_ENTRY, I64), words.load(I64, plan.CAPACITY)
    thread, block_row = _register(code, "tid"), _shared_row(code)
    with code.when(thread < log.WORDS):
        block_row.store(code.constant(0, I32), thread)
    _barrier(code)

    totals = _thread_totals(code, variant, entry, data)
    for distance in (16, 8, 4, 2, 1):
        for word, value in totals.items():
            totals[word] = kernel.combiner(code, word)(value, _exchange(value, distance))
    with code.when(thread % WARP == 0):
        kernel.merge(block_row, totals, atomic=True)
    _barrier(code)

    with code.when(thread == 0):
        kernel.commit(the_log, capacity, kernel.read_row(block_row, list(totals)), atomic=True)
        # Each block has read the cursor before it takes a ticket, so the last may move it.
        code.call("llvm.nvvm.membar.gl", VOID)
        ticket = the_log.at(log.TICKET, I32).atomic("add", code.constant(1, I32))
        with code.when(ticket.to(I64) == _register(code, "nctaid") - 1):
            code.call("llvm.nvvm.membar.gl", VOID)
            the_log.store(code.constant(0, I32), log.TICKET)
            kernel.close_row(the_log, capacity, entry)
    return _finish(code)


def marker() -> ir.Module:
    code = _kernel(parameters=3)
    words, the_log, _ = code.arguments
    kernel.close_row(the_log, words.load(I64, plan.CAPACITY), words.at(plan.FIRST_ENTRY, I64))
    return _finish(code)


def probe(results: int) -> ir.Module:
    code = _kernel(parameters=4 + results)
    words, data, device, the_log = code.arguments[:4]
    kernel.probe(words, data, device, the_log, _share(code))
    return _finish(code)


def _thread_totals(code: Code, variant: Variant, entry: Value, data: Value) -> kernel.Totals:
    width = lanes(variant)
    sums, (me, threads) = kernel.Sums(code, variant, width, narrow=True), _share(code)
    if variant.flat:
        size, stride = entry.load(I64, plan.AXES + plan.SIZE), code.constant(1)
        whole, start = size & -width, entry.load(I64, plan.START)
        with code.count(me * width, whole, threads * width) as at:
            # XLA aligns every buffer to at least 16 bytes.
            loaded = kernel.load_whole(variant, data, at, width, align=16)
            sums.add(loaded, sums.positions(start + at, stride))
        with code.when((me == threads - 1) & (whole < size)):
            loaded = kernel.load_each(variant, data, whole, width, size - whole)
            sums.add(loaded, sums.positions(start + whole, stride), size - whole)
    else:
        with code.count(me, entry.load(I64, plan.TILES), threads) as number:
            tile = kernel.locate(code, entry, number)
            loaded = kernel.load_each(variant, data, tile.offset, width, tile.columns)
            positions = sums.positions(tile.position, tile.column_stride)
            sums.add(loaded, positions, tile.columns)
            sums.end_run(positions[0])
    return sums.totals()


def _kernel(parameters: int) -> Code:
    code = Code(ir.Module(), NAME, VOID, *[ir.PointerType(addrspace=_GLOBAL)] * parameters)
    code.function.calling_convention = "ptx_kernel"
    return code


def _finish(code: Code) -> ir.Module:
    code.ir.ret_void()
    return code.function.module


def _register(code: Code, name: str) -> Value:
    return code.call(f"llvm.nvvm.read.ptx.sreg.{name}.x", I32).to(I64)


def _share(code: Code) -> tuple[Value, Value]:
    """This thread's number in the grid, and the number of threads."""
    block = _register(code, "ntid")
    me = _register(code, "ctaid") * block + _register(code, "tid")
    return me, _register(code, "nctaid") * block


def _shared_row(code: Code) -> Value:
    kind = ir.ArrayType(I64, log.WORDS // 2)
    row = ir.GlobalVariable(code.function.module, kind, "block_row", _SHARED)
    row.linkage, row.initializer, row.align = "internal", ir.Constant(kind, ir.Undefined), 8
    row.type = ir.PointerType(addrspace=_SHARED)
    return Value(code, row)


def _barrier(code: Code) -> None:
    code.call("llvm.nvvm.barrier0", VOID)


def _exchange(value: Value, distance: int) -> Value:
    """The value held by the lane whose number differs from this one's by `distance`."""
    code = value.code
    if value.element == F32:
        return _exchange(value.cast("bitcast", I32), distance).cast("bitcast", F32)
    if value.element == I64:
        low, high = (_exchange(half.to(I32), distance).to(I64) for half in (value, value >> 32))
        return low | (high << 32)
    everyone, offset, clamp = (code.constant(n, I32) for n in (-1, distance, WARP - 1))
    return code.call("llvm.nvvm.shfl.sync.bfly.i32", I32, everyone, value, offset, clamp)
