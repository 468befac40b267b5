"""The checksum and the log in plain StableHLO: for any backend, and for sharded values."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce
from operator import add

import numpy as np
from jax.extend.mlir import ir

from hlosum.dialects.mlir import builder
from hlosum.dialects.mlir import module as mlir
from hlosum.dialects.mlir.builder import Tensor
from hlosum.formats import log, mixer, version1
from hlosum.formats.dtypes import DType
from hlosum.formats.log import RowFormat
from hlosum.formats.mixer import CHUNK, Classes
from hlosum.rewrite import elements
from hlosum.rewrite.elements import STABLEHLO

Terms = dict[int, Tensor]
"""What each element adds to the number at each word of a row."""


class Measurer:
    """Calls one function per type of value, which it adds to the module on first use."""

    def __init__(self, module: ir.Module, rows: RowFormat) -> None:
        self._module, self._rows = module, rows
        self._names: dict[tuple[ir.Type, bool], ir.Attribute] = {}

    def row(self, value: ir.Value | None, *, sharded: bool) -> Tensor:
        """The untagged `[1, words]` row of a value, or of a marker."""
        if value is None or 0 in value.type.shape:
            return builder.constant(np.zeros((1, self._rows.words)), "ui32")
        result, key = builder.tensor_type((1, self._rows.words), "ui32"), (value.type, sharded)
        if key not in self._names:
            name = f"hlosum_measure_{len(self._names)}"
            self._names[key] = ir.FlatSymbolRefAttr.get(name)
            kind = ir.TypeAttr.get(ir.FunctionType.get([value.type], [result]))
            with ir.InsertionPoint(self._module.body):
                function = builder.emit(
                    "func.func",
                    [],
                    [],
                    1,
                    sym_name=name,
                    sym_visibility="private",
                    function_type=kind,
                )
            with ir.InsertionPoint(function.regions[0].blocks.append(value.type)):
                row = _row(Tensor(mlir.body(function).arguments[0]), self._rows, sharded)
                builder.emit("func.return", [row.value], [])
        return Tensor(builder.emit("func.call", [value], [result], callee=self._names[key]).result)


def _row(value: Tensor, rows: RowFormat, sharded: bool) -> Tensor:
    dtype, position, parts = (
        elements.dtype_of(value),
        elements.positions(value.shape),
        elements.parts_of(value),
    )
    classes = mixer.classify(
        STABLEHLO, dtype, [elements.code_of(x, dtype.lane_bits) for x in parts]
    )
    terms = dict(
        zip((log.MIN_KEY, log.MAX_KEY), mixer.range_keys(STABLEHLO, dtype, classes), strict=True)
    )
    for word, flags in ((log.NAN, classes.nan), (log.INF, classes.inf), (log.ZERO, classes.zero)):
        if flags is not None:
            terms[word] = flags.convert(position.element)
    numbers, total = (
        [part.convert("f32") for part in parts],
        _stacked_totals if sharded else _totals,
    )
    if rows is log.CURRENT:
        totals = total(terms | _terms(dtype, classes, numbers, position))
        totals[log.SQUARES] = _squares(
            parts if dtype.bits == 64 and dtype.is_float else numbers, classes, total
        )
    else:
        totals = total(terms | _terms_of_version_1(dtype, classes, numbers, position))

    words = dict.fromkeys(range(rows.words), builder.constant([[0]], "ui32"))
    for word, number in totals.items():
        number = number.reshape(1, 1)
        if number.element == "ui64":
            words[word], words[word + 1] = number.convert("ui32"), (number >> 32).convert("ui32")
        else:
            words[word] = number.bitcast("ui32")
    return builder.concatenate(list(words.values()), 1)


def _terms(dtype: DType, classes: Classes, numbers: Sequence[Tensor], position: Tensor) -> Terms:
    found: dict[int, list[Tensor]] = {word: [] for word in (log.CHECKSUM, log.ASIDE)}
    count = math.prod(position.shape) * dtype.parts
    wide = position.convert("ui64" if count * dtype.stored_bits >= 2**35 else position.element)
    for i, (code, number) in enumerate(zip(classes.codes, numbers, strict=True)):
        part = wide * dtype.parts + i if dtype.parts > 1 else wide
        found[log.CHECKSUM].append(_keyed(dtype, code, part) + mixer.PART_KEY)
        if (left_out := mixer.left_out(dtype, code, classes.special)) is not None:
            aside = mixer.aside(STABLEHLO, dtype, code, part.convert("ui32"))
            found[log.ASIDE].append(builder.where(left_out, aside, 0))
            number = builder.where(left_out, 0, number)
        place = (part & (CHUNK - 1)).convert("ui32")
        rotated = _rotated(number, place & 3, mixer.weights(STABLEHLO, (part >> 4).convert("ui32")))
        for first in range(0, min(CHUNK, count), 4):
            mine = place >> 2 == first // 4
            for word, term in enumerate(rotated, log.SKETCH + first):
                found.setdefault(word, []).append(builder.where(mine, term, 0))
    return {word: reduce(add, each) for word, each in found.items() if each}


def _keyed(dtype: DType, code: Tensor, part: Tensor) -> Tensor:
    """A part's words, or its share of one, times their keys."""
    width, wide = dtype.stored_bits // 8, code.convert("ui64")
    byte = part * width
    place = (byte >> 2).convert("ui32") & (CHUNK - 1)
    if width == 8:
        words = [wide & 0xFFFFFFFF, wide >> 32]
    else:
        words = [wide << ((byte & 3) * 8).convert("ui64")]
    keyed = (word * mixer.word_key(place + i).convert("ui64") for i, word in enumerate(words))
    return reduce(add, keyed) * mixer.chunk_key(STABLEHLO, (byte >> 6).convert("ui32"))


def _rotated(number: Tensor, place: Tensor, weights: Sequence[Tensor]) -> list[Tensor]:
    """What the part at `place` of its four adds to each of their four sums."""
    is_at = [place == j for j in range(3)]
    signed = {1: weights, -1: [weight.apply("negate") for weight in weights]}
    terms = []
    for m in range(4):
        *others, weight = (signed[mixer.ROTATION[j][j ^ m]][j ^ m] for j in range(4))
        for here, other in zip(is_at, others, strict=True):
            weight = builder.where(here, other, weight)
        terms.append(number * weight)
    return terms


def _squares(parts: Sequence[Tensor], classes: Classes, total: Callable[[Terms], Terms]) -> Tensor:
    """The bits of their sum as a float64, which a backend need not have unless the value is one."""
    if classes.special is not None:
        parts = [builder.where(classes.special, 0, part) for part in parts]

    def summed(scaled: Sequence[Tensor]) -> Tensor:
        return total({log.SQUARES: reduce(add, (x * x for x in scaled))})[log.SQUARES].reshape()

    if parts[0].element == "f64":
        return summed(parts).bitcast("ui64")
    exponents = reduce(STABLEHLO.maximum, (part.bitcast("ui32") << 1 >> 24 for part in parts))
    top = total({log.MAX_KEY: exponents})[log.MAX_KEY].reshape()
    top = top.apply("minimum", top.like(253))
    scale = ((top.like(254) - top) << 23).bitcast("f32")
    bits = summed([part * scale for part in parts]).bitcast("ui32").convert("ui64")
    rebias = (top.convert("ui64") * 2 + (1023 - 3 * 127)) << 52
    return builder.where(bits == 0, 0, (bits << 29) + rebias)


def _terms_of_version_1(
    dtype: DType, classes: Classes, numbers: Sequence[Tensor], position: Tensor
) -> Terms:
    low, high, signed = version1.terms(STABLEHLO, dtype, classes, numbers, position.convert("ui64"))
    bucket = position & (version1.BUCKETS - 1)
    sums = {log.SKETCH + i: builder.where(bucket == i, signed, 0) for i in range(version1.BUCKETS)}
    return {log.CHECKSUM: low, log.CHECKSUM + 1: high, **sums}


def _combiner(word: int) -> str:
    return "maximum" if word in (log.MIN_KEY, log.MAX_KEY) else "add"


def _totals(fields: Terms) -> Terms:
    """One pass over the elements."""
    axes = range(len(next(iter(fields.values())).shape))
    totals = builder.reduce(list(fields.values()), list(map(_combiner, fields)), axes)
    return dict(zip(fields, totals, strict=True))


def _stacked_totals(fields: Terms) -> Terms:
    """The partitioner all-gathers for a reduction of several inputs, and all-reduces for one."""
    groups: dict[tuple[str, str], list[int]] = {}
    for word, term in fields.items():
        groups.setdefault((term.element, _combiner(word)), []).append(word)
    totals: dict[int, Tensor] = {}
    for (_, combiner), words in groups.items():
        stack = builder.concatenate([fields[w].reshape(1, *fields[w].shape) for w in words])
        (reduced,) = builder.reduce([stack], [combiner], range(1, len(stack.shape)))
        totals |= {word: reduced.slice([i], [1]) for i, word in enumerate(words)}
    return totals


def tagged(rows: Sequence[Tensor], sites: Sequence[int]) -> Tensor:
    """One block of rows. Writing them together compiles four times faster than one by one."""
    tags = np.zeros((len(sites), rows[0].shape[1]), np.uint32)
    tags[:, log.TAG] = np.add(sites, 1)
    return builder.concatenate(rows) | builder.constant(tags, "ui32")


def append(the_log: Tensor, block: Tensor, capacity: int, rows: RowFormat) -> Tensor:
    """Write up to `BATCH` rows at the cursor, and fold those that do not fit into the header."""
    count, head = block.shape[0], the_log.slice((0, 0), (1, log.CHECKSUM + 2))
    head = head.apply("optimization_barrier")
    cursor = head.slice((0, log.CURSOR), (1, 1)).reshape()
    position = builder.iota((count + 1, 1), 0) + cursor
    weight = builder.where(position >= capacity, position * 2 + 1, 0)
    weight = builder.where(builder.iota(weight.shape, 0) == count, 1, weight).convert("ui64")
    # The header's digest is one more row of the sum, in two lanes that carry into each other.
    both = builder.concatenate([block.slice((0, 0), (count, head.shape[1])), head])
    low, high = (both.slice((0, log.CHECKSUM + i), weight.shape).convert("ui64") for i in (0, 1))
    lanes = [low | (high << 32)] if rows.checksum.length == 1 else [low, high]
    digest = builder.reduce([lane * weight for lane in lanes], ["add"] * len(lanes), [0])
    digest = [digest[0], digest[0] >> 32] if len(digest) == 1 else digest
    moved = (cursor + count).apply("minimum", cursor.like(log.CURSOR_MAX))
    fields = moved, head.slice((0, log.STAMP), (1, 1)), *digest
    head = builder.concatenate([each.convert("ui32").reshape(1, 1) for each in fields], 1)
    start = cursor.apply("minimum", cursor.like(capacity)) + log.HEAD
    return the_log.update(block, (start, 0)).update(head, (0, 0))
