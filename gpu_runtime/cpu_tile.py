"""The CPU's inner loops: one tile of one variant."""

from __future__ import annotations

from contextlib import ExitStack

from llvmlite import ir

from hlosum.formats import mixer
from hlosum.formats.log import RowFormat
from hlosum.formats.mixer import CHUNK
from hlosum.formats.plan import Variant
from hlosum.gpu_runtime import kernel, sums
from hlosum.gpu_runtime.llvm import F32, I1, I32, I64, POINTER, VOID, Code, Value, Variable

SCRATCH_BYTES = 2**15
"""A tile that is not in row-major order in memory is first copied into this much of the stack."""

_GROUP = 16  # blocks whose keys and weights are worked out together
_FEW_BLOCKS = 4  # up to here, one careful pass is quicker than a quick one and its two ends
_SQUARE = 8
_AHEAD = 2048  # bytes


def tile_function(variant: Variant, rows: RowFormat, name: str, width: int) -> ir.Module:
    """`void name(data, row, *tile)`, which merges the tile's terms into `row`.

    `width` is the bits in a vector register.
    """
    module, dtype = ir.Module(), variant.dtype
    _define_careful(module, variant, rows, width)
    run = "careful"
    if sums.has_quick(variant, rows):
        _define_run(module, variant, run := "run", width)
    code = Code(module, name, VOID, POINTER, POINTER, *[I64] * len(kernel.Tile._fields))
    data, row, *fields = code.arguments
    tile, element = kernel.Tile(*fields), ir.IntType(dtype.stored_bits * dtype.parts)
    source, row_step = Variable(data.at(tile.offset, element)), Variable(tile.row_step)
    follow = tile.row_stride == tile.columns
    apart = (tile.column_step != 1) | (follow & (tile.row_step != tile.columns) & (tile.rows > 1))
    with code.when(apart | int(variant.packed)):
        scratch = code.stack(ir.ArrayType(ir.VectorType(I32, CHUNK), SCRATCH_BYTES // 64))
        _gather(variant, data, tile, scratch)
        source.set(scratch)
        row_step.set(tile.columns)
    count = code.where(follow, tile.rows * tile.columns, tile.columns) * dtype.parts
    with code.count(0, code.where(follow, 1, tile.rows)) as i:
        position = (tile.position + i * tile.row_stride) * dtype.parts
        code.call(run, VOID, source.get().at(i * row_step.get(), element), row, position, count)
    code.ir.ret_void()
    return module


def _gather(variant: Variant, data: Value, tile: kernel.Tile, scratch: Value) -> None:
    code, width = data.code, variant.dtype.numpy.itemsize
    element = ir.IntType(8 * width)

    def load(row: Value, column: Value) -> Value:
        index = tile.offset + row * tile.row_step + column * tile.column_step
        return (
            kernel.load_part(variant, data, index)
            if variant.packed
            else data.load(element, index, 1)
        )

    def one_by_one() -> None:
        # A tile is as tall as a cache line is long, where the rows are neighbours in memory.
        with code.count(0, tile.rows) as row, code.count(0, tile.columns) as column:
            scratch.store(load(row, column), row * tile.columns + column, 1)

    if variant.packed:
        one_by_one()
        return
    lanes = max(1, 64 // width)
    square = (tile.row_step == 1) & (tile.rows >= _SQUARE) & (tile.columns >= _SQUARE)
    with code.either((tile.column_step > 1) | (tile.columns < lanes)) as (scattered, in_vectors):
        with scattered, code.either(square) as (in_squares, singly):
            with in_squares:
                _transpose(data.at(tile.offset, element), element, tile, scratch)
            with singly:
                one_by_one()
        with in_vectors, code.count(0, tile.rows) as row:
            source = data.at(tile.offset + row * tile.row_step, element)
            first = source.load(element, align=1).splat(lanes)
            with code.count(0, tile.columns, lanes) as column:
                column = code.minimum(column, tile.columns - lanes)
                target = scratch.at(row * tile.columns + column, element)
                with code.either(tile.column_step == 0) as (repeated, copied):
                    with repeated:
                        target.store(first, align=1)
                    with copied:
                        target.store(
                            source.at(column, element).load(first.raw.type, align=1), align=1
                        )


def _transpose(source: Value, element: ir.IntType, tile: kernel.Tile, scratch: Value) -> None:
    """Copy a tile whose rows are neighbours in memory. The last squares overlap those before."""
    code, half, kind = source.code, _SQUARE // 2, ir.VectorType(element, _SQUARE)
    with code.count(0, tile.columns, _SQUARE) as column, code.count(0, tile.rows, _SQUARE) as row:
        column = code.minimum(column, tile.columns - _SQUARE)
        row = code.minimum(row, tile.rows - _SQUARE)
        offsets = (row + (column + i) * tile.column_step for i in range(_SQUARE))
        lines = [source.at(offset, element).load(kind, align=1) for offset in offsets]
        for _ in range(half.bit_length()):
            pairs = (code.interleaved(lines[i::half]) for i in range(half))
            lines = [x.shuffle(range(i, i + _SQUARE)) for x in pairs for i in (0, _SQUARE)]
        for i, line in enumerate(lines):
            scratch.at((row + i) * tile.columns + column, element).store(line, align=1)


def _define_careful(module: ir.Module, variant: Variant, rows: RowFormat, width: int) -> None:
    """`careful(data, row, position, count)`, for parts that are neighbours in memory."""
    code = Code(module, "careful", VOID, POINTER, POINTER, I64, I64)
    data, row, position, count = code.arguments
    stored = ir.IntType(variant.dtype.stored_bits)
    zeros = code.constant(0, stored).splat(CHUNK)

    def load(first: Value, live: Value) -> Value:
        given = data.at(first, stored), code.constant(1, I32), live, zeros
        return code.call(f"llvm.masked.load.{zeros.spelled}.p0", zeros.raw.type, *given)

    with code.when(count > 0):
        careful = sums.Careful(code, variant.dtype, rows, width)
        careful.add_run(load, position, count)
        kernel.merge(row, careful.totals())
    code.ir.ret_void()


def _define_run(module: ir.Module, variant: Variant, name: str, width: int) -> None:
    """The same as `careful`, which it leaves only the two ends if the numbers are ordinary."""
    code = Code(module, name, VOID, POINTER, POINTER, I64, I64)
    data, row, position, count = code.arguments
    parts, stored = sums.block_parts(variant.dtype), ir.IntType(variant.dtype.stored_bits)
    first, end = (position + (parts - 1)) // parts, (position + count) // parts
    done = Variable(code.constant(0, I1))
    with code.when(end > first + _FEW_BLOCKS * CHUNK // parts):
        quick, keys = sums.Quick(code, variant.dtype, width), _Tabled(code, variant)
        for each in (x for _, own in quick.passes() for x in own):
            each.park()
        with code.count(first, end, _GROUP) as group:
            keys.fill(group)
            blocks, size = data.at(group * parts - position, stored), parts * stored.width // 8
            # One pass after the other, since AVX2 has too few registers for all the sums.
            for half, (add, own) in enumerate(quick.passes()):
                with ExitStack() as stack:
                    for each in own:
                        stack.enter_context(each.unparked())
                    with code.count(0, code.minimum(end - group, _GROUP)) as i:
                        _prefetch(blocks.at((i + half * _GROUP) * (size // 2) + _AHEAD))
                        add(blocks.at(i * size), i, keys, 1)
        ordinary, totals = quick.finish(end - first)
        with code.when(ordinary):
            kernel.merge(row, totals)
            tail = end * parts - position
            code.call("careful", VOID, data, row, position, first * parts - position)
            code.call("careful", VOID, data.at(tail, stored), row, end * parts, count - tail)
        done.set(ordinary)
    with code.when(~done.get()):
        code.call("careful", VOID, data, row, position, count)
    code.ir.ret_void()


def _prefetch(address: Value) -> None:
    hints = (address.code.constant(n, I32) for n in (0, 3, 1))  # for reading, to keep, of data
    address.code.call("llvm.prefetch.p0", VOID, address, *hints)


class _Tabled:
    """The keys and weights of a group of blocks, by their chunks' numbers within the group."""

    def __init__(self, code: Code, variant: Variant) -> None:
        parts = sums.block_parts(variant.dtype)
        self._code = code
        self._keys_per_block = parts * variant.dtype.stored_bits // (32 * CHUNK)
        self._weights_per_block = parts // CHUNK
        self._keys = code.stack(ir.VectorType(I64, _GROUP * self._keys_per_block))
        self._weights = [code.stack(ir.VectorType(F32, _GROUP * parts // CHUNK)) for _ in range(4)]

    def fill(self, first_block: Value) -> None:
        code = self._code

        def chunks(per_block: int) -> Value:
            return code.iota(_GROUP * per_block, I32) + (first_block * per_block).to(I32)

        self._keys.store(mixer.chunk_key(code, chunks(self._keys_per_block)))
        weights = mixer.weights(code, chunks(self._weights_per_block))
        for table, each in zip(self._weights, weights, strict=True):
            table.store(each)

    def key(self, chunk: Value) -> Value:
        return self._keys.load(I64, chunk)

    def weights(self, chunk: Value) -> list[Value]:
        return [table.load(F32, chunk) for table in self._weights]
