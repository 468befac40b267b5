"""Writing LLVM IR with Python's operators, so that the mixer can be evaluated over it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from llvmlite import binding, ir

from hlosum.formats.dtypes import DType

I1, I8, I32, I64 = map(ir.IntType, (1, 8, 32, 64))
F32, F64, POINTER, VOID = ir.FloatType(), ir.DoubleType(), ir.PointerType(), ir.VoidType()
TYPES = {"uint32": I32, "uint64": I64, "float32": F32, "float64": F64}

LOCK = threading.RLock()
"""Held while generating a kernel, so that two threads do not both build it."""


def _binary(integer: str, floating: str = "") -> Callable[[Value, Any], Value]:
    def apply(self: Value, other: Any) -> Value:
        emit = getattr(self.code.ir, floating if self.element in (F32, F64) else integer)
        return Value(self.code, emit(self.raw, self.like(other).raw))

    return apply


def _comparison(operator: str) -> Any:
    def apply(self: Value, other: Any) -> Value:
        return Value(
            self.code, self.code.ir.icmp_unsigned(operator, self.raw, self.like(other).raw)
        )

    return apply


class Value:
    """An unsigned integer, a float or a pointer, or a vector of integers or floats."""

    def __init__(self, code: Code, raw: Any) -> None:
        self.code, self.raw = code, raw
        self.lanes: int = getattr(raw.type, "count", 0)
        self.element = raw.type.element if self.lanes else raw.type

    __add__, __sub__, __mul__ = _binary("add", "fadd"), _binary("sub"), _binary("mul", "fmul")
    __floordiv__, __mod__ = _binary("udiv"), _binary("urem")
    __and__, __or__, __xor__ = _binary("and_"), _binary("or_"), _binary("xor")
    __lshift__, __rshift__ = _binary("shl"), _binary("lshr")
    __lt__, __gt__, __ge__ = _comparison("<"), _comparison(">"), _comparison(">=")
    __eq__, __ne__ = _comparison("=="), _comparison("!=")

    def __invert__(self) -> Value:
        return self ^ -1

    @property
    def spelled(self) -> str:
        """Its type, as the name of an intrinsic has it."""
        return (f"v{self.lanes}" if self.lanes else "") + self.element.intrinsic_name

    def like(self, other: Any) -> Value:
        """A Python number or a scalar, with this value's type and lanes."""
        if not isinstance(other, Value):
            other = self.code.constant(other, self.element)
        return other if other.lanes == self.lanes else other.splat(self.lanes)

    def splat(self, lanes: int) -> Value:
        kind = ir.VectorType(self.element, lanes)
        if isinstance(self.raw, ir.Constant):
            return Value(self.code, ir.Constant(kind, [self.raw] * lanes))
        first = self.code.ir.insert_element(ir.Constant(kind, None), self.raw, I32(0))
        return Value(self.code, first).shuffle([0] * lanes)

    def shuffle(self, lanes: Sequence[int]) -> Value:
        chosen = ir.Constant(ir.VectorType(I32, len(lanes)), list(lanes))
        return Value(self.code, self.code.ir.shuffle_vector(self.raw, self.raw, chosen))

    def lane(self, i: int) -> Value:
        return Value(self.code, self.code.ir.extract_element(self.raw, I32(i)))

    def reinterpreted(self, element: Any) -> Value:
        """The same bits as a vector of other integers, or as one."""
        lanes = (self.lanes or 1) * self.element.width // element.width
        return self.bitcast(ir.VectorType(element, lanes) if lanes > 1 else element)

    def bitcast(self, kind: Any) -> Value:
        return self._cast("bitcast", kind)

    def cast(self, instruction: str, element: Any) -> Value:
        return self._cast(
            instruction, ir.VectorType(element, self.lanes) if self.lanes else element
        )

    def _cast(self, instruction: str, kind: Any) -> Value:
        if kind == self.raw.type:
            return self
        cast = ir.CastInstr(self.code.ir.block, instruction, self.raw, kind)
        self.code.ir._insert(cast)  # the builder's own casts refuse vectors of other widths
        return Value(self.code, cast)

    def to(self, element: Any) -> Value:
        """Zero-extended or truncated."""
        return self.cast("zext" if element.width > self.element.width else "trunc", element)

    def fold(self, combine: Callable[[Value, Value], Value], lanes: int = 1) -> Value:
        """Combine the two halves until `lanes` lanes are left; one lane is a scalar."""
        value = self
        while value.lanes > lanes:
            half = value.lanes // 2
            value = combine(value.shuffle(range(half)), value.shuffle(range(half, 2 * half)))
        return value.lane(0) if lanes == 1 else value

    def at(self, offset: Value | int, element: Any = I8) -> Value:
        """This pointer, `offset` elements on."""
        index = offset.to(I64).raw if isinstance(offset, Value) else I64(offset)
        return Value(self.code, self.code.ir.gep(self.raw, [index], source_etype=element))

    def load(self, kind: Any, index: Value | int = 0, align: int | None = None) -> Value:
        align = align or (8 if kind == I64 else None)  # LLVM would assume 4, and load it in halves
        return Value(self.code, self.code.ir.load(self.at(index, kind).raw, typ=kind, align=align))

    def store(self, value: Value, index: Value | int = 0, align: int | None = None) -> None:
        self.code.ir.store(value.raw, self.at(index, value.raw.type).raw, align=align)

    def atomic(self, operation: str, value: Value, order: str = "monotonic") -> Value:
        return Value(self.code, self.code.ir.atomic_rmw(operation, self.raw, value.raw, order))


class Variable:
    """A stack slot, which the optimiser turns into a register."""

    def __init__(self, first: Value) -> None:
        self._type, self._slot = first.raw.type, first.code.stack(first.raw.type)
        self.set(first)

    def get(self) -> Value:
        return self._slot.load(self._type)

    def set(self, value: Value) -> None:
        self._slot.store(value)

    def park(self) -> None:
        """From here on keep it in memory, so that its register is free for other loops."""
        value, code = self.get(), self._slot.code
        self._slot = code.stack(self._type)
        # The optimiser leaves a slot alone once unknown code has seen its address.
        code.ir.asm(ir.FunctionType(VOID, [POINTER]), "", "r", [self._slot.raw], side_effect=True)
        self.set(value)

    @contextmanager
    def unparked(self) -> Iterator[None]:
        value, home = self.get(), self._slot
        self._slot = home.code.stack(self._type)
        self.set(value)
        yield
        value, self._slot = self.get(), home
        self.set(value)


class Code:
    """A function being written. It is also the mixer's algebra."""

    def __init__(self, module: ir.Module, name: str, result: Any, *parameters: Any) -> None:
        self.function = ir.Function(module, ir.FunctionType(result, parameters), name)
        self.function.attributes.add("nounwind")
        self._slots = ir.IRBuilder(self.function.append_basic_block())
        self.ir = ir.IRBuilder(self.function.append_basic_block())
        self._slots.position_before(self._slots.branch(self.ir.block))
        self.arguments = [Value(self, argument) for argument in self.function.args]

    def constant(self, number: Any, kind: Any = I64) -> Value:
        return Value(self, ir.Constant(kind, number))

    def iota(self, lanes: int, element: Any) -> Value:
        return self.constant(list(range(lanes)), ir.VectorType(element, lanes))

    def vector(self, scalars: Sequence[Value]) -> Value:
        raw = ir.Constant(ir.VectorType(scalars[0].element, len(scalars)), None)
        for i, scalar in enumerate(scalars):
            raw = self.ir.insert_element(raw, scalar.raw, I32(i))
        return Value(self, raw)

    def interleaved(self, vectors: Sequence[Value]) -> Value:
        """One vector as it is, or two with their lanes taking turns."""
        if len(vectors) == 1:
            return vectors[0]
        a, b = vectors
        order = [lane + side * a.lanes for lane in range(a.lanes) for side in (0, 1)]
        chosen = ir.Constant(ir.VectorType(I32, len(order)), order)
        return Value(self, self.ir.shuffle_vector(a.raw, b.raw, chosen))

    def stack(self, kind: Any) -> Value:
        slot = self._slots.alloca(kind)
        slot.type = POINTER
        return Value(self, slot)

    def call(self, callee: str | Value, result: Any, *arguments: Value) -> Value:
        """Call a function by name, declaring it if it is new, or through a pointer."""
        kind = ir.FunctionType(result, [argument.raw.type for argument in arguments])
        if isinstance(callee, Value):
            # llvmlite asks a callee for its type, which an opaque pointer does not have.
            target = SimpleNamespace(function_type=kind, get_reference=callee.raw.get_reference)
        else:
            module = self.function.module
            target = module.globals.get(callee) or ir.Function(module, kind, callee)
        return Value(self, self.ir.call(target, [argument.raw for argument in arguments]))

    def ptx(self, instruction: str, word: Value) -> Value:
        """One instruction from the word `$1` to the word `$0`, which LLVM leaves as it is."""
        kind = ir.FunctionType(I32, [I32])
        return Value(self, self.ir.asm(kind, instruction, "=r,r", [word.raw], side_effect=False))

    def when(self, condition: Value) -> Any:
        return self.ir.if_then(condition.raw)

    def either(self, condition: Value) -> Any:
        """Gives two context managers: for the code if it holds, and if it does not."""
        return self.ir.if_else(condition.raw)

    @contextmanager
    def repeat(self, condition: Callable[[], Value]) -> Iterator[None]:
        test, body, after = (self.function.append_basic_block() for _ in range(3))
        self.ir.branch(test)
        self.ir.position_at_end(test)
        self.ir.cbranch(condition().raw, body, after)
        self.ir.position_at_end(body)
        yield
        self.ir.branch(test)
        self.ir.position_at_end(after)

    @contextmanager
    def count(self, start: Value | int, stop: Value, step: Value | int = 1) -> Iterator[Value]:
        counter = Variable(stop.like(start))
        with self.repeat(lambda: counter.get() < stop):
            yield counter.get()
            counter.set(counter.get() + step)

    def where(self, condition: Value, then: Any, otherwise: Any) -> Value:
        model = then if isinstance(then, Value) else otherwise
        chosen = self.ir.select(condition.raw, model.like(then).raw, model.like(otherwise).raw)
        return Value(self, chosen)

    def maximum(self, a: Value, b: Value) -> Value:
        return self.intrinsic("umax", a, b)

    def minimum(self, a: Value, b: Value | int) -> Value:
        return self.where(a < b, a, b)

    def intrinsic(self, name: str, *operands: Value) -> Value:
        """One whose operands and result have one type, such as `smax` or `fmuladd`."""
        return self.call(f"llvm.{name}.{operands[0].spelled}", operands[0].raw.type, *operands)

    def resized(self, lanes: Value, bits: int) -> Value:
        return lanes.to(ir.IntType(bits))

    def signed_float(self, word: Value) -> Value:
        return word.cast("sitofp", F32)

    def flip_sign(self, number: Value, word: Value) -> Value:
        return (number.cast("bitcast", I32) ^ (word & 0x80000000)).cast("bitcast", F32)

    def to_double(self, code: Value, dtype: DType) -> Value:
        if dtype.is_float and dtype.bits == 64:
            return code.cast("bitcast", F64)
        return self.to_float(code, dtype).cast("fpext", F64)

    def to_float(self, code: Value, dtype: DType) -> Value:
        """The float32 nearest to the number that `code`, zero-extended to a lane, encodes."""
        if dtype.mantissa is None:
            if not dtype.signed:
                return code.cast("uitofp", F32)
            own = code.to(ir.IntType(dtype.bits))
            return own.cast("sext", code.element).cast("sitofp", F32)
        if dtype.bits == 64:
            return code.cast("bitcast", F64).cast("fptrunc", F32)
        if dtype.bias == 127:  # float32's own exponent
            return (code << (23 - dtype.mantissa)).cast("bitcast", F32)
        if dtype.name == "float16":
            return code.to(ir.IntType(16)).cast("bitcast", ir.HalfType()).cast("fpext", F32)
        # Scaling the bits as a float would be shorter, but XLA flushes subnormals to zero.
        magnitude = code & (dtype.mask ^ dtype.sign)
        normal = (magnitude << (23 - dtype.mantissa)) + ((127 - dtype.bias) << 23)
        small = magnitude.cast("sitofp", F32) * 2.0 ** (1 - dtype.bias - dtype.mantissa)
        number = self.where(magnitude < 1 << dtype.mantissa, small, normal.cast("bitcast", F32))
        return self.flip_sign(number, code << (32 - dtype.bits)) if dtype.signed else number


def optimised(text: str, machine: Any) -> Any:
    """Parse and tidy a module. It is vectorised already, so the full pipeline only costs time."""
    module = binding.parse_assembly(text)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    tuning = binding.create_pipeline_tuning_options(speed_level=1)
    passes.run(module, binding.create_pass_builder(machine, tuning))
    return module
