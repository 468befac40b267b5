"""The real program with a few ops changed, to see whether that cures it."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial

from jax.extend.mlir import ir

from hlosum.dialects.mlir.builder import Tensor
from hlosum.formats.dtypes import DType
from hlosum.rewrite.reference import numbers, roles
from hlosum.rewrite.reference.listing import Listing
from hlosum.rewrite.reference.roles import Role
from hlosum.rewrite.reference.widening import FLOAT64, Widening


def widened(module: ir.Module, sites: Iterable[int], floats: DType) -> ir.Module:
    """Those sites are in `floats`, or in int64."""
    return Widening(Listing(module), sites, floats).apply()


def unbounded(module: ir.Module, sites: Iterable[int]) -> ir.Module:
    """Those sites have float64's range, and as few digits as before."""
    return _Unbounded(Listing(module), sites).apply()


def isolated(module: ir.Module, sites: Iterable[int], floats: DType | None) -> ir.Module:
    """Barriers keep the compiler from combining those sites' ops with any other.

    With `floats`, the ops that round are in that type too.
    """
    listing, sites = Listing(module), set(sites)
    rounding = sites.intersection(listing.with_role(Role.ROUNDS))
    return _Isolated(listing, rounding if floats else (), floats or FLOAT64, sites).apply()


class _Unbounded(Widening):
    def visit(self, op: ir.Operation, site: int) -> None:
        super().visit(op, site)
        if site in self.chosen and (dtype := self.listing.dtype(site)).parts == 1:
            self.change(op.results[0], partial(numbers.with_digits, bits=dtype.mantissa or 0))


class _Isolated(Widening):
    def __init__(
        self, listing: Listing, chosen: Iterable[int], floats: DType, fenced: set[int]
    ) -> None:
        super().__init__(listing, chosen, floats)
        self._fenced = fenced

    def visit(self, op: ir.Operation, site: int) -> None:
        if site in self._fenced:
            for number, operand in enumerate(op.operands):
                if roles.dtype_of(operand):
                    op.operands[number] = self.like(operand, _fence(Tensor(operand)).value)
        super().visit(op, site)
        for result in op.results if site in self._fenced else ():
            if roles.dtype_of(result):
                self.change(result, _fence)


def _fence(value: Tensor) -> Tensor:
    return value.apply("optimization_barrier")
