"""Carrying one more value, such as the log, through a program's loops and branches."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence

from jax.extend.mlir import ir

from hlosum.dialects.mlir import builder, meshes
from hlosum.dialects.mlir import module as mlir
from hlosum.dialects.mlir.builder import Tensor
from hlosum.rewrite.survey import Branches, Loop, Step, Tap


class Threader(ABC):
    """A subclass says what happens to the value at each tap. `counted` loops get a counter."""

    def __init__(self, module: ir.Module, counted: Collection[int]) -> None:
        self._module, self._counted = module, counted
        self.trips: list[ir.Value] = []
        """The counters of the loops around the current tap, outermost first."""

    def block(
        self,
        block: ir.Block,
        steps: Sequence[Step],
        carried: ir.Value,
        last: ir.Operation | None = None,
    ) -> ir.Value:
        """Emit a block's steps, and return the value as they leave it."""
        replaced, previous = [], last
        here = ir.InsertionPoint.after(last) if last else ir.InsertionPoint.at_block_begin(block)
        for step in steps:
            if isinstance(step, Tap):
                if step.after is not None and step.after is not previous:
                    previous, here = step.after, ir.InsertionPoint.after(step.after)
                with here:
                    carried = self._tap(step, carried)
            else:
                with ir.InsertionPoint(step.op):
                    rebuild = self._loop if isinstance(step, Loop) else self._branches
                    new, carried = rebuild(step, carried)  # type: ignore[arg-type]
                replaced.append((step.op, new))
        for old, new in replaced:  # only now, since the steps name the old ops' results
            for result, replacement in zip(old.results, new.results, strict=False):
                result.replace_all_uses_with(replacement)
            old.erase()
        return carried

    @abstractmethod
    def _tap(self, tap: Tap, carried: ir.Value) -> ir.Value: ...

    def _mark(self, site: int, carried: ir.Value) -> ir.Value:
        """A loop starts, or a trip ends."""
        return carried

    def _body_done(self, loop: Loop, body: ir.Block) -> None:  # noqa: B027
        """The body has its steps, and its counter is still among `trips`."""

    def _loop(self, loop: Loop, carried: ir.Value) -> tuple[ir.Operation, ir.Value]:
        """A condition cannot return the value, so it runs before the loop and after each trip.

        The loop then only reads the answer. A counted loop keeps its own condition instead, which
        is pure and cheap, and lets XLA see the trip count.
        """
        old, size, counted = loop.op, len(loop.op.operands), loop.enter in self._counted
        own = [self._mark(loop.enter, carried)]
        own += [builder.constant(0, "i32").value] if counted else []
        kept = None if loop.trips is None else _copy_condition(old)
        condition, body = mlir.body(old, 0), mlir.body(old, 1)
        for block, steps in ((condition, loop.condition), (body, loop.body)):
            added = [block.add_argument(value.type, old.location) for value in own]
            self.trips += added[1:]
            added[0] = self.block(block, steps, added[0])
            end = mlir.terminator(block)
            mlir.set_operands(end, [*end.operands, *added])
            if block is body:
                self._body_done(loop, body)
            del self.trips[len(self.trips) - counted :]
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
            state[size] = self._mark(loop.next, state[size])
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

    def _branches(self, step: Branches, carried: ir.Value) -> tuple[ir.Operation, ir.Value]:
        old = step.op
        mesh = meshes.mesh_of(old, self._module) if old.name == meshes.MANUAL else None
        outer_trips = self.trips
        operands = [*old.operands, *([carried, *outer_trips] if mesh else [])]
        new = _rebuilt(old, operands, [*(result.type for result in old.results), carried.type])
        for i, steps in enumerate(step.arms):
            block, inner = mlir.body(old, i), carried
            if mesh:  # its block sees nothing from outside
                inner = block.add_argument(meshes.local_type(carried, mesh), old.location)
                self.trips = [block.add_argument(t.type, old.location) for t in outer_trips]
            inner = self.block(block, steps, inner)
            end = mlir.terminator(block)
            mlir.set_operands(end, [*end.operands, inner])
            block.append_to(new.regions[i])
        if mesh:
            self.trips, scalars = outer_trips, [mesh.sharding([])] * len(outer_trips)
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
