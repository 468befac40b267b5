"""Cutting a few ops out of a module, as a module of their own."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from jax.extend.mlir import ir

from hlosum.dialects.mlir import builder
from hlosum.dialects.mlir import module as mlir
from hlosum.formats import dtypes
from hlosum.formats.options import Options
from hlosum.formats.sites import ARGUMENT, Kind
from hlosum.rewrite.op import probes
from hlosum.rewrite.op.sites import OpSurvey
from hlosum.rewrite.survey import Tap, taps

_CARRIED_OVER = ("sdy.sharding", "mhlo.sharding")


def _surveyed(module: ir.Module) -> tuple[OpSurvey, dict[int, Tap]]:
    """Site ids do not depend on the options, and under `strict` each value has a tap."""
    with module.context, ir.Location.unknown():
        found = OpSurvey(module, Options(strict=True))
    return found, {tap.site: tap for tap in taps(found.steps)}


def with_barriers(module: ir.Module) -> ir.Module:
    """A copy that rounds after each op, as eager execution does."""
    module = mlir.clone(module)
    with module.context, ir.Location.unknown():
        for tap in _surveyed(module)[1].values():
            made = mlir.producer(tap.value)
            start = ir.InsertionPoint.at_block_begin
            with ir.InsertionPoint.after(made) if made else start(tap.value.owner):
                probes.reroute(tap.value, lambda x: x.apply("optimization_barrier"))
    return module


class Excerpts:
    def __init__(self, module: ir.Module) -> None:
        self._module = mlir.clone(module)
        found, self._taps = _surveyed(self._module)
        self._sites = found.survey.sites

    def _can_take(self, number: int) -> bool:
        site, tap = self._sites[number], self._taps.get(number)
        if site.kind != Kind.VALUE or site.collective or tap is None or tap.after is None:
            return False
        return (
            len(tap.after.operands) == len(site.operands)
            and all(self._sites[i].dtype for i in site.operands)
            and not ("callback" in mlir.call_target(tap.after) or mlir.callee(tap.after))
        )

    def _is_constant(self, number: int) -> bool:
        """The compiler treats a constant differently from an argument, so it always comes along."""
        site = self._sites[number]
        if site.origin.op in ("stablehlo.broadcast_in_dim", "stablehlo.convert"):
            return self._is_constant(site.operands[0])
        return site.origin.op == "stablehlo.constant"

    def growing(self, result: int) -> Iterator[set[int]]:
        """Ever larger sets of sites that end in `result`, up to all that can be cut out."""
        chosen: set[int] = set()
        frontier, depth, shown = [result], 0, -1
        while frontier:
            taken = [i for i in dict.fromkeys(frontier) if i not in chosen and self._can_take(i)]
            for number in taken:  # the list grows, by constants, while it is read
                chosen.add(number)
                taken += [i for i in self._sites[number].operands if self._is_constant(i)]
            frontier = [i for n in taken for i in self._sites[n].operands if i not in chosen]
            depth += 1
            if len(chosen) > shown and (depth < 4 or depth.bit_count() == 1 or not frontier):
                shown = len(chosen)
                yield set(chosen)

    def inputs(self, chosen: set[int], result: int) -> list[int]:
        used = {result, *(i for number in chosen for i in self._sites[number].operands)}
        return sorted(used - chosen)

    def module(self, chosen: set[int], result: int) -> ir.Module:
        """Its `main` takes the values of `inputs(chosen, result)`, and returns `result`'s."""
        inputs, source = self.inputs(chosen, result), self._module
        local = any(self._sites[i].per_device for i in (*chosen, result))
        with source.context, ir.Location.unknown():
            module = ir.Module.create()
            kept = {} if local else mlir.attributes(source.operation)
            for name in kept.keys() & {"mhlo.num_partitions", "mhlo.num_replicas"}:
                module.operation.attributes[name] = kept[name]
            with ir.InsertionPoint(module.body):
                for op in mlir.operations(source.body):
                    if op.name == "sdy.mesh" and not local:
                        op.clone()
                main = builder.emit(
                    "func.func", [], [], 1, sym_name="main",
                    arg_attrs=ir.ArrayAttr.get([self._marks(i) for i in inputs]),
                )  # fmt: skip
            block = main.regions[0].blocks.append(*map(self._type, inputs))
            values = dict(zip(inputs, block.arguments, strict=True))
            with ir.InsertionPoint(block):
                self._copy(sorted(chosen), values)
                builder.emit("func.return", [values[result]], [])
            mlir.retype(main)
        return module

    def _copy(self, numbers: Sequence[int], values: dict[int, ir.Value]) -> None:
        copies: dict[int, ir.Operation] = {}
        for number in numbers:
            site = self._sites[number]
            if (first := number - site.result) not in copies:
                copies[first] = self._taps[number].after.clone().operation
                for i, operand in enumerate(site.operands):
                    copies[first].operands[i] = values[operand]
            values[number] = copies[first].results[site.result]

    def _type(self, number: int) -> ir.Type:
        site = self._sites[number]
        return builder.tensor_type(site.shape, dtypes.BY_NAME[site.dtype].mlir)

    def _marks(self, number: int) -> ir.Attribute:
        site, marks = self._sites[number], mlir.attributes(mlir.entry(self._module))
        if site.origin.op != ARGUMENT or "arg_attrs" not in marks:
            return ir.DictAttr.get({})
        own = marks["arg_attrs"][site.result]
        return ir.DictAttr.get({name: own[name] for name in _CARRIED_OVER if name in own})
