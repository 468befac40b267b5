"""The mixer over LLVM vectors: the running sums of a CPU's tile or of a CUDA thread.

`Quick` takes whole blocks on the assumption that their numbers are ordinary, and afterwards says
whether they were. `Careful` takes anything, a chunk at a time.

Each sum takes one register of `width` bits: a CPU's vector, or a CUDA thread's word. A longer
vector of terms is added a register at a time.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce
from operator import add, or_
from typing import Any, Protocol

from llvmlite import ir

from hlosum.formats import log, mixer, reference, version1
from hlosum.formats.dtypes import DType
from hlosum.formats.log import RowFormat
from hlosum.formats.mixer import CHUNK, Classes
from hlosum.formats.plan import Variant
from hlosum.gpu_runtime.kernel import Totals
from hlosum.gpu_runtime.llvm import F32, F64, I1, I32, I64, Code, Value, Variable

THREAD = 32
"""The `width` of a CUDA thread."""

_WORD = 2**32 - 1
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


def _pieces(vector: Value, lanes: int) -> list[Value]:
    """Of `lanes` lanes each. One lane is a scalar."""
    if lanes == 1:
        return [vector.lane(i) for i in range(vector.lanes)] if vector.lanes else [vector]
    return [vector.shuffle(range(i, i + lanes)) for i in range(0, vector.lanes, lanes)]


class _Running(Variable):
    """A sum or an extreme of vectors, kept in `lanes` lanes."""

    def __init__(
        self, first: Value, lanes: int, combine: Callable[[Value, Value], Value] = add
    ) -> None:
        super().__init__(first.splat(lanes) if lanes > 1 else first)
        self._lanes, self._combine = max(1, lanes), combine

    def add(self, terms: Value) -> None:
        self.set(reduce(self._combine, _pieces(terms, self._lanes), self.get()))

    def add_products(self, a: Value, b: Value) -> None:
        for x, y in zip(_pieces(a, self._lanes), _pieces(b, self._lanes), strict=True):
            self.set(a.code.intrinsic("fmuladd", x, y, self.get()))

    def total(self) -> Value:
        value = self.get()
        return value.fold(self._combine) if value.lanes else value


def _rotated(parts: Value, k: int) -> Value:
    """The parts in the places, and with the signs, that weight `k` gives them."""
    signs = [mixer.ROTATION[(place ^ k) % 4][k] for place in range(CHUNK)]
    moved = parts.shuffle([place ^ k for place in range(CHUNK)])
    return moved * parts.code.constant(list(map(float, signs)), ir.VectorType(F32, CHUNK))


class _Sketch:
    """A CPU rotates its sums at the end. To a GPU a rotation is only a choice of registers."""

    def __init__(self, code: Code, width: int) -> None:
        zero = code.constant(0, F32)
        self.sums = [_Running(zero, CHUNK) for _ in range(1 if width == THREAD else 4)]

    def add(self, parts: Value, weights: Sequence[Value]) -> None:
        for k, weight in enumerate(weights):
            if len(self.sums) == 1:
                self.sums[0].add_products(_rotated(parts, k), weight.splat(CHUNK))
            else:
                self.sums[k].add_products(parts, weight.splat(CHUNK))

    def total(self) -> Value:
        return reduce(add, (_rotated(each.get(), k) for k, each in enumerate(self.sums)))


class _Checksum:
    """A CPU multiplies only 32 bits by 32, so it keeps the two cross terms in a sum apart."""

    def __init__(self, code: Code, width: int, words: int = CHUNK) -> None:
        self._lanes = min(width // 64, words // 2)
        self.low = _Running(code.constant(0), self._lanes)
        self.cross = _Running(code.constant(0, I32), 2 * self._lanes)

    def add(self, words: Value, word_keys: Value, key: Value) -> None:
        if not self._lanes:
            self.low.add(reduce(add, _pieces(words.to(I64) * word_keys.to(I64), 1)) * key)
            return
        pairs, keys = words.reinterpreted(I64), word_keys.reinterpreted(I64)
        terms = (pairs & _WORD) * (keys & _WORD) + (pairs >> 32) * (keys >> 32)
        inner, key = reduce(add, _pieces(terms, self._lanes)), key.splat(self._lanes)
        self.low.add((inner & _WORD) * (key & _WORD))
        swapped = key.reinterpreted(I32).shuffle([i ^ 1 for i in range(2 * self._lanes)])
        self.cross.add(inner.reinterpreted(I32) * swapped)

    def total(self, parts: Value) -> Value:
        return self.low.total() + (self.cross.total().to(I64) << 32) + parts * mixer.PART_KEY


def _totals(code: Code, rows: RowFormat, *numbers: Value | list[Value]) -> Totals:
    """From each field's vector or list of scalars, in the format's order."""
    vectors = (code.vector(each) if isinstance(each, list) else each for each in numbers)
    return dict(zip(rows.fields, vectors, strict=True))


class Quick:
    """Whole blocks, of which there must be at least one. Each goes through both `passes`."""

    def __init__(self, code: Code, dtype: DType, width: int) -> None:
        self._code, self._dtype, self._width = code, dtype, width
        # With fewer than 8 registers of sums, a CPU waits for one addition before the next.
        sets = range(2 if width >= 32 * CHUNK and block_parts(dtype) > CHUNK else 1)
        self._sketches = [_Sketch(code, width) for _ in sets]
        square = code.constant(0, F64 if dtype.bits == 64 else F32)
        self._squares = [_Running(square, 1 if width == THREAD else CHUNK) for _ in sets]
        self._checksum = _Checksum(code, width)
        self._nonzero = _Running(code.constant(0, I32), 1)
        # A GPU has no narrow lanes, and its codes stand at the top of a word, as a float's would.
        self._shift = dtype.lane_bits - dtype.stored_bits if width == THREAD else 0
        kind = ir.IntType(dtype.stored_bits + self._shift)
        top = 1 << (kind.width - 1)
        starts = {"smax": top, "smin": top - 1} if dtype.signed else {"umin": -1}
        starts |= {"umax": 0} if dtype.is_float or not dtype.signed else {}
        self._extremes = [
            _Running(code.constant(n, kind), width // kind.width, partial(code.intrinsic, name))
            for name, n in starts.items()
        ]
        """Among these elements are the least and the greatest, and any NaN or inf."""

    def passes(self) -> list[tuple[Callable[[Value, Value, Keys, int], None], list[_Running]]]:
        """Each with its vector sums. It takes a block's address, number, keys and alignment."""
        sketches = [each for sketch in self._sketches for each in sketch.sums]
        return [
            (self._add_words, [self._checksum.low, self._checksum.cross, *self._extremes]),
            (self._add_numbers, [*sketches, *self._squares]),
        ]

    def _add_words(self, data: Value, block: Value, keys: Keys, align: int) -> None:
        """The checksum, range and count."""
        code, words = self._code, self._words(data, align)
        word_keys = code.constant(reference.WORD_KEYS.tolist(), ir.VectorType(I32, CHUNK))
        for i, some in enumerate(chunks := _pieces(words, CHUNK)):
            self._checksum.add(some, word_keys, keys.key(block * len(chunks) + i))
        codes = self._codes(words)
        for extreme in self._extremes:
            extreme.add(codes)
        self._nonzero.add(self._count_nonzero(codes))

    def _add_numbers(self, data: Value, block: Value, keys: Keys, align: int) -> None:
        """The sketch and the squares."""
        code, dtype = self._code, self._dtype
        for i, own in enumerate(chunks := self._chunks(data, align)):
            numbers, k = code.to_float(own, dtype.part), i % len(self._sketches)
            self._sketches[k].add(numbers, keys.weights(block * len(chunks) + i))
            numbers = code.to_double(own, dtype.part) if dtype.bits == 64 else numbers
            self._squares[k].add_products(numbers, numbers)

    def _words(self, data: Value, align: int) -> Value:
        count = block_parts(self._dtype) * self._dtype.stored_bits // 32
        words = data.load(ir.VectorType(I32, count), align=align)
        return words & 0x01010101 if self._dtype.name == "bool" else words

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

    def _chunks(self, data: Value, align: int) -> list[Value]:
        """Zero-extended. A CPU widens a narrow chunk soonest as it loads it."""
        dtype = self._dtype
        if self._width == THREAD:
            return _pieces(self._codes(self._words(data, align)) >> self._shift, CHUNK)
        kind = ir.VectorType(ir.IntType(dtype.stored_bits), CHUNK)
        loaded = (data.load(kind, i, align) for i in range(block_parts(dtype) // CHUNK))
        return [each.to(ir.IntType(dtype.lane_bits)) & dtype.mask for each in loaded]

    def _count_nonzero(self, codes: Value) -> Value:
        code, dtype = self._code, self._dtype
        if dtype.is_float and not dtype.mantissa:
            return code.constant(codes.lanes, I32)
        either_sign = dtype.is_float and dtype.signed and dtype.special != "fnuz"
        if self._width == THREAD and codes.element == I32 and dtype.parts == 1:
            # From sm_90 on this pair is one instruction. LLVM would make three of it.
            words = _pieces(codes, 1)
            words = [code.ptx("add.u32 $0, $1, $1;", x) for x in words] if either_sign else words
            return reduce(add, (code.ptx("min.u32 $0, $1, 1;", x) for x in words))
        sizes = codes & ((dtype.mask ^ dtype.sign) << self._shift) if either_sign else codes
        if dtype.parts == 2:
            sizes = reduce(or_, (sizes.shuffle(range(i, sizes.lanes, 2)) for i in (0, 1)))
        if self._width == THREAD:
            return reduce(add, _pieces((sizes != 0).to(I32), 1))
        lanes = min(sizes.lanes, 32 if dtype.bits == 16 else self._width // sizes.element.width)
        masks = ((each == 0).reinterpreted(ir.IntType(lanes)) for each in _pieces(sizes, lanes))
        zeros = reduce(add, (code.intrinsic("ctpop", each).to(I32) for each in masks))
        return code.constant(sizes.lanes, I32) - zeros

    def finish(self, blocks: Value) -> tuple[Value, Totals]:
        """Whether the numbers were ordinary, and if so their totals."""
        code, dtype = self._code, self._dtype
        extremes = [each.total() for each in self._extremes]
        found = code.vector((extremes * 2)[:4]) >> self._shift
        found = found.to(ir.IntType(dtype.lane_bits))
        classes = mixer.classify(code, dtype.part, [found])
        odd = mixer.left_out(dtype, found, classes.special)
        ordinary = code.constant(1, I1) if odd is None else ~odd.fold(Value.__or__)
        if dtype.bias > -_TINY_EXPONENT and dtype.bits < 64:
            top = mixer.magnitude(dtype, found).fold(code.maximum)
            ordinary &= ~(top - 1 < dtype.power_of_two(_TINY_EXPONENT))
        keys = mixer.range_keys(code, dtype, classes._replace(special=None))
        zero, parts = code.constant(0), blocks * block_parts(dtype)
        return ordinary, _totals(
            code, log.CURRENT,
            [self._checksum.total(parts)],
            [zero, zero, parts // dtype.parts - self._nonzero.total().to(I64)],
            [key.fold(code.maximum).to(I64) for key in keys],
            reduce(add, (each.total() for each in self._sketches)),
            [code.constant(0, I32)],
            [reduce(add, (each.total() for each in self._squares)).cast("fpext", F64)],
        )  # fmt: skip


class Careful:
    def __init__(self, code: Code, dtype: DType, rows: RowFormat, width: int) -> None:
        self._code, self._dtype, self._rows = code, dtype, rows
        self._elements, self._words = CHUNK // dtype.parts, dtype.stored_bits * CHUNK // 32

        def running(kind: Any, combine: Callable[[Value, Value], Value] = add) -> _Running:
            lanes = width // (32 if kind == I32 else 64)
            return _Running(code.constant(0, kind), min(lanes, self._elements), combine)

        self._counts = [running(I32) for _ in range(log.COUNTS.length)]
        self._keys = [running(ir.IntType(dtype.lane_bits), code.maximum) for _ in range(2)]
        if rows is log.CURRENT:
            self._checksum, self._parts = _Checksum(code, width, self._words), running(I32)
            self._sketch = _Sketch(code, width)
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
            self._checksum.add(some, word_keys, keys.key(first // CHUNK))
        live = code.interleaved([live] * dtype.parts)
        numbers, doubles = code.to_float(codes, dtype.part), code.to_double(codes, dtype.part)
        finite = kept = live
        if classes.special is not None:
            special = code.interleaved([classes.special] * dtype.parts)
            left_out = mixer.left_out(dtype, codes, special)
            assert left_out is not None
            position = code.iota(CHUNK, I32) + chunk.to(I32) * CHUNK
            self._aside.add(code.where(left_out, mixer.aside(code, dtype, codes, position), 0))
            finite, kept = live & ~special, live & ~left_out
        self._sketch.add(code.where(kept, numbers, 0), keys.weights(chunk))
        doubles = code.where(finite, doubles, 0)
        self._squares.add_products(doubles, doubles)

    def absorb(self, totals: Totals) -> None:
        """Take over a CUDA thread's quick totals, which then need no registers of their own."""
        self._checksum.low.add(totals[self._rows.checksum])
        for field, sums in ((log.COUNTS, self._counts), (log.KEYS, self._keys)):
            for i, each in enumerate(sums):
                each.add(totals[field].lane(i).to(each.get().element))
        self._sketch.sums[0].add(totals[self._rows.sketch])
        self._squares.add(totals[log.SUM_OF_SQUARES])

    def totals(self) -> Totals:
        code = self._code
        both = ([each.total().to(I64) for each in sums] for sums in (self._counts, self._keys))
        if self._rows is not log.CURRENT:
            lanes = [each.total() for each in self._checksums]
            return _totals(code, self._rows, lanes, *both, self._buckets.get())
        checksum = self._checksum.total(self._parts.total().to(I64) * self._dtype.parts)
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
