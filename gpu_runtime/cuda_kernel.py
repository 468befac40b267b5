"""The CUDA kernels, in LLVM IR.

XLA passes a pointer for each operand and then one for each result. The log is both, at one
address, and the kernels use the operand.
"""

from __future__ import annotations

from collections.abc import Sequence

from llvmlite import ir

from hlosum.formats import log, plan
from hlosum.formats.log import RowFormat
from hlosum.formats.mixer import CHUNK
from hlosum.formats.plan import Variant
from hlosum.gpu_runtime import kernel, sums
from hlosum.gpu_runtime.llvm import I1, I32, I64, TYPES, VOID, Code, Value, Variable

NAME = "hlosum"
WARP, MOST_THREADS = 32, 256
_GLOBAL, _SHARED = 1, 3
_ALIGNMENT = 16  # XLA aligns every buffer to at least this


def checksums(variants: Sequence[Variant], rows: RowFormat, buffers: int) -> ir.Module:
    """Each block works on one entry of the plan, and merges its share into that entry's row."""
    code = _kernel(parameters=buffers + 3)
    words, the_log = code.arguments[0], code.arguments[-2]
    thread, block = _register(code, "tid"), _register(code, "ctaid")
    count = words.load(I64, plan.COUNT)
    with code.when((block == 0) & (thread < count)):
        place = kernel.place(the_log, words, thread, rows)
        with code.when(place.fits):
            kernel.tag(place, kernel.entry_at(words, thread))

    ends, found = words.at(count + plan.DIRECTORY, I64), Variable(code.constant(0))
    with code.count(0, count) as i:
        found.set(found.get() + (block >= ends.load(I64, i)).to(I64))
    with code.when((index := found.get()) < count):
        entry, threads = kernel.entry_at(words, index), _register(code, "ntid")
        first = code.where(index == 0, 0, ends.load(I64, index - 1))
        share = (block - first) * threads + thread, (ends.load(I64, index) - first) * threads
        data = code.arguments[1]
        for k in range(2, buffers + 1):
            data = code.where(entry.load(I64, plan.OPERAND) == k, code.arguments[k], data)
        by_warp = _shared_rows(code, rows)
        _warp_totals(
            variants, rows, entry, data, share, by_warp.at(thread // WARP * rows.words, I32)
        )
        _barrier(code)
        _commit(by_warp, the_log, kernel.place(the_log, words, index, rows), rows)

    with code.when(words.load(I64, plan.ADVANCES) != 0):
        _barrier(code)
        with code.when(thread == 0):
            # Each block has read the cursor before it takes a ticket, so the last may move it.
            _fence(code)
            ticket = the_log.at(log.TICKET, I32).atomic("add", code.constant(1, I32))
            with code.when(ticket.to(I64) == _register(code, "nctaid") - 1):
                _fence(code)
                the_log.store(code.constant(0, I32), log.TICKET)
                kernel.advance(the_log, words)
    return _finish(code)


def _warp_totals(
    variants: Sequence[Variant],
    rows: RowFormat,
    entry: Value,
    data: Value,
    share: tuple[Value, Value],
    row: Value,
) -> None:
    code, lane = entry.code, share[0] % WARP
    totals = {x: Variable(code.constant(None, kernel.vector_type(x))) for x in rows.fields}
    with code.when(share[0] - lane < entry.load(I64, plan.TILES)):
        for variant in variants:
            with code.when(entry.load(I64, plan.KERNEL) == variant.number):
                for field, value in _thread_totals(variant, rows, entry, data, share).items():
                    totals[field].set(value)
        distance = Variable(code.constant(WARP // 2, I32))
        with code.repeat(lambda: distance.get() > 0):
            for field, total in totals.items():
                theirs = _exchange(total.get(), distance.get())
                total.set(kernel.combiner(code, field)(total.get(), theirs))
            distance.set(distance.get() >> 1)
    with code.when(lane == 0):
        for field, total in totals.items():
            for i in range(field.length):
                row.at(field.word, I32).store(total.get().lane(i), i)


def _commit(by_warp: Value, the_log: Value, place: kernel.Place, rows: RowFormat) -> None:
    """A thread for each number of a field adds up the warps' and merges it into the log."""
    code = by_warp.code
    thread, warps = _register(code, "tid"), _register(code, "ntid") // WARP
    for field in rows.fields:
        with code.when(thread < field.length):
            kind = TYPES[field.dtype]
            total = Variable(code.constant(0, kind))
            with code.count(0, warps) as warp:
                number = by_warp.at(warp * rows.words + field.word, I32).load(kind, thread)
                total.set(kernel.combiner(code, field)(total.get(), number))
            with code.when(place.fits):
                kernel.merge_atomically(place.row, field, thread, total.get())
            if field == rows.checksum:
                with code.when(~place.fits):
                    weighted = total.get() * place.weight.to(kind)
                    kernel.merge_atomically(the_log, field, thread, weighted)


def _thread_totals(
    variant: Variant, rows: RowFormat, entry: Value, data: Value, share: tuple[Value, Value]
) -> kernel.Totals:
    """A tile is a block's worth of one row. In a row-major buffer, all but the last are blocks."""
    code, dtype, (me, threads) = entry.code, variant.dtype, share
    careful, rest = sums.Careful(code, dtype, rows, sums.THREAD), Variable(me)
    if sums.has_quick(variant, rows):
        parts, start = sums.block_parts(dtype), entry.load(I64, plan.START) * dtype.parts
        columns = entry.at(plan.AXES + plan.AXIS_WORDS, I64)
        blocks = columns.load(I64, plan.SIZE) * dtype.parts // parts
        one_row = entry.load(I64, plan.TILES) == columns.load(I64, plan.PIECES)
        in_order = one_row & (columns.load(I64, plan.STEP) == 1) & (start % parts == 0)
        with code.when(in_order & (me < blocks)):
            quick = sums.Quick(code, dtype, sums.THREAD)
            # 32 bits count the blocks of 256 GB, in fewer instructions.
            trips, i = ((blocks - me - 1).to(I32) // threads.to(I32)) + 1, Variable(me.to(I32))
            with code.count(0, trips):
                block = data.at(i.get().to(I64) * parts, ir.IntType(dtype.stored_bits))
                for add, _ in quick.passes():
                    add(block, (start // parts).to(I32) + i.get(), sums.Hashed(), _ALIGNMENT)
                i.set(i.get() + threads.to(I32))
            ordinary, totals = quick.finish(trips.to(I64))
            with code.when(ordinary):
                rest.set(me + trips.to(I64) * threads)
                careful.absorb(totals)
    with code.count(rest.get(), entry.load(I64, plan.TILES), threads) as number:
        tile = kernel.locate(code, entry, number)
        careful.add_run(
            lambda first, live: _load_chunk(variant, data, tile, first, live),
            tile.position * dtype.parts, tile.columns * dtype.parts,
        )  # fmt: skip
    return careful.totals()


def _load_chunk(
    variant: Variant, data: Value, tile: kernel.Tile, first: Value, live: Value
) -> Value:
    code, parts = data.code, variant.dtype.parts
    stored = ir.IntType(variant.dtype.stored_bits)
    start = tile.offset * parts + first * tile.column_step
    loaded = Variable(code.constant(0, stored).splat(CHUNK))
    whole = live.lane(0) & live.lane(CHUNK - 1) & (tile.column_step == 1)
    aligned = start * (stored.width // 8) % _ALIGNMENT == 0
    with code.either(whole & aligned & code.constant(not variant.packed, I1)) as (at_once, singly):
        with at_once:
            loaded.set(data.at(start, stored).load(ir.VectorType(stored, CHUNK), align=_ALIGNMENT))
        with singly:
            each = []
            for lane in range(CHUNK):
                index = start + tile.column_step * (lane - lane % parts) + lane % parts
                safe = code.where(live.lane(lane), index, tile.offset * parts)
                each.append(kernel.load_part(variant, data, safe))
            loaded.set(code.where(live, code.vector(each), 0))
    return loaded.get()


def probe(results: int) -> ir.Module:
    code = _kernel(parameters=4 + results)
    words, data, device, the_log = code.arguments[:4]
    kernel.probe(words, data, device, the_log, _share(code))
    return _finish(code)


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


def _shared_rows(code: Code, rows: RowFormat) -> Value:
    kind = ir.ArrayType(I32, MOST_THREADS // WARP * rows.words)
    shared = ir.GlobalVariable(code.function.module, kind, "by_warp", _SHARED)
    shared.linkage, shared.initializer = "internal", ir.Constant(kind, ir.Undefined)
    shared.type, shared.align = ir.PointerType(addrspace=_SHARED), 8
    return Value(code, shared)


def _barrier(code: Code) -> None:
    code.call("llvm.nvvm.barrier0", VOID)


def _fence(code: Code) -> None:
    code.call("llvm.nvvm.membar.gl", VOID)


def _exchange(vector: Value, distance: Value) -> Value:
    """The vector held by the lane whose number differs from this one's by `distance`."""
    code = vector.code
    bits = 64 if vector.element in (I64, TYPES["float64"]) else 32
    words = vector.bitcast(ir.VectorType(I32, vector.lanes * bits // 32))
    everyone, clamp = code.constant(-1, I32), code.constant(WARP - 1, I32)
    theirs = [
        code.call("llvm.nvvm.shfl.sync.bfly.i32", I32, everyone, words.lane(i), distance, clamp)
        for i in range(words.lanes)
    ]
    return code.vector(theirs).bitcast(vector.raw.type)
