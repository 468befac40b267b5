"""The calls of a platform's own kernel, for StableHLO values or for one device's pieces of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from jax.extend.mlir import ir

from hlosum.dialects.mlir import builder, contract
from hlosum.dialects.mlir import module as mlir
from hlosum.dialects.mlir.builder import Tensor
from hlosum.formats import plan
from hlosum.formats.plan import Batch, Kernels, NativeCall, Read
from hlosum.rewrite import elements
from hlosum.rewrite.batches import Batcher

_SHORT_ROW = 16
_REARRANGING = {
    "stablehlo.transpose": "permutation",
    "stablehlo.broadcast_in_dim": "broadcast_dimensions",
}


class Source(NamedTuple):
    """How to read a value, and from what."""

    read: Read
    buffer: ir.Value | None = None
    axes: Sequence[int] = ()
    """For each axis of the value, the buffer's, or -1."""

    def piece(self, pieces: Sequence[int]) -> list[int]:
        """The shape of the buffer behind one of so many pieces of the value."""
        assert self.buffer is not None
        cuts = dict(zip(self.axes, pieces, strict=True))
        return [size // cuts.get(axis, 1) for axis, size in enumerate(self.buffer.type.shape)]


def source_of(site: int, value: ir.Value | None, pieces: Sequence[int] = ()) -> Source:
    """XLA never stores most broadcasts and transposes, and a call on one would make it. They are
    read from their operand instead. `pieces` is how many each axis is cut into."""
    described = value is not None and builder.describe(value.type)
    if not described or 0 in described[0]:
        return Source(Read(site))
    whole, dtype = described
    pieces = pieces or [1] * len(whole)
    shape = [size // count for size, count in zip(whole, pieces, strict=True)]

    def reading(buffer: ir.Value, axes: Sequence[int]) -> Source:
        steps = [*plan.row_major(Source(Read(site), buffer, axes).piece(pieces)), 0]
        view = plan.view(shape, [steps[axis] for axis in axes], whole)
        return Source(Read(site, dtype, view), buffer, axes)

    source = reading(*_behind(value))
    if (
        source.buffer != value
        and source.read.view[-1].size < _SHORT_ROW
        and source.read.size > 4096
    ):
        source = reading(value, range(len(whole)))  # or most loads would be tails
    if dtype.bits < 8 and dtype.name != "bool":  # whether XLA packs it is not decided yet
        source = source._replace(buffer=elements.code_of(Tensor(source.buffer), 8).value)
    return source


def _behind(value: ir.Value) -> tuple[ir.Value, list[int]]:
    axes = list(range(value.type.rank))
    while (op := mlir.producer(value)) is not None and op.name in _REARRANGING:
        if not op.operands[0].type.has_static_shape:
            break
        listed, inner = list(op.attributes[_REARRANGING[op.name]]), op.operands[0].type.shape
        if op.name == "stablehlo.transpose":
            moved = dict(enumerate(listed))
        else:
            moved = {outer: axis for axis, outer in enumerate(listed) if inner[axis] > 1}
        value, axes = op.operands[0], [moved.get(axis, -1) for axis in axes]
    return value, axes


def constant_plan(call: NativeCall, reads: Sequence[Read]) -> Tensor:
    return builder.constant(call.plan, "i64")


class Appender:
    """Emits the calls, and keeps the numbers of the kernels that they need."""

    def __init__(self, kernels: Kernels, patience: int) -> None:
        """Values wait in memory for a call that they share, until they have `patience` bytes."""
        self.kernels, self.used = kernels, set[int]()
        self._patience = min(patience, kernels.cache_bytes)

    def append(
        self,
        the_log: ir.Value,
        capacity: int,
        sources: Sequence[Source],
        plan_of: Callable[[NativeCall, Sequence[Read]], Tensor] = constant_plan,
    ) -> ir.Value:
        """Read values between which there is no control flow."""

        def emit(batch: Batch, buffers: list[ir.Value]) -> None:
            nonlocal the_log
            call = self.kernels.append(batch, capacity)
            given = [plan_of(call, batch.reads).value, *buffers, the_log]
            the_log = contract.native(call, given, the_log.type, in_place=True)

        batcher = Batcher(self.kernels, emit)
        for i, (read, buffer, _) in enumerate(sources, 1):
            self.used.add(read.kernel)
            if apart := self.kernels.measure(read):
                row = builder.tensor_type([self.kernels.rows.words], "ui32")
                given = [plan_of(apart, [read]).value, buffer]
                buffer = contract.native(apart, given, row, in_place=False)
                read = Read(read.site, ready=True)
            batcher.add(read, buffer, last=i == len(sources))
            if batcher.held_bytes > self._patience:
                batcher.flush()
        return the_log
