"""The parts of a native call that the CPU and CUDA share: the plan, the log, and probes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import add
from typing import NamedTuple

from llvmlite import ir

from hlosum.formats import log, plan
from hlosum.formats.log import Field, RowFormat
from hlosum.formats.plan import Action, Variant
from hlosum.gpu_runtime.llvm import I8, I32, I64, TYPES, Code, Value, Variable

Totals = dict[Field, Value]
"""A partial record: a vector for each field."""


class Tile(NamedTuple):
    """A rectangle of a view. Its columns are neighbours in position."""

    offset: Value
    position: Value
    rows: Value
    row_step: Value
    row_stride: Value
    columns: Value
    column_step: Value


def entry_at(words: Value, index: Value) -> Value:
    return words.at(words.load(I64, index + plan.DIRECTORY), I64)


def locate(code: Code, entry: Value, number: Value) -> Tile:
    """Tile `number` of a plan's entry."""
    rest, offset = Variable(number), Variable(number.like(0))
    position = Variable(entry.load(I64, plan.START))

    def advance(axis: Value | int) -> tuple[Value, Value, Value]:
        words = entry.at(plan.AXES, I64).at(axis * plan.AXIS_WORDS, I64)
        pieces, extent, size, step, stride = (words.load(I64, i) for i in range(plan.AXIS_WORDS))
        start = rest.get() % pieces * extent
        rest.set(rest.get() // pieces)
        offset.set(offset.get() + start * step)
        position.set(position.get() + start * stride)
        return code.minimum(size - start, extent), step, stride

    rows, (columns, column_step, _) = advance(0), advance(1)
    with code.count(2, entry.load(I64, plan.RANK)) as axis:
        advance(axis)
    return Tile(offset.get(), position.get(), *rows, columns, column_step)


def load_part(variant: Variant, data: Value, index: Value) -> Value:
    """Part number `index` of a buffer. If it is packed, the bits above it are its neighbours'."""
    if not variant.packed:
        return data.load(ir.IntType(variant.dtype.stored_bits), index)
    bit = index * variant.dtype.bits
    return data.load(I8, bit >> 3) >> (bit & 7).to(I8)


def vector_type(field: Field) -> ir.VectorType:
    return ir.VectorType(TYPES[field.dtype], field.length)


def combiner(code: Code, field: Field) -> Callable[[Value, Value], Value]:
    return code.maximum if field.is_maximum else add


def read_row(row: Value, fields: Sequence[Field]) -> Totals:
    return {each: row.at(each.word, I32).load(vector_type(each), align=4) for each in fields}


def merge(row: Value, totals: Totals) -> None:
    for (field, value), old in zip(totals.items(), read_row(row, [*totals]).values(), strict=True):
        row.at(field.word, I32).store(combiner(row.code, field)(old, value), align=4)


def merge_atomically(row: Value, field: Field, index: Value | int, number: Value) -> None:
    operation = "umax" if field.is_maximum else "fadd" if "float" in field.dtype else "add"
    row.at(field.word, I32).at(index, number.element).atomic(operation, number)


class Place(NamedTuple):
    """Where the row of one of a plan's entries goes."""

    row: Value
    fits: Value
    weight: Value
    """If it does not fit, its checksum times this goes into the header's digest."""


def place(the_log: Value, words: Value, index: Value, rows: RowFormat) -> Place:
    number = the_log.load(I32, log.CURSOR).to(I64) + words.load(I64, plan.FIRST_ROW) + index
    row = the_log.at((number + log.HEAD) * rows.words, I32)
    return Place(row, number < words.load(I64, plan.CAPACITY), number * 2 + 1)


def tag(where: Place, entry: Value) -> None:
    where.row.store(entry.load(I64, plan.TAG).to(I32), log.TAG)


def advance(the_log: Value, words: Value) -> None:
    """Move the cursor past the rows of this call, and of those since it last moved."""
    count = words.load(I64, plan.FIRST_ROW) + words.load(I64, plan.COUNT)
    moved = the_log.code.minimum(the_log.load(I32, log.CURSOR).to(I64) + count, log.CURSOR_MAX)
    the_log.store(moved.to(I32), log.CURSOR)


def probe(words: Value, data: Value, device: Value, the_log: Value, share: Sequence[Value]) -> None:
    """Carry out a `plan.Probe`. `share` is this thread's number and the number of threads."""
    code, trips = words.code, the_log.at(log.TRIPS, I32)
    action, where, what, wanted, depth = (words.load(I64, i) for i in range(5))
    with code.when(action == Action.RESET):
        trips.store(code.constant(0, I32), where)
    with code.when(action == Action.ADVANCE):
        trips.store(trips.load(I32, where) + 1, where)
    due = Variable((wanted == -1) | (wanted == device.load(I32).to(I64)))
    with code.count(0, depth) as i:
        due.set(due.get() & (trips.load(I32, i).to(I64) == words.load(I64, i + 5)))
    with code.when(due.get() & (action == Action.FLIP)):
        data.store(data.load(I8, where) ^ what.to(I8), where)
    with code.when(due.get() & (action == Action.COPY)), code.count(share[0], what, share[1]) as i:
        the_log.store(data.load(I8, i), where + i)
