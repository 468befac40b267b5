"""Keeping a GPU's compiler from fusing ops that are far apart in an observed program.

    %y = f(%x); ...; %z = g(%x)    ->    %y = f(%x); ...; %z = g(optimization_barrier(%x))

XLA makes one kernel of two ops that read the same value, even from the forward and the backward
pass. Values are logged in order, so all those between the two would then wait in memory. The
program is cut into stages, and a value from before the last stage is read through a barrier. The
value is observed, so it is in memory anyway, and neighbouring ops still fuse as they would have.
"""

from __future__ import annotations

import math

from jax.extend.mlir import ir

from hlosum.dialects.mlir import builder, contract
from hlosum.dialects.mlir import module as mlir
from hlosum.formats.sites import SiteTable

_TINY, _SMALL = 2**14, 2**20  # elements
_VIEWS = {"stablehlo.broadcast_in_dim", "stablehlo.reshape", "stablehlo.transpose"}


def length(table: SiteTable) -> int:
    """The elements in a stage, or 0 if the program is better off with no such fusion at all.

    It saves two launches in three, and holds a few more values at once. That pays only where a
    value is read in about the time that a launch takes.
    """
    sizes = table.column("size")
    if not len(sizes) or sizes.mean() > _SMALL:
        return 0
    return 8 * min(max(int(sizes.max()), _TINY), _SMALL)


def separate(block: ir.Block, elements: int) -> None:
    """A stage ends once it has observed so many `elements`."""
    stage = seen = 0
    latest: dict[ir.Value, tuple[int, ir.Value]] = {}
    """For an observed value: its newest alias, and the stage which that is from."""

    def near(value: ir.Value) -> ir.Value:
        maker = mlir.producer(value)
        if maker is not None and maker.name in _VIEWS:  # a barrier would make XLA store it
            if (source := near(maker.operands[0])) == maker.operands[0]:
                return value
            copy = maker.clone()
            copy.operands[0] = source
            return copy.result
        made, alias = latest.get(value, (stage, value))
        if made < stage - 1:
            alias = builder.emit("optimization_barrier", [alias], [alias.type]).result
            latest[value] = stage, alias
        return alias

    for op in mlir.operations(block):
        if contract.SITE not in op.attributes:
            if op.name not in _VIEWS and not op.name.endswith(".return"):
                with ir.InsertionPoint(op):
                    for i, operand in enumerate(list(op.operands)):
                        op.operands[i] = near(operand)
        elif len(op.operands) > 1 and (size := math.prod(op.operands[1].type.shape)) > 1:
            latest.setdefault(op.operands[1], (stage, op.operands[1]))
            if (seen := seen + size) >= elements:
                stage, seen = stage + 1, 0
