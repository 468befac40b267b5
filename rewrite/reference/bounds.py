"""Which reads and writes of a gather, a scatter or a dynamic slice are out of bounds."""

from __future__ import annotations

import math
from collections.abc import Sequence

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlosum.dialects.mlir import builder
from hlosum.dialects.mlir.builder import Tensor
from hlosum.rewrite.reference import intent, roles
from hlosum.rewrite.reference.listing import Listing

_PADDING = -1
"""JAX counts a negative index from the end, so a scatter sees this one only if it is meant to."""


def checked_sites(listing: Listing) -> list[int]:
    """The ops that could leave their bounds without having been asked to."""
    return [
        site
        for site, op in listing.ops.items()
        if roles.indices_of(op)
        and listing.sites[site].result == 0
        and listing.sites[site].size
        and all(math.prod(operand.type.shape) for operand in op.operands)
        and not intent.goes_out_of_bounds(listing, site)
    ]


class Bounds:
    """An op's start indices in int64, beside the last start that each may have."""

    def __init__(self, listing: Listing, site: int) -> None:
        op = listing.ops[site]
        given = [Tensor(op.operands[number]) for number in roles.indices_of(op)]
        self.clamped = op.name != "stablehlo.scatter"
        """False where what lies outside is dropped."""
        if op.name == "stablehlo.gather":
            numbers = stablehlo.GatherDimensionNumbers(op.attributes["dimension_numbers"])
            axes, window = numbers.start_index_map, list(op.attributes["slice_sizes"])
            self.starts, self.axis = given[0].convert("i64"), numbers.index_vector_dim
            self._windows = list(numbers.offset_dims)
        elif op.name == "stablehlo.scatter":
            numbers = stablehlo.ScatterDimensionNumbers(op.attributes["scatter_dimension_numbers"])
            axes, window = numbers.scattered_dims_to_operand_dims, _scatter_window(op, numbers)
            clamp = listing.ops.get(listing.sites[site].operands[roles.indices_of(op)[0]])
            if clamp is not None and clamp.name == "stablehlo.clamp" and _together(clamp, op):
                given, self.clamped = [Tensor(clamp.operands[1])], True
            self.starts, self.axis = given[0].convert("i64"), numbers.index_vector_dim
        else:
            piece = op.result if op.name == "stablehlo.dynamic_slice" else op.operands[1]
            axes, window = range(len(given)), piece.type.shape
            self.starts = builder.concatenate([each.convert("i64").reshape(1) for each in given])
            self.axis, self._windows = 0, list(range(len(given)))
        sizes = op.operands[0].type.shape
        self.last = self._per_index([sizes[axis] - window[axis] for axis in axes])
        self.sizes = self._per_index([sizes[axis] for axis in axes])
        self.outside = (self.starts < (0 if self.clamped else _PADDING)) | (self.starts > self.last)

    def _per_index(self, numbers: Sequence[int]) -> Tensor:
        if self.axis == len(self.starts.shape):
            return self.starts.like(numbers[0])
        return builder.constant(numbers, "i64").broadcast(self.starts.shape, [self.axis])

    @property
    def windows_outside(self) -> Tensor:
        """For each window, whether any of its start indices is."""
        axes = [self.axis] if self.axis < len(self.starts.shape) else []
        return builder.reduce([self.outside], ["or"], axes)[0]

    def elements_outside(self, shape: Sequence[int]) -> Tensor:
        """The same, for each element of what was read or is written."""
        axes = [axis for axis in range(len(shape)) if axis not in self._windows]
        return self.windows_outside.broadcast(shape, axes)

    @property
    def nearest(self) -> Tensor:
        inside = self.starts.like(0).apply("clamp", self.starts, self.last)
        return builder.where(self.outside, inside, self.starts)


def _together(first: ir.Operation, second: ir.Operation) -> bool:
    """Whether JAX made both for one primitive, as it does for a dynamic update under `vmap`."""
    place = intent.innermost(first.location)
    return bool(place[0]) and place == intent.innermost(second.location)


def _scatter_window(op: ir.Operation, numbers: stablehlo.ScatterDimensionNumbers) -> list[int]:
    updates = op.operands[len(op.operands) - 1].type.shape
    sizes = iter([updates[axis] for axis in numbers.update_window_dims])
    single = {*numbers.inserted_window_dims, *numbers.input_batching_dims}
    return [1 if axis in single else next(sizes) for axis in range(op.operands[0].type.rank)]
