"""The kernel level's emitter: schedules a native call straight after each kernel.

Only buffer assignment is still to come, and every call aliases the log in place. So the log is
one buffer wherever it is reached from, and a loop's condition, a branch or a callee only needs to
be handed it, not to hand it back.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from hlosum.dialects import hlo
from hlosum.errors import CompileError, InputError
from hlosum.formats import dtypes, plan
from hlosum.formats.options import Fault, Point
from hlosum.formats.plan import Action, Batch, Kernels, NativeCall, Probe, Read
from hlosum.formats.sites import ARGUMENT, Capture, SiteTable
from hlosum.rewrite.batches import Batcher
from hlosum.rewrite.kernel import windows
from hlosum.rewrite.kernel.patience import Patience
from hlosum.rewrite.kernel.sites import Buffer, log_parameter
from hlosum.rewrite.survey import Branches, Loop, Step, Survey, Tap

_TYPED_FFI = 4


def stored(tap: Tap) -> Capture:
    """A capture is the buffer's own bytes."""
    shape = tap.value.shape
    bits = shape.layout.element_size_in_bits or dtypes.BY_HLO[shape.element_type].stored_bits
    return Capture(tap.site, 0, bits, tuple(shape.layout.minor_to_major))


class Emitter:
    def __init__(
        self, module: hlo.Module, table: SiteTable, found: Survey, kernels: Kernels
    ) -> None:
        self.module, self.table, self.survey, self.kernels = module, table, found, kernels
        self.counted = {i for point in found.points for i in found.loops_around(point.site)}
        self.used: set[int] = set()

    def emit(self, steps: Sequence[Step]) -> hlo.Instruction:
        """Returns the parameter that brings the log."""
        for op in list(self.module.scheduled()):
            if op.custom_call_target == "AllocateBuffer" and not hlo.on_host(op.shape):
                self._zero(op)  # or what is left of it in a later value would look like a fault
        entry, start = self.module.entry, log_parameter(self.module)
        if entry.root is not start and entry.source(entry.root, -1) is not start:
            raise CompileError("XLA did more with the log than hand it on: use level 'op'")
        root = entry.root
        sequence = _Sequence(self, entry, start)
        entry.order = [op for op in entry.order if op is not root or op is start]
        end = sequence.run(steps)
        if root is start:
            entry.proto.root_id = end.id
        else:
            root.operand_ids[-1] = end.id
            entry.order.append(root)
        self.module.seal(entry)
        return start

    def _zero(self, op: hlo.Instruction) -> None:
        """Turn a custom call with no operands into a kernel that writes zeros."""
        kept = {"name": op.name, "id": op.id, "shape": op.shape, "opcode": "fusion"}
        after = {"control_predecessor_ids": op.control_predecessor_ids}
        op.CopyFrom(hlo.PB.Instruction(**kept, **after, **self._zeros(op.shape)))

    def _zeros(self, shape: hlo.Shape) -> dict[str, Any]:
        fused, word = self.module.add_fused_computation(), hlo.array_shape(hlo.U32, ())
        zero = fused.add("constant", word, literal=hlo.PB.Literal(shape=word, u32s=[0]))
        zero = fused.add("convert", hlo.array_shape(shape.element_type, ()), [zero])
        fused.add("broadcast", shape, [zero])
        return self.module.finish_fusion(fused)


class _Sequence:
    """Rewrites one computation's schedule."""

    def __init__(
        self, emitter: Emitter, computation: hlo.Computation, log: hlo.Instruction
    ) -> None:
        self._emitter, self._module, self._kernels = emitter, emitter.module, emitter.kernels
        self._computation, self._log = computation, log
        self._patience = Patience(self._module, computation)
        self._batcher = Batcher(self._kernels, self._append)

    def run(self, steps: Sequence[Step], then: Loop | None = None) -> hlo.Instruction:
        """Emit `steps`, and for a loop's body its marker. Returns the log as they leave it."""
        before: dict[int, list[Tap]] = defaultdict(list)
        after: dict[int, list[Tap]] = defaultdict(list)
        nested: dict[int, Step] = {}
        self._last = {
            step.site
            for step, following in zip(steps, [*steps[1:], then], strict=False)
            if isinstance(step, Tap) and not isinstance(following, Tap | Loop)
        }
        """The taps after which the cursor moves. Before a loop or another trip, its marker does."""
        for step in steps:
            if isinstance(step, Tap):
                (before if step.value.before else after)[step.after.id].append(step)
            else:
                nested[step.op.id] = step
        computation = self._computation
        first = {op.id: op for op in (*computation.parameters, self._log)}
        original = [op for op in computation.order if op.id not in first]
        computation.order = list(first.values())
        for parameter in computation.parameters:
            for tap in after.get(parameter.id, ()):
                self._tap(tap)
        for op in original:
            for tap in before.get(op.id, ()):
                self._tap(tap)
            if op.opcode not in hlo.FREE and self._is_due(op):
                self._batcher.flush()
            if isinstance(inner := nested.get(op.id), Loop):
                self._loop(inner)
            elif isinstance(inner, Branches):
                self._branches(inner)
            else:
                computation.order.append(op)
            for tap in after.get(op.id, ()):
                self._tap(tap)
        if then:
            self._mark(then, Action.ADVANCE)
        return self._log

    def _is_due(self, op: hlo.Instruction) -> bool:
        full = self._batcher.held_bytes > self._kernels.cache_bytes
        return full or self._emitter.survey.options.reread or self._patience.ends_before(op)

    def _tap(self, tap: Tap) -> None:
        buffer: Buffer = tap.value
        if buffer.shape.element_type == hlo.TUPLE:  # a loop's one array, which the log has joined
            buffer = buffer._replace(path=(0,), shape=buffer.shape.tuple_shapes[0])
            tap = tap._replace(value=buffer)
        options, table = self._emitter.survey.options, self._emitter.table
        value, shape = buffer.instruction, buffer.shape
        for index in buffer.path:
            value = self._computation.member(value, index)
        if options.fault and options.fault.site == tap.site:
            self._probe(self._flip(options.fault, tap), value)
        if buffer.window:
            value = windows.read(self._module, self._computation, value, buffer.window)
        dtype, bits = dtypes.BY_HLO[shape.element_type], stored(tap).stored_bits
        for point, capture in zip(options.capture, table.captures, strict=True):
            if point.site == tap.site:
                size = -(-hlo.size(shape) * dtype.parts * bits // 8)
                self._probe(_probe_at(point, Action.COPY, 4 * capture.word, size), value)
        last = tap.site in self._last
        if hlo.size(shape):
            steps = plan.layout_steps(shape.dimensions, shape.layout.minor_to_major)
            read = Read(tap.site, dtype, plan.view(shape.dimensions, steps), bits < 8)
            self._batcher.add(read, value, last=last)
        else:
            self._batcher.add(Read(tap.site), None, last=last)
        if self._batcher.held_bytes and not (options.reread or buffer.window):
            self._patience.hold(buffer.instruction, buffer.path)

    def _flip(self, fault: Fault, tap: Tap) -> Probe:
        shape, site = tap.value.shape, self._emitter.table.sites[tap.site]
        if site.origin.op == ARGUMENT or site.kind > 0 or tap.value.window:
            raise InputError(
                f"site {tap.site} is the caller's own buffer, or not all of a kernel's result: "
                "at kernel level, choose another"
            )
        steps = plan.layout_steps(shape.dimensions, shape.layout.minor_to_major)
        element = int(np.dot(np.unravel_index(fault.element, site.shape), steps))
        width = stored(tap).stored_bits * dtypes.BY_NAME[site.dtype].parts
        byte, bit = divmod(element * width + fault.bit, 8)
        return _probe_at(fault, Action.FLIP, byte, 1 << bit)

    def _append(self, batch: Batch, buffers: list[hlo.Instruction]) -> None:
        self._emitter.used.update(read.kernel for read in batch.reads)
        self._log = self._call(self._kernels.append(batch, self._emitter.table.capacity), buffers)
        self._patience.release()

    def _mark(self, loop: Loop, action: Action) -> None:
        self._batcher.add(
            Read(loop.enter if action == Action.RESET else loop.next), None, last=True
        )
        if loop.enter in self._emitter.counted:
            depth = len(self._emitter.survey.loops_around(loop.enter))
            self._probe(Probe(action, depth), self._constant([0]))

    def _probe(self, probe: Probe, value: hlo.Instruction) -> None:
        self._batcher.flush()
        device = self._computation.add("partition-id", hlo.array_shape(hlo.U32, ()))
        call = self._kernels.probe(probe)
        self._log = self._call(call, [value, device], changes=probe.action == Action.FLIP)

    def _constant(self, words: Sequence[int]) -> hlo.Instruction:
        shape = hlo.array_shape(hlo.S64, [len(words)])
        return self._computation.add(
            "constant", shape, literal=hlo.PB.Literal(shape=shape, s64s=words)
        )

    def _call(
        self, call: NativeCall, buffers: Sequence[hlo.Instruction], *, changes: bool = False
    ) -> hlo.Instruction:
        """With `changes`, the first buffer is written in place too, so later readers wait."""
        words = self._constant(call.plan)
        operands = [words, *buffers, *[words] * (call.buffers - len(buffers)), self._log]
        shape, aliases = self._log.shape, [{"operand_index": len(operands) - 1}]
        if changes:
            shape = hlo.tuple_shape([buffers[0].shape, shape])
            pairs = enumerate((1, len(operands) - 1))
            aliases = [{"output_shape_index": [i], "operand_index": at} for i, at in pairs]  # type: ignore[dict-item]
        made = self._computation.add(
            "custom-call", shape, operands, aliases=aliases, custom_call_target=call.target,
            backend_config=call.config.encode(), custom_call_api_version=_TYPED_FFI,
            custom_call_has_side_effect=True,
        )  # fmt: skip
        return self._computation.member(made, 1) if changes else made

    def _loop(self, loop: Loop) -> None:
        op, computation = loop.op, self._computation
        self._mark(loop, Action.RESET)
        body, condition = self._module.called(op)
        self._enter(condition, loop.condition)
        self._enter(body, loop.body, loop)
        op.operand_ids[0] = _with_log(computation, computation.operands(op)[0], self._log).id
        computation.order.append(op)
        self._log = _widen(computation, op, self._log.shape)

    def _branches(self, step: Branches) -> None:
        op, computation = step.op, self._computation
        for i, (called, steps) in enumerate(zip(self._module.called(op), step.arms, strict=True)):
            if op.opcode == "call":
                inner = called.add(
                    "parameter", self._log.shape, parameter_number=len(op.operand_ids)
                )
                op.operand_ids.append(self._log.id)
                _Sequence(self._emitter, called, inner).run(steps)
                self._module.seal(called)
            elif steps:
                self._enter(called, steps)
                argument = computation.operands(op)[i + 1]
                op.operand_ids[i + 1] = _with_log(computation, argument, self._log).id
        computation.order.append(op)

    def _enter(
        self, called: hlo.Computation, steps: Sequence[Step], body_of: Loop | None = None
    ) -> None:
        """Instrument a computation whose one parameter is to bring the log."""
        (parameter,) = called.parameters
        rest, called.order = [op for op in called.order if op is not parameter], [parameter]
        inner = _widen(called, parameter, self._log.shape)
        called.order += rest
        inner = _Sequence(self._emitter, called, inner).run(steps, body_of)
        if body_of:
            old = called.root
            called.proto.root_id = _with_log(called, old, inner).id
        self._module.seal(called)


def _probe_at(point: Point, action: Action, where: int, what: int) -> Probe:
    return Probe(action, where, what, -1 if point.device is None else point.device, point.iteration)


def _members(shape: hlo.Shape) -> Sequence[hlo.Shape]:
    return shape.tuple_shapes if shape.element_type == hlo.TUPLE else [shape]


def _with_log(
    computation: hlo.Computation, value: hlo.Instruction, log: hlo.Instruction
) -> hlo.Instruction:
    """The members of `value`, then the log. They keep their indices, which XLA has noted."""
    if value.opcode == "tuple":
        members = computation.operands(value)
    elif value.shape.element_type == hlo.TUPLE:
        members = [computation.member(value, i) for i in range(len(value.shape.tuple_shapes))]
    else:
        members = [value]
    return computation.tuple([*members, log])


def _widen(computation: hlo.Computation, op: hlo.Instruction, log: hlo.Shape) -> hlo.Instruction:
    """Give `op`, which was scheduled last, the log as one more member, and return that member."""
    was_tuple, count = op.shape.element_type == hlo.TUPLE, len(_members(op.shape))
    users = computation.users()[op.id]
    whole = [user for user in users if not was_tuple or user.opcode != "get-tuple-element"]
    op.shape.CopyFrom(hlo.tuple_shape([*_members(op.shape), log]))
    op.ClearField("sharding")
    op.ClearField("original_value")
    if whole or computation.root is op:
        members = [computation.member(op, i) for i in range(count)]
        old = computation.tuple(members) if was_tuple else members[0]
        for user in whole:
            computation.replace_operand(user, op, old)
        if computation.root is op:
            computation.proto.root_id = old.id
    return computation.member(op, count)
