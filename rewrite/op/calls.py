"""The op level's emitter: taps each value from the side, and threads the log through the program.

    %y = stablehlo.tanh %x              %y = stablehlo.tanh %x
    return %y                     ->    %log1 = stablehlo.custom_call @hlosum.checksum(%log0, %y)
                                        return %y, %log1

Consumers keep reading the value itself, and no barrier is added unless `strict` asks for one:
barriers stop the fused multiply-adds that some bugs consist of.
"""

from __future__ import annotations

from collections.abc import Sequence

from jax.extend.mlir import ir

from hlosum.dialects.mlir import builder, contract, meshes
from hlosum.dialects.mlir import module as mlir
from hlosum.dialects.mlir.builder import Tensor
from hlosum.errors import InputError
from hlosum.formats import log, site_codec
from hlosum.formats.options import Options
from hlosum.formats.sites import SiteTable
from hlosum.rewrite import survey
from hlosum.rewrite.op import probes as op_probes
from hlosum.rewrite.op.sites import OpSurvey
from hlosum.rewrite.survey import Branches, Loop, Step, Tap


def instrument(module: ir.Module, options: Options, name: str) -> SiteTable:
    """Insert the `hlosum.*` calls into `module`, and embed the table that reads its log."""
    if contract.is_instrumented(module):
        raise InputError("the module is instrumented already: start from the original")
    fingerprint, function = mlir.fingerprint(module), mlir.entry(module)
    with module.context, ir.Location.name("hlosum"):
        found = OpSurvey(module, options)
        found.survey.check_points(mlir.partitions(module))
        stored = {p.site: op_probes.stored(p.site, found.survey) for p in options.capture}
        table = found.survey.table(
            found.steps, stored, options.capacity,
            name=name, results=found.results, fingerprint=fingerprint,
        )  # fmt: skip
        text, block = site_codec.to_text(table), mlir.body(function)
        mesh = found.mesh if mlir.partitions(module) > 1 else None
        if any(site.skip == survey.UNINITIALISED for site in table.sites):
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


class _Emitter:
    def __init__(
        self, module: ir.Module, table: SiteTable, found: OpSurvey, mesh: meshes.Mesh | None
    ) -> None:
        self._module, self._table, self._survey, self._mesh = module, table, found.survey, mesh
        self._options = found.survey.options
        self._counted = {i for p in found.survey.points for i in found.survey.loops_around(p.site)}
        self._trips: list[ir.Value] = []

    def block(
        self,
        block: ir.Block,
        steps: Sequence[Step],
        the_log: ir.Value,
        last: ir.Operation | None = None,
    ) -> ir.Value:
        """Emit a block's steps, and return the log as they leave it."""
        replaced, previous = [], last
        here = ir.InsertionPoint.after(last) if last else ir.InsertionPoint.at_block_begin(block)
        for step in steps:
            if isinstance(step, Tap):
                if step.after is not None and step.after is not previous:
                    previous, here = step.after, ir.InsertionPoint.after(step.after)
                with here:
                    the_log = self._tap(step, the_log)
            else:
                with ir.InsertionPoint(step.op):
                    rebuild = self._loop if isinstance(step, Loop) else self._branches
                    new, the_log = rebuild(step, the_log)  # type: ignore[arg-type]
                replaced.append((step.op, new))
        for old, new in replaced:  # only now, since the steps name the old ops' results
            for result, replacement in zip(old.results, new.results, strict=False):
                result.replace_all_uses_with(replacement)
            old.erase()
        return the_log

    def _tap(self, tap: Tap, the_log: ir.Value) -> ir.Value:
        value, fault = tap.value, self._options.fault
        if self._options.strict:
            value = op_probes.reroute(value, lambda x: x.apply("optimization_barrier"))
        if not (self._survey.points or self._options.crop):
            return contract.observe(the_log, tap.site, value)
        site = self._table.sites[tap.site]
        if fault and fault.site == tap.site:
            value = op_probes.reroute(value, lambda x: op_probes.flip(x, fault, site, self._trips))
        if tuple(value.type.shape) != site.shape:
            value = Tensor(value).slice([0] * len(site.shape), site.shape).value
        for point, capture in zip(self._options.capture, self._table.captures, strict=True):
            if point.site == tap.site:
                mesh = None if site.per_device else self._mesh
                due = op_probes.due(point, site, self._trips)
                the_log = op_probes.capture(
                    mesh, Tensor(the_log), Tensor(value), due, capture
                ).value
        return contract.observe(the_log, tap.site, value)

    def _loop(self, loop: Loop, the_log: ir.Value) -> tuple[ir.Operation, ir.Value]:
        """A condition cannot return the log, so it runs before the loop and after each trip.

        The loop then only reads the answer. A counted loop keeps its own condition instead, which
        is pure and cheap, and lets XLA see the trip count.
        """
        old, size, counted = loop.op, len(loop.op.operands), loop.enter in self._counted
        own = [contract.observe(the_log, loop.enter)]
        own += [builder.constant(0, "i32").value] if counted else []
        kept = None if loop.trips is None else _copy_condition(old)
        condition, body = mlir.body(old, 0), mlir.body(old, 1)
        for block, steps in ((condition, loop.condition), (body, loop.body)):
            added = [block.add_argument(value.type, old.location) for value in own]
            self._trips += added[1:]
            added[0] = self.block(block, steps, added[0])
            end, fault = mlir.terminator(block), self._options.fault
            mlir.set_operands(end, [*end.operands, *added])
            if block is body and fault and self._table.sites[fault.site].loop == loop.enter:
                op_probes.spare_other_trips(body, fault, self._trips)
            del self._trips[len(self._trips) - counted :]
        template = _holder(condition)

        def tested(state: list[ir.Value], before: ir.Operation) -> list[ir.Value]:
            copy = template.clone(ip=False).operation
            list(mlir.splice(mlir.body(copy), state, before))
            answer, *mine = mlir.terminator(mlir.body(copy)).operands
            copy.erase()
            return [*state[:size], *mine, *(_as_number(answer, before) if kept is None else [])]

        end = mlir.terminator(body)
        state = list(end.operands)
        with ir.InsertionPoint(end):
            state[size] = contract.observe(state[size], loop.next)
            state[size + 1 :] = [(Tensor(trip) + 1).value for trip in state[size + 1 :]]
        mlir.set_operands(end, tested(state, end))
        new = _rebuilt(old, tested([*old.operands, *own], old), [])
        template.erase()
        kinds = [value.type for value in new.operands]
        body.append_to(new.regions[1])
        if kept is None:
            body.add_argument(kinds[-1], old.location)
            kept = new.regions[0].blocks.append(*kinds)
            with ir.InsertionPoint(kept):
                builder.emit("return", [(Tensor(kept.arguments[len(kinds) - 1]) > 0).value], [])
        else:
            kept.append_to(new.regions[0])
            for kind in kinds[size:]:
                kept.add_argument(kind, old.location)
        return new, new.results[size]

    def _branches(self, step: Branches, the_log: ir.Value) -> tuple[ir.Operation, ir.Value]:
        old = step.op
        mesh = meshes.mesh_of(old, self._module) if old.name == meshes.MANUAL else None
        outer_trips = self._trips
        operands = [*old.operands, *([the_log, *outer_trips] if mesh else [])]
        new = _rebuilt(old, operands, [*(result.type for result in old.results), the_log.type])
        for i, steps in enumerate(step.arms):
            block, inner = mlir.body(old, i), the_log
            if mesh:  # its block sees nothing from outside
                inner = block.add_argument(meshes.local_type(the_log, mesh), old.location)
                self._trips = [block.add_argument(t.type, old.location) for t in outer_trips]
            inner = self.block(block, steps, inner)
            end = mlir.terminator(block)
            mlir.set_operands(end, [*end.operands, inner])
            block.append_to(new.regions[i])
        if mesh:
            self._trips, scalars = outer_trips, [mesh.sharding([])] * len(outer_trips)
            meshes.extend_shardings(new, "in_shardings", mesh.log_sharding, *scalars)
            meshes.extend_shardings(new, "out_shardings", mesh.log_sharding)
        return new, new.results[len(old.results)]


def _as_number(answer: ir.Value, before: ir.Operation) -> list[ir.Value]:
    """So that the loop's condition has a kernel. In a CUDA graph, jax 0.11 ends a loop whose
    condition has none too early."""
    with ir.InsertionPoint(before):
        return [Tensor(answer).convert("i32").value]


def _rebuilt(old: ir.Operation, operands: list[ir.Value], results: list[ir.Type]) -> ir.Operation:
    """An empty op like `old`. Shardings given result by result are dropped: they are hints."""
    attributes = {k: v for k, v in mlir.attributes(old).items() if not k.endswith(".sharding")}
    results = results or [value.type for value in operands]
    regions = len(old.regions)
    return ir.Operation.create(old.name, results, operands, attributes, None, regions, old.location)


def _holder(block: ir.Block) -> ir.Operation:
    """Move a block into an op of its own, since only ops can be cloned."""
    holder = ir.Operation.create("stablehlo.case", regions=1, ip=False)
    block.append_to(holder.regions[0])
    return holder


def _copy_condition(loop: ir.Operation) -> ir.Block:
    holder = _holder(mlir.body(loop, 0))
    copy = holder.clone(ip=False).operation
    mlir.body(holder).append_to(loop.regions[0])
    return mlir.body(copy)
