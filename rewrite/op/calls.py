"""The op level's emitter: taps each value from the side, and threads the log through the program.

    %y = stablehlo.tanh %x              %y = stablehlo.tanh %x
    return %y                     ->    %log1 = stablehlo.custom_call @hlosum.checksum(%log0, %y)
                                        return %y, %log1

Consumers keep reading the value itself, and no barrier is added unless `strict` asks for one:
barriers stop the fused multiply-adds that some bugs consist of.
"""

from __future__ import annotations

from jax.extend.mlir import ir

from hlosum.dialects.mlir import builder, contract, meshes
from hlosum.dialects.mlir import module as mlir
from hlosum.dialects.mlir.builder import Tensor
from hlosum.errors import InputError
from hlosum.formats import log, site_codec
from hlosum.formats.options import Options
from hlosum.formats.sites import SiteTable, Skip
from hlosum.rewrite.op import probes
from hlosum.rewrite.op.sites import OpSurvey
from hlosum.rewrite.op.threading import Threader
from hlosum.rewrite.survey import Loop, Tap


def instrument(module: ir.Module, options: Options, name: str) -> SiteTable:
    """Insert the `hlosum.*` calls into `module`, and embed the table that reads its log."""
    if contract.is_instrumented(module):
        raise InputError("the module is instrumented already: start from the original")
    fingerprint, function = mlir.fingerprint(module), mlir.entry(module)
    with module.context, ir.Location.name("hlosum"):
        found = OpSurvey(module, options)
        found.survey.check_points(mlir.partitions(module))
        stored = {p.site: probes.stored(p.site, found.survey) for p in options.capture}
        table = found.survey.table(
            found.steps, stored, options.capacity,
            name=name, results=found.results, fingerprint=fingerprint,
        )  # fmt: skip
        text, block = site_codec.to_text(table), mlir.body(function)
        mesh = found.mesh if mlir.partitions(module) > 1 else None
        if any(site.skip == Skip.UNINITIALISED for site in table.sites):
            _zero_allocations(function)
        with ir.InsertionPoint.at_block_begin(block):
            empty = _empty_log(table, contract.stamp(text), mesh)
        emitter = _Emitter(module, table, found, mesh)
        the_log = emitter.block(block, found.steps, empty.value, mlir.producer(empty.value))
        contract.add_result(function, the_log, mesh and mesh.log_sharding)
        contract.set_text(module, contract.TABLE, text)
        if mesh:
            contract.set_text(module, contract.MESH, mesh.spelled())
    mlir.run_passes(module, "symbol-dce")
    return table


def _empty_log(table: SiteTable, stamp: int, mesh: meshes.Mesh | None) -> Tensor:
    rows = table.log_rows * (mesh.devices if mesh else 1)
    zeros = builder.constant(0, "ui32").broadcast((rows, table.rows.words), ())
    return meshes.on_each_log(
        mesh,
        zeros,
        [],
        lambda each: each.update(builder.constant([[stamp]], "ui32"), (0, log.STAMP)),
    )


def _zero_allocations(function: ir.Operation) -> None:
    """What is left of uninitialised memory in a later value would look like non-determinism."""
    for op in mlir.walk(function):
        if mlir.call_target(op) == "AllocateBuffer":
            with ir.InsertionPoint.after(op):
                value = Tensor(op.result)
                zeros = value.like(builder.constant(0, "ui32").convert(value.element))
            op.result.replace_all_uses_with(zeros.value)


class _Emitter(Threader):
    def __init__(
        self, module: ir.Module, table: SiteTable, found: OpSurvey, mesh: meshes.Mesh | None
    ) -> None:
        self._table, self._survey, self._mesh = table, found.survey, mesh
        self._options, points = found.survey.options, found.survey.points
        super().__init__(module, {i for p in points for i in found.survey.loops_around(p.site)})

    def _tap(self, tap: Tap, the_log: ir.Value) -> ir.Value:
        value, fault = tap.value, self._options.fault
        if self._options.strict:
            value = probes.reroute(value, lambda x: x.apply("optimization_barrier"))
        if not (self._survey.points or self._options.crop):
            return contract.observe(the_log, tap.site, value)
        site = self._table.sites[tap.site]
        if fault and fault.site == tap.site:
            value = probes.reroute(value, lambda x: probes.flip(x, fault, site, self.trips))
        if tuple(value.type.shape) != site.shape:
            value = Tensor(value).slice([0] * len(site.shape), site.shape).value
        for point, capture in zip(self._options.capture, self._table.captures, strict=True):
            if point.site == tap.site:
                mesh = None if site.per_device else self._mesh
                due = probes.due(point, site, self.trips)
                the_log = probes.capture(mesh, Tensor(the_log), Tensor(value), due, capture).value
        return contract.observe(the_log, tap.site, value)

    def _mark(self, site: int, carried: ir.Value) -> ir.Value:
        return contract.observe(carried, site)

    def _body_done(self, loop: Loop, body: ir.Block) -> None:
        if (fault := self._options.fault) and self._table.sites[fault.site].loop == loop.enter:
            probes.spare_other_trips(body, fault, self.trips)
