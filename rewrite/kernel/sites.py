"""The kernel level's walker: every buffer that a scheduled instruction writes."""

from __future__ import annotations

import hashlib
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

from hlosum.dialects import hlo
from hlosum.dialects.mlir import contract
from hlosum.formats import dtypes
from hlosum.formats.options import Options
from hlosum.formats.sites import ARGUMENT, NONE, Kind, Origin, Site, Skip, Traits
from hlosum.rewrite.kernel import windows
from hlosum.rewrite.survey import Branches, Loop, Step, Survey, Tap

Tree = Any
"""The site of an array, `NONE` for a constant, or a list of trees for a tuple."""

_Result = tuple[Origin, tuple[int, ...], tuple[Origin, ...], Traits]
"""One result of a fusion: its line, its operands' sites, its source ops, and their traits."""

_COLLECTIVE = re.compile(r"all-|collective-|reduce-scatter|ragged-all|recv")
_LONGEST_DETOUR = 4


class Buffer(NamedTuple):
    """An array in an instruction's result; with `window`, only the part that it just wrote."""

    instruction: hlo.Instruction
    path: tuple[int, ...]
    shape: hlo.Shape
    window: windows.Window | None = None
    before: bool = False
    """Whether it is read before `Tap.after` runs, not after."""


@dataclass
class _Scope:
    computation: hlo.Computation
    steps: list[Step]
    loop: int = NONE
    conditional: bool = False

    @cached_property
    def users(self) -> dict[int, list[hlo.Instruction]]:
        return self.computation.users()

    @cached_property
    def rank(self) -> dict[int, int]:
        return {op.id: i for i, op in enumerate(self.computation.order)}


class KernelSurvey:
    def __init__(self, module: hlo.Module, options: Options, devices: int) -> None:
        self.survey, self._module, self._per_device = Survey(options), module, devices > 1
        self._callers = Counter(i for op in module.scheduled() for i in op.called_computation_ids)
        self._partial: set[int] = set()
        self._origins: dict[tuple[str, str, int], Origin] = {}
        entry, scope = module.entry, _Scope(module.entry, [])
        the_log = log_parameter(module)
        self._returned = {self._maker(entry, entry.root, x) for x in _paths(entry.root.shape)}
        arguments = [
            self._define(scope, parameter, module.place(parameter).origin(ARGUMENT), (), number)
            for number, parameter in enumerate(p for p in entry.parameters if p is not the_log)
        ]
        arguments.insert(the_log.parameter_number, NONE)
        results = self._computation(scope, arguments)
        self.steps = scope.steps
        self.results = tuple(results[:-1]) if isinstance(results, list) else ()

    def _maker(
        self, computation: hlo.Computation, op: hlo.Instruction, path: tuple[int, ...]
    ) -> tuple[str, tuple[int, ...]]:
        """The instruction that has the site of the array at `path` of `op`, and its path there."""
        operands = computation.operands(op)
        if op.opcode == "tuple":
            return self._maker(computation, operands[path[0]], path[1:])
        if op.opcode == "get-tuple-element":
            return self._maker(computation, operands[0], (op.tuple_index, *path))
        if op.opcode in hlo.FREE and operands:
            return self._maker(computation, operands[0], path)
        if op.opcode == "call" and self._can_enter(op):
            (called,) = self._module.called(op)
            return self._maker(called, called.root, path)
        if op.opcode == "while" and path and _hands_on(self._module.called(op)[0], path[0]):
            return self._maker(computation, operands[0], path)
        return op.name, path

    def _computation(self, scope: _Scope, arguments: Sequence[Tree]) -> Tree:
        trees: dict[int, Tree] = {}
        computation = scope.computation
        for op in computation.order:
            operands = [trees[operand.id] for operand in computation.operands(op)]
            if op.opcode == "parameter":
                tree = arguments[op.parameter_number]
            elif op.opcode == "tuple":
                tree = operands
            elif op.opcode == "get-tuple-element":
                tree = _member(operands[0], op.tuple_index)
            elif op.opcode in hlo.FREE:
                tree = operands[0] if operands else NONE
            elif op.opcode in _RULES and self._can_enter(op):
                tree = _RULES[op.opcode](self, scope, op, operands)
            else:
                tree = self._kernel(scope, op, operands)
            trees[op.id] = tree
        return trees[computation.root.id]

    def _can_enter(self, op: hlo.Instruction) -> bool:
        # A CPU loop that is one kernel rounds differently if taken apart, or with a call inside.
        shared = any(self._callers[i] > 1 for i in op.called_computation_ids)
        return not shared and "xla_cpu_small_call" not in hlo.attributes(op)

    def _kernel(self, scope: _Scope, op: hlo.Instruction, operands: list[Tree]) -> Tree:
        inside = list(self._inside(op))
        origin, sources, fused = self._made_of(scope, op, inside, operands)
        crosses = any(_COLLECTIVE.match(each.opcode) for each in inside)
        if op.opcode.endswith(("-start", "-update")) or op.opcode in ("send", "recv"):
            site = Site(
                Kind.VALUE, origin, (), "", sources, scope.loop, skip=Skip.IN_FLIGHT, fused=fused
            )
            return self.survey.add(site._replace(collective=crosses))
        if op.opcode in _RULES:
            self.survey.add(Site(Kind.VALUE, origin, loop=scope.loop, skip=Skip.ONE_KERNEL))
        if op.opcode.endswith("-done") and sources:
            start = self.survey.sites[sources[0]]
            crosses, fused = crosses or start.collective, start.fused or fused
        text = op.custom_call_target or op.opcode
        extra = {"fused": fused, "attributes": text, "collective": crosses}
        extra["traits"] = self._traits(inside, fused)
        self._reread(scope, op, operands, origin, Kind.BEFORE)
        calls_library = op.opcode == "async-done" or any(x.custom_call_target for x in inside)
        unused = _unused(scope, op) if calls_library else ()
        results = self._results(scope, op, operands)
        tree = self._define(scope, op, origin, sources, unused=unused, results=results, **extra)
        self._reread(scope, op, operands, origin, Kind.AFTER)
        return tree

    def _traits(self, inside: list[hlo.Instruction], fused: tuple[Origin, ...]) -> Traits:
        traits = Traits(calls_python=any("callback" in x.custom_call_target for x in inside))
        for op in inside:
            dtype = dtypes.BY_HLO.get(op.shape.element_type)
            if (
                dtype
                and dtype.overflows_to_nan
                and op.opcode == "convert"
                and self._origin(op) in fused
            ):
                return traits._replace(
                    narrow_dtype=dtype.name, narrow_op=fused.index(self._origin(op))
                )
        return traits

    def _made_of(
        self, scope: _Scope, op: hlo.Instruction, inside: list[hlo.Instruction], operands: Tree
    ) -> tuple[Origin, tuple[int, ...], tuple[Origin, ...]]:
        """A kernel's line, its operands' sites, and the source ops in it."""
        sources = tuple(dict.fromkeys(site for site in _leaves(operands) if site != NONE))
        fused = tuple(dict.fromkeys(map(self._origin, inside)))
        own = [] if op.opcode == "fusion" and op.shape.tuple_shapes else [self._origin(op)]
        candidates = chain(own, reversed(fused), [self._origin(op)], self._served(scope, op))
        origin = next((each for each in candidates if each.file), self._origin(op))
        return origin._replace(op=op.name), sources, fused

    def _results(self, scope: _Scope, op: hlo.Instruction, operands: list[Tree]) -> list[_Result]:
        """Each result of a fusion comes from its own ops, which may be lines from the others'."""
        if op.opcode != "fusion" or (fused := self._module.called(op)[0]).root.opcode != "tuple":
            return []
        results = []
        for member in fused.operands(fused.root):
            needed = fused.upstream(member)
            inside = [inner for each in needed for inner in self._inside(each)]
            given = [operands[x.parameter_number] for x in needed if x.opcode == "parameter"]
            made = self._made_of(scope, op, inside, given)
            results.append((*made, self._traits(inside, made[2])))
        return results

    def _served(self, scope: _Scope, op: hlo.Instruction) -> Iterator[Origin]:
        """What a kernel of XLA's own making works for, such as the last stage of a reduction."""
        for _ in range(_LONGEST_DETOUR):
            if len(users := scope.users[op.id]) != 1 or users[0].opcode == "tuple":
                return
            yield from map(self._origin, self._readers(scope.computation, op, users[0]))
            yield self._origin(op := users[0])

    def _readers(
        self, computation: hlo.Computation, value: hlo.Instruction, user: hlo.Instruction
    ) -> Iterator[hlo.Instruction]:
        """The ops in a fusion that `value` reaches, nearest first. Its root may be lines away."""
        if user.opcode != "fusion":
            return
        (fused,) = self._module.called(user)
        given = zip(fused.parameters, computation.operands(user), strict=True)
        reached = {parameter.id for parameter, operand in given if operand is value}
        for inner in fused.order:
            if any(operand.id in reached for operand in fused.operands(inner)):
                reached.add(inner.id)
                yield inner

    def _inside(self, op: hlo.Instruction) -> Iterator[hlo.Instruction]:
        if op.opcode in ("fusion", "async-start", *_RULES):
            for computation in self._module.called(op):
                for inner in computation.order:
                    yield from self._inside(inner)
        elif op.opcode not in hlo.FREE:
            yield op

    def _origin(self, op: hlo.Instruction) -> Origin:
        key = op.opcode, op.metadata.op_name, op.metadata.stack_frame_id or op.metadata.source_line
        if key not in self._origins:
            self._origins[key] = self._module.place(op).origin(op.opcode)
        return self._origins[key]

    def _define(
        self,
        scope: _Scope,
        op: hlo.Instruction,
        origin: Origin,
        sources: tuple[int, ...],
        first: int = 0,
        unused: Sequence[int] = (),
        results: Sequence[_Result] = (),
        **extra: Any,
    ) -> Tree:
        """A site for each array in `op`'s result."""

        def define(shape: hlo.Shape, path: tuple[int, ...]) -> Tree:
            if shape.element_type == hlo.TUPLE:
                return [define(member, (*path, i)) for i, member in enumerate(shape.tuple_shapes)]
            buffer, skip = Buffer(op, path, shape), Skip.NOT
            if op.custom_call_target == "AllocateBuffer":
                skip = Skip.UNINITIALISED
            elif path and path[0] in unused:
                skip = Skip.UNUSED
            elif scope.loop != NONE and windows.updates_little(
                self._module, scope.computation, op, path
            ):
                self._partial.add(len(self.survey.sites))
                window = windows.window(self._module, scope.computation, op)
                buffer = buffer._replace(window=window, shape=window.shape) if window else buffer
                skip = Skip.NOT if window else Skip.UPDATED_IN_PLACE
            result = first + (path[0] if path else 0)
            if results:
                own, given, extra["fused"], extra["traits"] = results[path[0]]
                return self._add(scope, buffer, op, Kind.VALUE, own, given, result, skip, **extra)
            return self._add(scope, buffer, op, Kind.VALUE, origin, sources, result, skip, **extra)

        return define(op.shape, ())

    def _add(
        self,
        scope: _Scope,
        buffer: Buffer,
        after: hlo.Instruction,
        kind: Kind,
        origin: Origin,
        sources: Sequence[int],
        result: int,
        skip: Skip,
        **extra: Any,
    ) -> int:
        shape, dtype = buffer.shape, dtypes.BY_HLO.get(buffer.shape.element_type)
        if dtype is None or any(shape.is_dynamic) or shape.layout.tiles:
            skip = Skip.UNREADABLE if dtype or shape.dimensions else Skip.NOT_AN_ARRAY
        elif hlo.on_host(shape):
            skip = Skip.ON_HOST
        number = self.survey.add(
            Site(
                kind, origin, tuple(shape.dimensions), dtype.name if dtype else "",
                tuple(source for source in sources if source != NONE), scope.loop, result,
                skip=skip, per_device=self._per_device, conditional=scope.conditional, **extra,
            ),
            returned=kind < Kind.BEFORE and (after.name, buffer.path) in self._returned,
        )  # fmt: skip
        if self.survey.sites[number].has_records:
            scope.steps.append(Tap(number, buffer, after))
        return number

    def _reread(
        self, scope: _Scope, op: hlo.Instruction, operands: list[Tree], origin: Origin, kind: Kind
    ) -> None:
        if not self.survey.options.reread:
            return
        written = {hlo.stored_bits(shape) for shape in op.shape.tuple_shapes or [op.shape]}
        for i, operand in enumerate(scope.computation.operands(op)):
            if isinstance(site := operands[i], list) or site == NONE:
                continue
            at_risk = kind == Kind.AFTER and hlo.stored_bits(operand.shape) in written
            skip = (
                Skip.MAY_BE_OVERWRITTEN
                if at_risk and not self._outlives(scope, operand, op)
                else Skip.NOT
            )
            buffer = Buffer(operand, (), operand.shape, before=kind == Kind.BEFORE)
            self._add(scope, buffer, op, kind, origin, (site,), i, skip)

    def _outlives(self, scope: _Scope, value: hlo.Instruction, op: hlo.Instruction) -> bool:
        """Whether XLA has to keep `value` as it is while `op` runs."""
        if value.opcode == "parameter" and scope.computation is self._module.entry:
            return value.parameter_number not in self._module.donated
        rank, computation = scope.rank, scope.computation
        later = (user for user in scope.users[value.id] if rank[user.id] > rank[op.id])
        return any(user.opcode not in hlo.FREE or user is computation.root for user in later)

    def _enter(
        self, scope: _Scope, computation: hlo.Computation, arguments: Sequence[Tree], **changes: Any
    ) -> tuple[list[Step], Tree]:
        inner = replace(scope, computation=computation, steps=[], **changes)
        return inner.steps, self._computation(inner, arguments)

    def _join(
        self,
        scope: _Scope,
        op: hlo.Instruction,
        kind: Kind,
        shape: hlo.Shape,
        path: Any,
        trees: Any,
    ) -> Tree:
        """Sites that stand for what control flow hands on. Only a result, or an array that was so
        far seen in windows, is read: the rest was recorded where it was written."""
        if shape.element_type == hlo.TUPLE:
            return [
                self._join(scope, op, kind, member, (*path, i), [_member(t, i) for t in trees])
                for i, member in enumerate(shape.tuple_shapes)
            ]
        partial = kind == Kind.EXIT and trees[0] in self._partial
        returned = kind != Kind.CARRY and (op.name, path) in self._returned
        skip = Skip.NOT if partial or returned else Skip.HANDED_ON
        origin = self._origin(op)._replace(op=op.name)
        result = path[0] if path else 0
        number = self._add(scope, Buffer(op, path, shape), op, kind, origin, trees, result, skip)
        if not partial and self._partial.intersection(trees):
            self._partial.add(number)
        return number

    def _while(self, scope: _Scope, op: hlo.Instruction, operands: list[Tree]) -> Tree:
        body, condition = self._module.called(op)
        origin = self._origin(op)._replace(op=op.name)
        enter, again = self.survey.open_loop(origin, scope.loop, conditional=scope.conditional)
        inner = replace(scope, loop=enter, conditional=False)
        is_tuple = op.shape.element_type == hlo.TUPLE
        slots: list[Any] = [((i,), shape) for i, shape in enumerate(op.shape.tuple_shapes)]
        slots = (
            [slot for slot in slots if not _hands_on(body, slot[0][0])]
            if is_tuple
            else [((), op.shape)]
        )
        state = [_member(operands[0], i) for i in range(len(op.shape.tuple_shapes))] or [
            operands[0]
        ]
        firsts = {}
        for path, shape in slots:
            i = path[0] if path else 0
            firsts[i] = state[i]
            state[i] = self._join(inner, op, Kind.CARRY, shape, path, [state[i]])
        argument = list(state) if is_tuple else state[0]
        tested, _ = self._enter(inner, condition, [argument])
        steps, yielded = self._enter(inner, body, [argument])
        loop = Loop(op, enter, again, self._module.trip_count(op), tested, steps)
        scope.steps += self.survey.close_loop(loop)
        for path, shape in slots:
            i = path[0] if path else 0
            ends = _leaves(_member(yielded, i) if is_tuple else yielded)
            for carry, first, last in zip(
                _leaves(state[i]), _leaves(firsts[i]), ends, strict=False
            ):
                # A constant has no site, so the carry stands in for it.
                self.survey.change(
                    carry, operands=tuple(carry if s == NONE else s for s in (first, last))
                )
                if last in self._partial:
                    self._partial.add(carry)
            state[i] = self._join(scope, op, Kind.EXIT, shape, path, [state[i]])
        return state if is_tuple else state[0]

    def _conditional(self, scope: _Scope, op: hlo.Instruction, operands: list[Tree]) -> Tree:
        arms = [
            self._enter(scope, computation, [argument], conditional=True)
            for computation, argument in zip(self._module.called(op), operands[1:], strict=True)
        ]
        if any(steps for steps, _ in arms):
            scope.steps.append(Branches(op, [steps for steps, _ in arms]))
        return self._join(scope, op, Kind.MERGE, op.shape, (), [operands[0], *(t for _, t in arms)])

    def _call(self, scope: _Scope, op: hlo.Instruction, operands: list[Tree]) -> Tree:
        steps, tree = self._enter(scope, self._module.called(op)[0], operands)
        if steps:
            scope.steps.append(Branches(op, [steps]))
        return tree


_RULES = {
    "while": KernelSurvey._while,
    "conditional": KernelSurvey._conditional,
    "call": KernelSurvey._call,
}


def log_parameter(module: hlo.Module) -> hlo.Instruction:
    """The stamped parameter, or None."""
    return next((p for p in module.entry.parameters if contract.STAMP in hlo.attributes(p)), None)


def schedule_fingerprint(module: hlo.Module) -> str:
    """Equal for two compilations only if they gave the same kernels in the same order."""
    digest = hashlib.sha256()

    def add(computation: hlo.Computation, top: bool) -> None:
        rank: dict[int, int] = {}
        for op in computation.order:
            if top and (op.opcode == "tuple" or contract.STAMP in hlo.attributes(op)):
                continue
            rank[op.id] = len(rank)
            copy = hlo.PB.Instruction()
            copy.CopyFrom(op)
            for name in _INCIDENTAL:
                copy.ClearField(name)
            copy.operand_ids.extend(rank.get(each.id, -1) for each in computation.operands(op))
            digest.update(copy.SerializeToString() + module.backend_config(op))
            for inner in module.called(op):
                add(inner, False)

    add(module.entry, True)
    return digest.hexdigest()[:32]


_INCIDENTAL = (
    *("name", "id", "metadata", "operand_ids", "control_predecessor_ids", "original_value"),
    *("called_computation_ids", "backend_config", "backend_config_payload"),
)


def _paths(shape: hlo.Shape) -> Iterator[tuple[int, ...]]:
    if shape.element_type != hlo.TUPLE:
        yield ()
    for i, member in enumerate(shape.tuple_shapes):
        yield from ((i, *path) for path in _paths(member))


def _member(tree: Tree, index: int) -> Tree:
    return tree[index] if isinstance(tree, list) else tree


def _leaves(tree: Tree) -> Iterator[int]:
    if isinstance(tree, list):
        for member in tree:
            yield from _leaves(member)
    else:
        yield tree


def _hands_on(body: hlo.Computation, index: int) -> bool:
    if body.root.opcode != "tuple":
        return False
    value = body[body.root.operand_ids[index]]
    read = value.opcode == "get-tuple-element" and value.tuple_index == index
    return bool(read and body.operands(value)[0].opcode == "parameter")


def _unused(scope: _Scope, op: hlo.Instruction) -> Sequence[int]:
    """Members of a library call's result that nothing reads. Its workspace is one."""
    readers = scope.users[op.id]
    if op is scope.computation.root or any(u.opcode != "get-tuple-element" for u in readers):
        return ()
    root = scope.computation.root.id
    read = {u.tuple_index for u in readers if scope.users[u.id] or u.id == root}
    return [i for i in range(len(op.shape.tuple_shapes)) if i not in read]
