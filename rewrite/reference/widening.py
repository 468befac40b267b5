"""Having chosen ops compute in a wider type, and keep it.

    %2 = add %0, %1 : bf16            %2 = add (convert %0), (convert %1) : f32
    %3 = reshape %2 : bf16      ->    %3 = reshape %2 : f32
    %4 = tanh %3 : bf16               %4 = convert (tanh %3 : f32) : bf16

A wide value stays wide through ops that only move it, and through loops, branches and shards. The
first op that computes with it does so in the wide type, and then rounds as it always did.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from jax.extend.mlir import ir

from hlosum.dialects.mlir import builder, meshes
from hlosum.dialects.mlir import module as mlir
from hlosum.dialects.mlir.builder import Tensor
from hlosum.formats import dtypes
from hlosum.formats.dtypes import DType
from hlosum.rewrite.op import trips
from hlosum.rewrite.op.probes import reroute
from hlosum.rewrite.reference import roles
from hlosum.rewrite.reference.listing import Listing
from hlosum.rewrite.reference.roles import Role

FLOAT32, FLOAT64, INT64 = (dtypes.BY_NAME[name] for name in ("float32", "float64", "int64"))


class Widening:
    """One pass over a listing's module. Subclasses add ops around each op that has a site."""

    def __init__(self, listing: Listing, chosen: Iterable[int], floats: DType = FLOAT64) -> None:
        self.listing, self.chosen, self._floats = listing, set(chosen), floats
        self._was: dict[ir.Value, ir.Type] = {}
        """The original type of each value that is wide."""

        def stays_wide(source: int, user: int) -> bool:
            typed = listing.sites[user].dtype and listing.hands_on(user)
            return bool(typed) and listing.dtype(source).is_float == listing.dtype(user).is_float

        self._reached = listing.downstream(self.chosen, stays_wide)

    def apply(self) -> ir.Module:
        module = self.listing.module
        with module.context, ir.Location.unknown():
            self.block(mlir.body(mlir.entry(module)))
            mlir.retype(mlir.entry(module))
        return module

    def visit(self, op: ir.Operation, site: int) -> None:
        """Called with the insertion point before `op`, once its operands have their final types."""
        self.widen(op, self.listing.roles[site], chosen=site in self.chosen)

    def block(self, block: ir.Block) -> None:
        for op in mlir.operations(block)[:-1]:
            site = next((self.listing.site_of[r] for r in op.results if self._has_site(r)), None)
            with ir.InsertionPoint(op), op.location:
                if op.name == "stablehlo.while":
                    self.loop(op)
                elif op.name in ("stablehlo.case", "stablehlo.if"):
                    self._branches(op)
                elif op.name == meshes.MANUAL and mlir.body(op) in self.listing.entered:
                    self.manual(op)
                elif site is None:
                    self.unlisted(op)
                else:
                    self.visit(op, site)

    def _has_site(self, value: ir.Value) -> bool:
        return value in self.listing.site_of

    def unlisted(self, op: ir.Operation) -> None:
        """An op with no recorded result, such as a callback that prints."""
        self.widen(op, Role.GIVEN, chosen=False)

    def original(self, value: ir.Value) -> ir.Type:
        return self._was.get(value, value.type)

    def _wider(self, kind: ir.Type) -> ir.Type:
        described = builder.describe(kind)
        if described is None or described[1].bits in (1, 64):
            return kind
        shape, dtype = described
        if dtype.is_float and dtype.bits >= self._floats.bits:
            return kind
        wide = dtypes.BY_NAME["complex128"] if dtype.parts == 2 else self._floats
        return builder.tensor_type(shape, (wide if dtype.is_float else INT64).mlir)

    def _make_wide(self, value: ir.Value) -> None:
        if (wider := self._wider(value.type)) != value.type:
            self._was[value] = value.type
            value.set_type(wider)

    def _pass(self, op: ir.Operation, number: int, *, wide: bool) -> None:
        """Give an op its operand in the wide type, or in the original one."""
        value = op.operands[number]
        wanted = self._wider(value.type) if wide else self.original(value)
        if wanted != value.type:
            with ir.InsertionPoint(op):
                op.operands[number] = builder.emit("convert", [value], [wanted]).result
            if wide:
                self._was[op.operands[number]] = value.type

    def change(self, value: ir.Value, how: Callable[[Tensor], Tensor]) -> ir.Value:
        """Have all that read an op's result read `how(result)`."""
        with ir.InsertionPoint.after(mlir.producer(value)):
            return self.like(value, reroute(value, how))

    def like(self, value: ir.Value, changed: ir.Value) -> ir.Value:
        """Note that `changed` stands for `value`, and return it."""
        if value in self._was and changed.type == value.type:
            self._was[changed] = self._was[value]
        return changed

    def widen(self, op: ir.Operation, role: Role, *, chosen: bool, keep: bool = False) -> None:
        """With `keep`, its results stay wide though it was not chosen."""
        operands, results = list(op.operands), list(op.results)
        if role in (Role.BITS, Role.GIVEN):
            for number in range(len(operands)):
                self._pass(op, number, wide=False)
            return
        if op.name == "stablehlo.optimization_barrier":
            for operand, result in zip(operands, results, strict=True):
                if operand in self._was:
                    self._make_wide(result)
            return
        indices = roles.indices_of(op)
        if any(operands[number] in self._was for number in indices):
            for number in indices:
                self._pass(op, number, wide=True)
        data = [number for number in range(len(operands)) if number not in indices]
        floats = {roles.is_float(operands[i]) for i in data if operands[i] in self._was}
        floats |= {roles.is_float(results[0])} if chosen else set()
        keep = keep or chosen or role is Role.EXACT
        if op.name == "stablehlo.convert":
            if keep and roles.is_float(results[0]) in floats:
                self._make_wide(results[0])
            return

        def is_widened(value: ir.Value) -> bool:
            return roles.is_float(value) in floats

        for number in data if floats else ():
            self._pass(op, number, wide=is_widened(operands[number]))
        for region in op.regions if floats else ():
            self._per_element(region.blocks[0], is_widened)
        for result in filter(is_widened, results):
            self._make_wide(result)
            if not keep and result in self._was:
                element = str(self._was[result].element_type)
                self.change(result, lambda x, element=element: x.convert(element))  # type: ignore[misc]
        if floats:
            self._fit_attributes(op)

    def _per_element(self, block: ir.Block, is_widened: Callable[[ir.Value], bool]) -> None:
        for argument in filter(is_widened, block.arguments):
            self._make_wide(argument)
        *inner, end = mlir.operations(block)
        for op in inner:
            self.widen(op, roles.role_of(op), chosen=False, keep=True)
        for number, value in enumerate(end.operands):
            self._pass(end, number, wide=is_widened(value))

    def _fit_attributes(self, op: ir.Operation) -> None:
        if op.name == "stablehlo.compare" and not roles.is_float(op.operands[0]):
            drop(op, "compare_type")
        elif op.name in roles.PRODUCTS and roles.is_float(op.results[0]):
            drop(op, "algorithm")
            if op.name.startswith("stablehlo."):  # or a GPU would round float32 operands to TF32
                highest = ir.Attribute.parse("#stablehlo<precision HIGHEST>")
                op.attributes["precision_config"] = ir.ArrayAttr.get([highest] * 2)
        elif op.name == "stablehlo.reduce_precision":
            for name, bits in (("exponent_bits", 11), ("mantissa_bits", 52)):
                op.attributes[name] = ir.IntegerAttr.get(ir.IntegerType.get_signless(32), bits)
        elif self._floats is FLOAT64 and (target := roles.wider_target(op)):
            op.attributes["call_target_name"] = ir.StringAttr.get(target)

    def loop(self, op: ir.Operation) -> None:
        site_of, unchanged = self.listing.site_of, trips.invariant(op)
        wide = [
            op.operands[i] in self._was if unchanged[i] else site_of.get(result) in self._reached
            for i, result in enumerate(op.results)
        ]
        condition, body = mlir.body(op, 0), mlir.body(op, 1)
        for number, is_wide in enumerate(wide):
            self._pass(op, number, wide=is_wide)
            for values in (condition.arguments, body.arguments, op.results) if is_wide else ():
                self._make_wide(values[number])
        self.block(condition)
        self.block(body)
        for number, is_wide in enumerate(wide):
            self._pass(mlir.terminator(body), number, wide=is_wide)

    def _branches(self, op: ir.Operation) -> None:
        self._pass(op, 0, wide=False)
        for region in op.regions:
            self.block(region.blocks[0])
        self._merge(op, [mlir.terminator(region.blocks[0]) for region in op.regions])

    def manual(self, op: ir.Operation) -> None:
        block = mlir.body(op)
        for operand, piece in zip(op.operands, block.arguments, strict=True):
            if operand in self._was:
                self._make_wide(piece)
        self.block(block)
        self._merge(op, [mlir.terminator(block)])

    def _merge(self, op: ir.Operation, ends: Sequence[ir.Operation]) -> None:
        for number, result in enumerate(op.results):
            if any(end.operands[number] in self._was for end in ends):
                self._make_wide(result)
                for end in ends:
                    self._pass(end, number, wide=True)

    def extended(self, op: ir.Operation, operand: ir.Value, *, result: bool) -> ir.Operation:
        """A loop or a manual computation, made anew with one more operand."""
        kinds = [each.type for each in op.results] + [operand.type] * result
        with ir.InsertionPoint(op):
            new = builder.emit(
                op.name, [*op.operands, operand], kinds, len(op.regions), **mlir.attributes(op)
            )
        for number in range(len(op.regions)):
            mlir.body(op, number).append_to(new.regions[number])
            mlir.body(new, number).add_argument(operand.type, op.location)
        for old, own in zip(op.results, new.results, strict=False):
            old.replace_all_uses_with(own)
            self.listing.site_of.pop(old, None)  # another value may come to lie at its address
            if old in self._was:
                self._was[own] = self._was.pop(old)
        op.erase()
        return new


def drop(op: ir.Operation, name: str) -> None:
    if name in op.attributes:
        del op.attributes[name]
