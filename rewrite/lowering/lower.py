"""Lowering the `hlosum.*` calls to a platform's native calls, or to plain StableHLO.

Calls that follow one another on the log are lowered together. An opaque call on a value that the
partitioner splits would force a gather, so such a value is measured piece by piece.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby

from jax.extend.mlir import ir

from hlosum.dialects.mlir import contract, meshes, propagation
from hlosum.dialects.mlir import module as mlir
from hlosum.dialects.mlir.builder import Tensor
from hlosum.formats import log, plan
from hlosum.formats.plan import Kernels
from hlosum.formats.sites import SiteTable
from hlosum.rewrite.lowering import native, portable, shards, stages

_THREADED = {"stablehlo.while", "stablehlo.case", "stablehlo.if", meshes.MANUAL}


def lower(module: ir.Module, table: SiteTable, kernels: Kernels | None) -> None:
    """Lower an instrumented module in place. Without `kernels`, the result is portable."""
    lowering = _Lowering(module, table, kernels)
    with module.context, ir.Location.name("hlosum"):
        lowering.block(mlir.body(mlir.entry(module)), sharded=mlir.partitions(module) > 1)
    used = lowering.native.used if lowering.native else ()
    contract.set_text(module, contract.LOWERED, kernels.platform if kernels else "portable")
    contract.set_text(module, contract.KERNELS, plan.spell(used))
    if lowering.stage:
        contract.set_text(module, contract.STAGED, "true")


class _Lowering:
    def __init__(self, module: ir.Module, table: SiteTable, kernels: Kernels | None) -> None:
        self._capacity, self._rows = table.capacity, table.rows
        self._measurer = portable.Measurer(module, table.rows)
        # Two of the largest values as float32, which the program needs room for anyway.
        patience = 8 * int(table.column("size").max(initial=0))
        self.native = native.Appender(kernels, patience) if kernels else None
        self.stage = stages.length(table) if kernels and kernels.platform == "cuda" else 0
        mesh = mlir.attribute(module.operation, contract.MESH)
        self._mesh = meshes.Mesh.parse(mesh) if mesh else None
        split = kernels and mlir.partitions(module) > 1
        self._layout = propagation.layout_of(module) if split else None

    def block(self, block: ir.Block, *, sharded: bool) -> None:
        direct = None if sharded else self.native
        if self.stage:
            stages.separate(block, self.stage)
        for run in list(self._runs(block, sys.maxsize if direct else log.BATCH, sharded)):
            sites = [mlir.attribute(op, contract.SITE) for op in run]
            values = [op.operands[1] if len(op.operands) > 1 else None for op in run]
            with ir.InsertionPoint(run[-1]):
                if direct:
                    sources = list(map(native.source_of, sites, values))
                    the_log = direct.append(run[0].operands[0], self._capacity, sources)
                else:
                    the_log = self._by_rows(run[0].operands[0], sites, values, sharded)
            run[-1].result.replace_all_uses_with(the_log)
            for op in reversed(run):
                op.erase()

    def _runs(self, block: ir.Block, longest: int, sharded: bool) -> Iterator[list[ir.Operation]]:
        run: list[ir.Operation] = []
        for op in mlir.operations(block):
            if contract.SITE in op.attributes:
                if run and (len(run) == longest or op.operands[0] != run[-1].result):
                    yield run
                    run = []
                run.append(op)
            elif op.name in _THREADED:
                for region in op.regions:
                    self.block(region.blocks[0], sharded=sharded and op.name != meshes.MANUAL)
        if run:
            yield run

    def _by_rows(
        self, the_log: ir.Value, sites: Sequence[int], values: Sequence[ir.Value], sharded: bool
    ) -> ir.Value:
        layout, rows = self._layout, []
        splits = layout.splits if layout else {}
        pairs = zip(sites, values, strict=True)
        for in_pieces, group in groupby(pairs, lambda pair: pair[0] in splits):
            if in_pieces and layout and self.native:
                rows.append(shards.rows(self.native, layout, *zip(*group, strict=True)))
            else:
                rows += [self._measurer.row(value, sharded=sharded) for _, value in group]
        append = partial(portable.append, capacity=self._capacity, rows=self._rows)
        mesh = self._mesh if sharded else None
        return meshes.on_each_log(
            mesh, Tensor(the_log), [portable.tagged(rows, sites)], append
        ).value
