"""The mixer over LLVM vectors: the running sums of a CPU's tile or of a CUDA thread.

`Quick` takes whole blocks on the assumption that their numbers are ordinary, and afterwards says
whether they were. `Careful` takes anything, a chunk at a time.

A CPU keeps a vector for each sum. A CUDA thread is `narrow`: it folds each vector at once, which
takes the same additions and a fraction of the registers.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce
from operator import add
from typing import Protocol

from llvmlite import ir

from hlosum.formats import log, mixer, reference, version1
from hlosum.formats.dtypes import DType
from hlosum.formats.log import RowFormat
from hlosum.formats.mixer import CHUNK, Classes
from hlosum.formats.plan import Variant
from hlosum.gpu_runtime.kernel import Totals
from hlosum.gpu_runtime.llvm import F32, F64, I1, I32, I64, Code, Value, Variable

_TINY_EXPONENT = -40  # below this, float32 squares start to underflow


def has_quick(variant: Variant, rows: RowFormat) -> bool:
    dtype = variant.dtype
    return rows is log.CURRENT and not variant.packed and (dtype.bits >= 8 or dtype.name == "bool")


def block_parts(dtype: DType) -> int:
    """The fewest parts that are whole chunks, both as words and as parts."""
    return max(CHUNK, 32 * CHUNK // dtype.stored_bits)


class Keys(Protocol):
    def key(self, chunk: Value) -> Value: ...
    def weights(self, chunk: Value) -> list[Value]: ...


class Hashed:
    """Works out a chunk's key and weights when they are needed."""

    def key(self, chunk: Value) -> Value:
        return mixer.chunk_key(chunk.code, chunk.to(I32))

    def weights(self, chunk: Value) -> list[Value]:
        return mixer.weights(chunk.code, chunk.to(I32))


class _Running:
    """A sum or an extreme of vectors, kept in `lanes` lanes."""

    def __init__(
        self, first: Value, lanes: int, combine: Callable[[Value, Value], Value] = add
    ) -> None:
        self._lanes, self._combine = lanes, combine
        self._value = Variable(first.splat(lanes) if lanes > 1 else first)

    def add(self, terms: Value) -> None:
        folded = terms.fold(self._combine, self._lanes) if terms.lanes else terms
        self._value.set(self._combine(self._value.get(), folded))

    def add_products(self, a: Value, b: Value) -> None:
        for begin in range(0, a.lanes, self._lanes):
            at = range(begin, begin + self._lanes)
            x, y = (each.shuffle(at) if len(at) > 1 else each.lane(begin) for each in (a, b))
            self._value.set(a.code.intrinsic("fmuladd", x, y, self._value.get()))

    def vector(self) -> Value:
        return self._value.get()

    def total(self) -> Value:
        value = self._value.get()
        return value.fold(self._combine) if value.lanes else value


def _rotated(parts: Value, k: int) -> Value:
    """The parts in the places, and with the signs, that weight `k` gives them."""
    signs = [mixer.ROTATION[(place ^ k) % 4][k] for place in range(CHUNK)]
    moved = parts.shuffle([place ^ k for place in range(CHUNK)])
    return moved * parts.code.constant(list(map(float, signs)), ir.VectorType(F32, CHUNK))


class _Sketch:
    """A CPU rotates its sums at the end. To a GPU a rotation is only a choice of registers."""

    def __init__(self, code: Code, *, narrow: bool) -> None:
        zero = code.constant(0, F32)
        self._sums = [_Running(zero, CHUNK) for _ in range(1 if narrow else 4)]

    def add(self, parts: Value, weights: Sequence[Value]) -> None:
        for k, weight in enumerate(weights):
            if len(self._sums) == 1:
                self._sums[0].add_products(_rotated(parts, k), weight.splat(CHUNK))
            else:
                self._sums[k].add_products(parts, weight.splat(CHUNK))

    def total(self) -> Value:
        return reduce(add, (_rotated(each.vector(), k) for k, each in enumerate(self._sums)))


def _keyed(words: Value, keys: Value, key: Value, lanes: int) -> Value:
    """Terms of the checksum, in `lanes` lanes. A CPU multiplies every other word at a time."""
    halves = (range(first, words.lanes, 2) for first in (0, 1))
    even, odd = (words.shuffle(at).to(I64) * keys.shuffle(at).to(I64) for at in halves)
    return (even + odd).fold(add, lanes) * key


def _totals(code: Code, rows: RowFormat, *numbers: Value | list[Value]) -> Totals:
    """From each field's vector or list of scalars, in the format's order."""
    vectors = (code.vector(each) if isinstance(each, list) else each for each in numbers)
    return dict(zip(rows.fields, vectors, strict=True))


class Quick:
    """Whole blocks, of which there must be at least one."""

    def __init__(self, code: Code, dtype: DType, *, narrow: bool) -> None:
        self._code, self._dtype, self._narrow = code, dtype, narrow
        parts, zero = block_parts(dtype), code.constant(0)
        # Two sets of sums keep a CPU from waiting for one addition before it starts the next.
        sets = range(1 if narrow or parts == CHUNK else 2)
        self._sketches = [_Sketch(code, narrow=narrow) for _ in sets]
        square = code.constant(0, F64 if dtype.bits == 64 else F32)
        self._squares = [_Running(square, 1 if narrow else CHUNK) for _ in sets]
        self._checksum = _Running(zero, 1 if narrow else CHUNK // 2)
        self._parts, self._zeros = _Running(zero, 1), _Running(code.constant(0, I32), 1)
        # A GPU has no narrow lanes, and its codes stand at the top of a word, as a float's would.
        self._shift = dtype.lane_bits - dtype.stored_bits if narrow else 0
        kind = ir.IntType(dtype.stored_bits + self._shift)
        top = 1 << (kind.width - 1)
        starts = {"smax": top, "smin": top - 1} if dtype.signed else {"umin": -1}
        starts |= {"umax": 0} if dtype.is_float or not dtype.signed else {}
        self._extremes = [
            _Running(code.constant(n, kind), 1 if narrow else parts, partial(code.intrinsic, name))
            for name, n in starts.items()
        ]
        """Among these elements are the least and the greatest, and any NaN or inf."""

    def add(self, data: Value, block: Value, keys: Keys, align: int) -> None:
        """`data` points at block number `block` of the whole value."""
        code, dtype, parts = self._code, self._dtype, block_parts(self._dtype)
        words = data.load(ir.VectorType(I32, parts * dtype.stored_bits // 32), align=align)
        words = words & 0x01010101 if dtype.name == "bool" else words
        word_keys = code.constant(reference.WORD_KEYS.tolist(), ir.VectorType(I32, CHUNK))
        for i in range(chunks := words.lanes // CHUNK):
            some, key = (
                words.shuffle(range(i * CHUNK, (i + 1) * CHUNK)),
                keys.key(block * chunks + i),
            )
            self._checksum.add(_keyed(some, word_keys, key, 1 if self._narrow else CHUNK // 2))
        codes = self._codes(words)
        for extreme in self._extremes:
            extreme.add(codes)
        self._count(codes)
        for i in range(chunks := parts // CHUNK):
            own = self._chunk(codes, data, i)
            numbers, k = code.to_float(own, dtype.part), i % len(self._sketches)
            self._sketches[k].add(numbers, keys.weights(block * chunks + i))
            numbers = code.to_double(own, dtype.part) if dtype.bits == 64 else numbers
            self._squares[k].add_products(numbers, numbers)

    def _codes(self, words: Value) -> Value:
        bits = self._dtype.stored_bits
        if not self._shift:
            return words.reinterpreted(ir.IntType(bits))
        each = (
            (words.lane(i) << (self._shift - at)) & (-1 << self._shift)
            for i in range(words.lanes)
            for at in range(0, 32, bits)
        )
        return self._code.vector(list(each))

    def _chunk(self, codes: Value, data: Value, i: int) -> Value:
        """Zero-extended. A CPU widens a narrow chunk soonest by loading it again."""
        dtype = self._dtype
        if self._narrow:
            return codes.shuffle(range(i * CHUNK, (i + 1) * CHUNK)) >> self._shift
        own = data.load(ir.VectorType(codes.element, CHUNK), i, align=1)
        return own.to(ir.IntType(dtype.lane_bits)) & dtype.mask

    def _count(self, codes: Value) -> None:
        dtype = self._dtype
        self._parts.add(self._code.constant(codes.lanes))
        if dtype.is_float and not dtype.mantissa:
            return
        either_sign = dtype.is_float and dtype.special != "fnuz"
        zero = (codes & ((dtype.mask ^ dtype.sign) << self._shift) if either_sign else codes) == 0
        if dtype.parts == 2:
            zero = zero.shuffle(range(0, zero.lanes, 2)) & zero.shuffle(range(1, zero.lanes, 2))
        if self._narrow:
            self._zeros.add(zero.to(I32))
        else:
            bits = zero.reinterpreted(ir.IntType(zero.lanes))
            self._zeros.add(self._code.intrinsic("ctpop", bits).to(I32))

    def finish(self) -> tuple[Value, Totals]:
        """Whether the numbers were ordinary, and if so their totals."""
        code, dtype = self._code, self._dtype
        found = [each.total() for each in self._extremes]
        found = code.vector((found * 2)[:4]) >> self._shift
        found = found.to(ir.IntType(dtype.lane_bits))
        classes = mixer.classify(code, dtype.part, [found])
        odd = mixer.left_out(dtype, found, classes.special)
        ordinary = code.constant(1, I1) if odd is None else ~odd.fold(Value.__or__)
        if dtype.bias > -_TINY_EXPONENT and dtype.bits < 64:
            top = mixer.magnitude(dtype, found).fold(code.maximum)
            ordinary &= ~(top - 1 < dtype.power_of_two(_TINY_EXPONENT))
        keys = mixer.range_keys(code, dtype, classes._replace(special=None))
        zero = code.constant(0)
        return ordinary, _totals(
            code, log.CURRENT,
            [self._checksum.total() + self._parts.total() * mixer.PART_KEY],
            [zero, zero, self._zeros.total().to(I64)],
            [key.fold(code.maximum).to(I64) for key in keys],
            reduce(add, (each.total() for each in self._sketches)),
            [code.constant(0, I32)],
            [reduce(add, (each.total() for each in self._squares)).cast("fpext", F64)],
        )  # fmt: skip


class Careful:
    def __init__(self, code: Code, dtype: DType, rows: RowFormat, *, narrow: bool) -> None:
        self._code, self._dtype, self._rows = code, dtype, rows
        self._elements, self._words = CHUNK // dtype.parts, dtype.stored_bits * CHUNK // 32

        def running(
            kind: ir.Type, lanes: int = self._elements, **how: Callable[..., Value]
        ) -> _Running:
            return _Running(code.constant(0, kind), 1 if narrow else lanes, **how)

        self._counts = [running(I32) for _ in range(log.COUNTS.length)]
        self._keys = [running(ir.IntType(dtype.lane_bits), combine=code.maximum) for _ in range(2)]
        if rows is log.CURRENT:
            self._lanes = 1 if narrow else min(self._words, CHUNK) // 2
            self._checksum, self._parts = running(I64, self._lanes), running(I32)
            self._sketch = _Sketch(code, narrow=narrow)
            self._aside, self._squares = running(I32), running(F64)
        else:
            self._checksums = [running(I32), running(I32)]
            self._buckets = _Running(code.constant(0, F32), version1.BUCKETS)

    def add(self, loaded: Value, chunk: Value, live: Value) -> None:
        """Chunk number `chunk` of the value's parts. Those that are not `live` are zero."""
        code, dtype = self._code, self._dtype
        codes = loaded.to(ir.IntType(dtype.lane_bits)) & dtype.mask
        places = [range(i, CHUNK, dtype.parts) for i in range(dtype.parts)]
        classes, live = (
            mixer.classify(code, dtype, list(map(codes.shuffle, places))),
            live.shuffle(places[0]),
        )
        for count, flags in zip(self._counts, classes[1:4], strict=True):
            if flags is not None:
                count.add((flags & live).to(I32))
        for best, keys in zip(self._keys, mixer.range_keys(code, dtype, classes), strict=True):
            best.add(code.where(live, keys, 0))
        if self._rows is log.CURRENT:
            self._add(classes, chunk, live)
        else:
            position = code.iota(self._elements, I64) + chunk * self._elements
            numbers = [code.to_float(each, dtype.part) for each in classes.codes]
            terms = version1.terms(code, dtype, classes, numbers, position)
            for total, term in zip([*self._checksums, self._buckets], terms, strict=True):
                total.add(code.where(live, term, 0))

    def _add(self, classes: Classes, chunk: Value, live: Value) -> None:
        code, dtype, keys = self._code, self._dtype, Hashed()
        codes = code.interleaved(classes.codes)
        self._parts.add(live.to(I32))
        words = codes.to(ir.IntType(dtype.stored_bits)).reinterpreted(I32)
        for begin in range(0, self._words, CHUNK):
            first, count = chunk * self._words + begin, min(self._words, CHUNK)
            word_keys = mixer.word_key(code.iota(count, I32) + (first % CHUNK).to(I32))
            some = words.shuffle(range(begin, begin + count))
            self._checksum.add(_keyed(some, word_keys, keys.key(first // CHUNK), self._lanes))
        live = code.interleaved([live] * dtype.parts)
        numbers, doubles = code.to_float(codes, dtype.part), code.to_double(codes, dtype.part)
        finite = kept = live
        if classes.special is not None:
            special = code.interleaved([classes.special] * dtype.parts)
            left_out = mixer.left_out(dtype, codes, special)
            position = code.iota(CHUNK, I32) + chunk.to(I32) * CHUNK
            self._aside.add(code.where(left_out, mixer.aside(code, dtype, codes, position), 0))
            finite, kept = live & ~special, live & ~left_out
        self._sketch.add(code.where(kept, numbers, 0), keys.weights(chunk))
        doubles = code.where(finite, doubles, 0)
        self._squares.add_products(doubles, doubles)

    def totals(self) -> Totals:
        code = self._code
        both = ([each.total().to(I64) for each in sums] for sums in (self._counts, self._keys))
        if self._rows is not log.CURRENT:
            lanes = [each.total() for each in self._checksums]
            return _totals(code, self._rows, lanes, *both, self._buckets.vector())
        parts = self._parts.total().to(I64) * self._dtype.parts
        checksum = self._checksum.total() + parts * mixer.PART_KEY
        extras = [self._aside.total()], [self._squares.total()]
        return _totals(code, self._rows, [checksum], *both, self._sketch.total(), *extras)

    def add_run(self, load: Callable[[Value, Value], Value], position: Value, count: Value) -> None:
        """`count` parts from part number `position` on. `load` takes the index in the run of a
        chunk's first part, which may be negative, and which of the chunk's parts are in the run."""
        code = self._code
        with code.count(position // CHUNK, (position + count + (CHUNK - 1)) // CHUNK) as chunk:
            first = chunk * CHUNK - position
            live = code.iota(CHUNK, I32) + first.to(I32) < count.to(I32)
            self.add(load(first, live), chunk, live)
