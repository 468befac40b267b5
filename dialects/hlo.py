"""Reading and editing an `HloModuleProto`. Fields that are not listed here pass through."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Sequence
from typing import Any

from hlosum.dialects.origins import Place, place_of_frames
from hlosum.formats import dtypes, protos

PB = protos.messages(
    "hlosum.hlo",
    {
        "Layout": "repeated int64 minor_to_major = 1; repeated bytes tiles = 6;"
        "int64 element_size_in_bits = 7; int64 memory_space = 8",
        "Shape": "int32 element_type = 2; repeated int64 dimensions = 3;"
        "repeated Shape tuple_shapes = 4; Layout layout = 5; repeated bool is_dynamic = 6",
        "ProgramShape": "repeated Shape parameters = 1; Shape result = 2;repeated string names = 3",
        "Metadata": "string op_name = 2; string source_file = 3; int32 source_line = 4;"
        "int32 stack_frame_id = 15; string scheduling_name = 16",
        "Literal": "Shape shape = 1; repeated int64 s64s = 5; repeated uint32 u32s = 6",
        "Entry": "string key = 1; string value = 2",
        "Attributes": "repeated Entry entries = 1",
        "Alias": "repeated int64 output_shape_index = 1; int64 operand_index = 2;"
        "repeated int64 operand_shape_index = 3",
        "Payload": "bytes value = 1; int64 id = 2",
        "Instruction": "string name = 1; string opcode = 2; Shape shape = 3; Metadata metadata = 7;"
        "Literal literal = 8; int64 parameter_number = 9; string fusion_kind = 11;"
        "int64 tuple_index = 13; repeated int64 dimensions = 14;"
        "repeated int64 dynamic_slice_sizes = 20; string custom_call_target = 28; int64 id = 35;"
        "repeated int64 operand_ids = 36; repeated int64 control_predecessor_ids = 37;"
        "repeated int64 called_computation_ids = 38; bytes sharding = 40;"
        "bytes backend_config = 43; bool custom_call_has_side_effect = 65;"
        "Attributes frontend_attributes = 68; repeated Alias aliases = 74;"
        "int32 custom_call_api_version = 77; bytes original_value = 88;"
        "Payload backend_config_payload = 99",
        "Computation": "string name = 1; repeated Instruction instructions = 2;"
        "ProgramShape program_shape = 4; int64 id = 5; int64 root_id = 6; bool is_fusion = 7;"
        "string execution_thread = 8",
        "Order": "repeated int64 ids = 1",
        "Sequence": "int64 computation_id = 1; Order order = 2",
        "Schedule": "repeated Sequence sequences = 1",
        "FileLocation": "int32 file_name_id = 1; int32 line = 3",
        "StackFrame": "int32 file_location_id = 1; int32 parent_frame_id = 2",
        "StackFrames": "repeated string file_names = 1; repeated FileLocation file_locations = 3;"
        "repeated StackFrame stack_frames = 4",
        "Donation": "int64 parameter_number = 2",
        "Donations": "repeated Donation entries = 1",
        "Module": "string name = 1; string entry_computation_name = 2;"
        "repeated Computation computations = 3; ProgramShape host_program_shape = 4;"
        "int64 entry_computation_id = 6; Schedule schedule = 7; StackFrames stack_frames = 17;"
        "Donations donations = 8; repeated bytes payloads = 22",
        "Hlo": "bytes hlo_module = 1",
    },
)
type Instruction = Any
type Shape = Any
TUPLE, TOKEN, S64, U32 = 13, 17, 5, 8
_HOST_MEMORY = 5
_LOCAL = 2**32 - 1  # an id's low word is unique in its computation, and its high word names that

FREE = frozenset(
    {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "after-all"}
    | {"add-dependency", "opt-barrier", "domain"}
)
"""Opcodes that run nothing."""


def array_shape(element_type: int, dimensions: Sequence[int]) -> Shape:
    return PB.Shape(
        element_type=element_type,
        dimensions=dimensions,
        is_dynamic=[False] * len(dimensions),
        layout=PB.Layout(minor_to_major=reversed(range(len(dimensions)))),
    )


def tuple_shape(members: Sequence[Shape]) -> Shape:
    return PB.Shape(element_type=TUPLE, tuple_shapes=members)


def size(shape: Shape) -> int:
    return math.prod(shape.dimensions)


def stored_bits(shape: Shape) -> int:
    """Of an array that is not packed; 0 for anything else."""
    dtype = dtypes.BY_HLO.get(shape.element_type)
    return size(shape) * dtype.stored_bits * dtype.parts if dtype else 0


def on_host(shape: Shape) -> bool:
    return bool(shape.layout.memory_space == _HOST_MEMORY)


def is_repeat(op: Instruction) -> bool:
    """Whether it is a kernel that XLA's rematerialisation added."""
    return ".remat" in op.name and op.opcode not in FREE


def attributes(op: Instruction) -> dict[str, str]:
    return {entry.key: entry.value for entry in op.frontend_attributes.entries}


class Computation:
    """A computation with its instructions by id. `order` is its schedule, for a pass to rewrite."""

    def __init__(self, proto: Any, schedule: Sequence[int] | None) -> None:
        self.proto = proto
        self._by_id = {each.id & _LOCAL: each for each in proto.instructions}
        self._next = max(self._by_id, default=-1) + 1
        self.order = list(self._by_id.values()) if schedule is None else [self[i] for i in schedule]

    def __getitem__(self, id: int) -> Instruction:
        return self._by_id[id & _LOCAL]

    @property
    def root(self) -> Instruction:
        return self[self.proto.root_id]

    @property
    def parameters(self) -> list[Instruction]:
        found = (each for each in self._by_id.values() if each.opcode == "parameter")
        return sorted(found, key=lambda each: each.parameter_number)

    def operands(self, instruction: Instruction) -> list[Instruction]:
        return [self[i] for i in instruction.operand_ids]

    def source(self, whole: Instruction, index: int) -> Instruction | None:
        """What a member of a tuple is, behind any tuples that only hand it on."""
        if whole.opcode != "tuple":
            return None
        member = self[whole.operand_ids[index]]
        if member.opcode == "get-tuple-element":
            return self.source(self.operands(member)[0], member.tuple_index) or member
        return member

    def upstream(self, last: Instruction) -> list[Instruction]:
        """`last` and all that it is computed from, in order."""
        needed = {last.id}
        for each in reversed(self.order):
            if each.id in needed:
                needed.update(operand.id for operand in self.operands(each))
        return [each for each in self.order if each.id in needed]

    def users(self) -> dict[int, list[Instruction]]:
        found: dict[int, list[Instruction]] = {each.id: [] for each in self._by_id.values()}
        for user in self._by_id.values():
            for operand in self.operands(user):
                found[operand.id].append(user)
        return found

    def add(
        self, opcode: str, shape: Shape, operands: Sequence[Instruction] = (), **fields: Any
    ) -> Instruction:
        """Schedule a new instruction last."""
        made = self.proto.instructions.add(
            name=f"hlosum_{opcode.replace('-', '_')}.{self.proto.id}_{self._next}",
            id=self.proto.id << 32 | self._next,
            opcode=opcode,
            shape=shape,
            operand_ids=[operand.id for operand in operands],
            **fields,
        )
        self._by_id[self._next] = made
        self._next += 1
        self.order.append(made)
        return made

    def replace_operand(self, user: Instruction, old: Instruction, new: Instruction) -> None:
        user.operand_ids[:] = [new.id if each is old else each.id for each in self.operands(user)]

    def member(self, whole: Instruction, index: int) -> Instruction:
        shape = whole.shape.tuple_shapes[index]
        return self.add("get-tuple-element", shape, [whole], tuple_index=index)

    def tuple(self, members: Sequence[Instruction]) -> Instruction:
        return self.add("tuple", tuple_shape([member.shape for member in members]), members)

    def seal(self) -> None:
        """Bring the proto in line with `order`: XLA wants operands listed before their users."""
        rank = {each.id: i for i, each in enumerate(self.order)}
        self.proto.instructions.sort(key=lambda each: rank[each.id])
        parameters = self.parameters
        self.proto.program_shape.CopyFrom(
            PB.ProgramShape(
                parameters=[each.shape for each in parameters],
                names=[each.name for each in parameters],
                result=self.root.shape,
            )
        )


class Module:
    def __init__(self, data: bytes) -> None:
        self.proto = PB.Module.FromString(data)
        self._protos = {each.id: each for each in self.proto.computations}
        self._schedules = {
            each.computation_id: each.order for each in self.proto.schedule.sequences
        }
        self._opened: dict[int, Computation] = {}
        self._added: set[int] = set()
        self._next = max(self._protos, default=0) + 1
        self._places: dict[tuple[str, int], Place] = {}

    def __getitem__(self, id: int) -> Computation:
        if id not in self._opened:
            schedule = self._schedules[id].ids if id in self._schedules else None
            self._opened[id] = Computation(self._protos[id], schedule)
        return self._opened[id]

    @property
    def entry(self) -> Computation:
        return self[self.proto.entry_computation_id]

    @property
    def donated(self) -> set[int]:
        """The numbers of the parameters whose memory a result takes over."""
        return {each.parameter_number for each in self.proto.donations.entries}

    def called(self, instruction: Instruction) -> list[Computation]:
        """A `while` has its body first, then its condition."""
        return [self[i] for i in instruction.called_computation_ids]

    def scheduled(self, computation: Computation | None = None) -> Iterator[Instruction]:
        """Every instruction in order, each loop, branch and call followed by its insides."""
        for instruction in (computation or self.entry).order:
            yield instruction
            if instruction.opcode in ("while", "conditional", "call"):
                for inner in self.called(instruction):
                    yield from self.scheduled(inner)

    def add_fused_computation(self) -> Computation:
        id, self._next = self._next, self._next + 1
        self._protos[id] = self.proto.computations.add(
            name=f"hlosum_fused.{id}", id=id, is_fusion=True, execution_thread="main"
        )
        self._added.add(id)
        return self[id]

    def finish_fusion(self, fused: Computation) -> dict[str, Any]:
        """Make its last instruction its root, and return the fields of the fusion that runs it."""
        fused.proto.root_id = fused.order[-1].id
        fused.seal()
        return {"fusion_kind": "kLoop", "called_computation_ids": [fused.proto.id]}

    def seal(self, computation: Computation) -> None:
        computation.seal()
        if order := self._schedules.get(computation.proto.id):
            order.ids[:] = [each.id for each in computation.order]

    def _keep_host_memory(self) -> None:
        """XLA takes the signature anew from the instructions, where a CPU has not marked it."""
        declared, entry = self.proto.host_program_shape.result, self.entry
        for i, (wanted, shape) in enumerate(
            zip(declared.tuple_shapes, entry.root.shape.tuple_shapes, strict=False)
        ):
            if on_host(wanted):
                shape.layout.memory_space = _HOST_MEMORY
                entry.proto.program_shape.result.tuple_shapes[i].CopyFrom(shape)

    def serialised(self) -> bytes:
        self._keep_host_memory()
        self.proto.computations.sort(key=lambda each: each.id not in self._added)  # callees first
        return bytes(self.proto.SerializeToString())

    def backend_config(self, instruction: Instruction) -> bytes:
        if not instruction.HasField("backend_config_payload"):
            return bytes(instruction.backend_config)
        payload = instruction.backend_config_payload
        return bytes(payload.value or self.proto.payloads[payload.id])

    def trip_count(self, loop: Instruction) -> int | None:
        known = json.loads(self.backend_config(loop) or "{}").get("known_trip_count")
        return None if known is None else int(known.get("n", 0))

    def place(self, instruction: Instruction) -> Place:
        metadata = instruction.metadata
        if metadata.source_file and not metadata.stack_frame_id:
            return place_of_frames(metadata.op_name, [(metadata.source_file, metadata.source_line)])
        key = metadata.op_name, metadata.stack_frame_id
        if key not in self._places:
            self._places[key] = place_of_frames(key[0], self._frames(key[1]))
        return self._places[key]

    def _frames(self, frame_id: int) -> Iterator[tuple[str, int]]:
        index = self.proto.stack_frames
        for _ in index.stack_frames:
            if not 0 < frame_id <= len(index.stack_frames):
                return
            frame = index.stack_frames[frame_id - 1]
            location = index.file_locations[frame.file_location_id - 1]
            yield index.file_names[location.file_name_id - 1], location.line
            frame_id = frame.parent_frame_id
