"""Evaluating single ops in float64 beside the real program, on the inputs that they really had.

Each measurement is a scalar op that nothing reads, named so that a trace can select it. The log
then carries it out of loops, branches and shards.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from enum import StrEnum, auto

from jax.extend.mlir import ir

from hlosum.dialects.mlir import builder
from hlosum.dialects.mlir.builder import Tensor
from hlosum.formats.dtypes import DType
from hlosum.rewrite.reference import bounds, numbers, roles
from hlosum.rewrite.reference.listing import Listing
from hlosum.rewrite.reference.roles import Role
from hlosum.rewrite.reference.widening import Widening

PREFIX = "hlosum.measure"


class Measure(StrEnum):
    ELEMENTS = auto()
    """How many there are; for a float, those that are not zero in exact arithmetic."""
    OUTSIDE = auto()
    """How many are too large for the dtype, or out of bounds."""
    EXTREME = auto()
    """The largest magnitude; for indices, of those out of bounds."""
    LIMIT = auto()
    """The size of the axis that those indices leave."""
    TINY = auto()
    """How many are below the smallest normal number."""
    FLUSHED = auto()
    """How many of those become zero."""
    ERROR = auto()
    """The relative error of the real result."""
    CANCELLATION = auto()
    """How many times larger the operands are than their sum or difference."""
    ABSORBED = auto()
    """How many sums come out as one operand, though the other is not zero."""
    SLACK = auto()
    """The largest error of a long sum, relative to the sum of its terms' magnitudes."""


def measured(module: ir.Module, sites: Iterable[int], indexing: Iterable[int]) -> ir.Module:
    return _Measuring(Listing(module), set(sites), set(indexing)).apply()


def meaning(name: str) -> tuple[int, Measure]:
    """The site and the measure that a record's name stands for."""
    *_, site, measure = name.split("/")
    return int(site), Measure(measure)


class _Measuring(Widening):
    def __init__(self, listing: Listing, sites: set[int], indexing: set[int]) -> None:
        super().__init__(listing, ())
        self._sites, self._indexing = sites, indexing

    def visit(self, op: ir.Operation, site: int) -> None:
        if site in self._indexing:
            _label(site, _of_indices(bounds.Bounds(self.listing, site)))
        elif site in self._sites and self.listing.sites[site].size:
            dtype, exact = self.listing.dtype(site), self._exact(op)
            with ir.InsertionPoint.after(op):
                if not dtype.is_float:
                    _label(site, _of_integers(exact, dtype))
                    return
                real = Tensor(op.results[0]).convert(exact.element)
                _label(site, _of_floats(exact, real, dtype))
                if op.name in roles.ADDITIONS:
                    terms = [Tensor(each).convert(exact.element) for each in op.operands]
                    _label(site, _of_addition(exact, numbers.rounded(exact, dtype), *terms))
                elif dtype.parts == 1 and op.name in roles.PRODUCTS | roles.SUMS:
                    scale = self._exact(op, magnitudes=True) + numbers.smallest_normal(dtype)
                    slack = numbers.magnitude(real - exact).apply("divide", scale)
                    _label(site, [(Measure.SLACK, _largest(slack))])

    def _exact(self, op: ir.Operation, *, magnitudes: bool = False) -> Tensor:
        operands = [
            Tensor(each).apply("abs").value if magnitudes and roles.is_float(each) else each
            for each in op.operands
        ]
        copy = op.clone().operation
        for number, operand in enumerate(operands):
            copy.operands[number] = operand
        self.widen(copy, Role.ROUNDS, chosen=True)
        return Tensor(copy.results[0])


def _label(site: int, values: Iterable[tuple[Measure, Tensor]]) -> None:
    for measure, value in values:
        number = value.convert("f64")
        with ir.Location.name(f"{PREFIX}/{site}/{measure}"):
            number.apply("abs")


def _of_indices(limits: bounds.Bounds) -> Iterator[tuple[Measure, Tensor]]:
    windows = limits.windows_outside
    yield Measure.ELEMENTS, builder.constant(math.prod(windows.shape), "f64")
    yield Measure.OUTSIDE, _count(windows)
    beyond = limits.outside & (limits.starts > 0)
    yield Measure.EXTREME, _largest(builder.where(beyond, limits.starts, 0))
    yield Measure.LIMIT, _largest(builder.where(limits.outside, limits.sizes, 0))


def _of_integers(exact: Tensor, dtype: DType) -> Iterator[tuple[Measure, Tensor]]:
    outside = ~(numbers.rounded(exact, dtype) == exact)
    yield Measure.ELEMENTS, builder.constant(math.prod(exact.shape), "f64")
    yield Measure.OUTSIDE, _count(outside)
    yield Measure.EXTREME, _largest(builder.where(outside, exact.apply("abs"), 0))


def _of_floats(exact: Tensor, real: Tensor, dtype: DType) -> Iterator[tuple[Measure, Tensor]]:
    size, held = _finite(numbers.magnitude(exact)), numbers.rounded(exact, dtype)
    present = size > 0
    yield Measure.ELEMENTS, _count(present)
    yield Measure.OUTSIDE, _count(size > numbers.largest(dtype))
    yield Measure.EXTREME, _largest(size)
    yield Measure.TINY, _count(present & (size < numbers.smallest_normal(dtype)))
    yield Measure.FLUSHED, _count(present & (numbers.magnitude(held) == 0))
    yield Measure.ERROR, _norm(real - exact).apply("divide", _norm(exact))


def _of_addition(
    exact: Tensor, held: Tensor, a: Tensor, b: Tensor
) -> Iterator[tuple[Measure, Tensor]]:
    smaller = _norm(a).apply("minimum", _norm(b))
    yield Measure.CANCELLATION, smaller.apply("divide", _norm(exact))
    sizes = [numbers.magnitude(each) for each in (a, b)]
    larger, other = (sizes[0].apply(name, sizes[1]) for name in ("maximum", "minimum"))
    yield Measure.ABSORBED, _count((numbers.magnitude(held) == larger) & (other > 0))


def _finite(size: Tensor) -> Tensor:
    return builder.where(size.apply("is_finite", element="i1"), size, 0)


def _whole(value: Tensor, how: str) -> Tensor:
    return builder.reduce([value], [how], range(len(value.shape)))[0]


def _count(mask: Tensor) -> Tensor:
    return _whole(mask.convert("f64"), "add")


def _largest(size: Tensor) -> Tensor:
    return _whole(_finite(size.convert("f64")), "maximum")


def _norm(value: Tensor) -> Tensor:
    size = _finite(numbers.magnitude(value))
    return _whole(size * size, "add").apply("sqrt")
