"""The rows of values that the partitioner splits, with no element leaving its device.

Each device measures its own piece at the positions that it has in the whole, into a small log of
its own. The rows then merge by sums and maxima, a batch at a time.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from jax.extend.mlir import ir

from hlosum.dialects.mlir import builder, meshes
from hlosum.dialects.mlir.builder import Tensor
from hlosum.dialects.mlir.propagation import Layout, Splits
from hlosum.formats import dtypes, log, plan
from hlosum.formats.log import RowFormat
from hlosum.formats.plan import NativeCall, Read
from hlosum.rewrite.lowering import native


def rows(
    appender: native.Appender, layout: Layout, sites: Sequence[int], values: Sequence[ir.Value]
) -> Tensor:
    """The untagged rows of `values`, the same on every device."""
    mesh, sources, given, words = layout.mesh, [], [], appender.kernels.rows.words
    moves: dict[int, dict[str, int]] = {}
    for site, value in zip(sites, values, strict=True):
        splits = layout.splits.get(site, ())
        source = native.source_of(site, value, pieces := layout.pieces(splits))
        if source.buffer is not None:
            whole, buffer = value.type.shape, Tensor(source.buffer)
            moves[site] = _moves(layout, splits, whole)
            own = dict(zip(source.axes, splits, strict=True))
            sharding = mesh.sharding([own.get(axis, ()) for axis in range(len(buffer.shape))])
            given.append(
                (buffer, sharding, builder.tensor_type(source.piece(pieces), buffer.element))
            )
        sources.append(source)

    axes = list(layout.sizes) if any(moves.values()) else []
    one = builder.tensor_type([1], "i64")
    places = [(builder.iota([layout.sizes[a]], 0, "i64"), mesh.sharding([[a]]), one) for a in axes]

    def measure(*arguments: Tensor) -> Tensor:
        place, buffers = dict(zip(axes, arguments, strict=False)), iter(arguments[len(axes) :])

        def plan_of(call: NativeCall, reads: Sequence[Read]) -> Tensor:
            whole, starts = (
                builder.constant(call.plan, "i64"),
                np.add(plan.entries(call.plan), plan.START),
            )
            for axis in axes:
                shift = np.zeros(len(call.plan), np.int64)
                shift[starts] = [moves[r.site].get(axis, 0) if r.dtype else 0 for r in reads]
                if shift.any():
                    whole += builder.constant(shift, "i64") * place[axis].reshape()
            return whole

        local = [s if s.buffer is None else s._replace(buffer=next(buffers).value) for s in sources]
        empty = builder.constant(0, "ui32").broadcast((log.HEAD + len(sites), words), ())
        filled = Tensor(appender.append(empty.value, len(sites), local, plan_of))
        found = filled.slice((log.HEAD, 0), (len(sites), words))
        found = builder.where(builder.iota(found.shape, 1) == log.TAG, 0, found)
        for axis in axes:  # of the devices that hold one piece, the first counts
            copied = builder.constant([axis not in moves.get(site, ()) for site in sites], "i1")
            idle = copied & (place[axis] > 0).reshape()
            found = builder.where(idle.broadcast(found.shape, [0]), 0, found)
        return found.reshape(1, *found.shape)

    kind = builder.tensor_type((mesh.devices if axes else 1, len(sites), words), "ui32")
    result = kind, mesh.sharding([axes, (), ()])
    each = meshes.on_each_device(mesh, [*places, *given], result, measure)
    return _merged(each, appender.kernels.rows) if axes else each.reshape(len(sites), words)


def _moves(layout: Layout, splits: Splits, whole: Sequence[int]) -> dict[str, int]:
    """How far a piece's positions lie from those of its neighbour along each mesh axis."""
    moves = {}
    for axes, size, stride in zip(splits, whole, plan.row_major(whole), strict=True):
        for axis in axes:
            size //= layout.sizes[axis]
            moves[axis] = size * stride
    return moves


def _merged(each: Tensor, rows: RowFormat) -> Tensor:
    """`[devices, rows, words]` to `[rows, words]`. The partitioner makes an all-reduce a field."""
    devices, count, _ = each.shape
    pieces = {log.TAG: builder.constant(0, "ui32").broadcast((count, 1), ())}
    pieces[log.ASIDE] = pieces[log.TAG]
    for field in rows.fields:
        element, width = dtypes.BY_NAME[field.dtype].mlir, field.length * field.width
        words, split = (
            each.slice((0, 0, field.word), (devices, count, width)),
            (2,) * (field.width - 1),
        )
        shape = devices, count, field.length
        numbers = words.reshape(*shape, *split).bitcast(element, shape)
        (total,) = builder.reduce([numbers], ["maximum" if field.is_maximum else "add"], [0])
        pieces[field.word] = total.bitcast("ui32", (*total.shape, *split)).reshape(count, width)
    return builder.concatenate([pieces[word] for word in sorted(pieces)], 1)
