"""The op level's walker: inlines calls, so that each call site has its own ids, and finds sites."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import Any

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlosum.dialects.mlir import builder, meshes
from hlosum.dialects.mlir import module as mlir
from hlosum.dialects.origins import Place, place_of
from hlosum.errors import InputError
from hlosum.formats import dtypes, splats
from hlosum.formats.log import RowFormat
from hlosum.formats.options import Options
from hlosum.formats.sites import ARGUMENT, AXES, NONE, Kind, Origin, Site, Skip, Traits
from hlosum.rewrite import survey
from hlosum.rewrite.op import trips
from hlosum.rewrite.survey import Branches, Loop, Step, Survey, Tap


def _named(names: str) -> frozenset[str]:
    return frozenset(name if "." in name else f"stablehlo.{name}" for name in names.split())


_COLLECTIVES = _named(
    "all_reduce all_gather all_to_all reduce_scatter collective_permute collective_broadcast recv"
)
_PER_ELEMENT = _named(
    "reduce reduce_window scatter select_and_scatter sort map all_reduce reduce_scatter"
)
"""Ops whose regions combine or compare single elements, and hold no values of the program."""
_SAME_ELEMENTS = _named("reshape convert broadcast_in_dim sdy.sharding_constraint")
_UNTOLD = {"value", "backend_config", "channel_handle", "api_version", "called_computations"}
_LARGEST_KNOWN = 2**24  # past this, the device reads a splat faster than the host works it out
_WITH_TRAITS = {*AXES, "stablehlo.custom_call"}
_NOWHERE, _NO_TRAITS = Place(), Traits()


@dataclass
class _Scope:
    """Where the walker is."""

    steps: list[Step]
    loop: int = NONE
    conditional: bool = False
    per_device: bool = False
    caller: Place = _NOWHERE
    inherited: tuple[str, int] | None = None
    """The line that first lowered this function. It says nothing about other call sites."""


class OpSurvey:
    """The sites of a module, whose entry function it changes by inlining."""

    def __init__(self, module: ir.Module, options: Options) -> None:
        self.survey = Survey(options)
        self.mesh: meshes.Mesh | None = None
        self._module, self._functions = module, mlir.functions(module)
        self._devices, self._crop = mlir.partitions(module), dict(options.crop)
        self._probed = {point.site for point in self.survey.points} | set(self._crop)
        self._derive = not options.strict
        self._site_of: dict[ir.Value, int] = {}
        self._splats: dict[int, Any] = {}
        self._places: dict[Any, Place] = {}
        self._types: dict[ir.Type, tuple[tuple[int, ...], str]] = {}
        self._texts: dict[ir.Attribute, str] = {}
        self._filtered: dict[int, tuple[int, Tap]] = {}
        self._origin = cache(Place.origin)
        self._anchor = self._stretch = NONE

        function, scope = mlir.entry(module), _Scope([])
        block, marks = mlir.body(function), mlir.attributes(function).get("arg_attrs")
        for i, value in enumerate(block.arguments):
            on_host = marks is not None and "_host" in str(marks[i])
            origin = place_of(value.location).origin(ARGUMENT)
            self._add(scope, value, None, origin, (), i, skip=Skip.ON_HOST if on_host else Skip.NOT)
        self._ops(mlir.operations(block)[:-1], scope)
        self.steps = scope.steps
        self.results = self._sites(mlir.terminator(block).operands)
        # Which values are results is known only now, with every call inlined.
        for number in sorted(self._filtered.keys() & self.results, reverse=True):
            self.survey.change(number, skip=Skip.NOT)
            self.steps.insert(*self._filtered[number])

    def _ops(self, ops: Iterable[ir.Operation], scope: _Scope) -> None:
        for op in ops:
            rule = _RULES.get(op.name)
            if rule is None or not rule(self, op, scope):
                self._plain(op, scope)

    def _block(self, block: ir.Block, scope: _Scope, **changes: Any) -> tuple[list[Step], Any]:
        """The steps of a nested block, and the sites of what it returns."""
        inner = replace(scope, steps=[], **changes)
        self._new_stretch()
        self._ops(mlir.operations(block)[:-1], inner)
        self._new_stretch()
        return inner.steps, self._sites(mlir.terminator(block).operands)

    def _new_stretch(self) -> None:
        """Control flow ends a stretch of sites that are logged together or not at all."""
        self._anchor, self._stretch = NONE, len(self.survey.sites)

    def _sites(self, values: Iterable[ir.Value]) -> tuple[int, ...]:
        return tuple([self._site_of[value] for value in values])

    def _place(self, op: ir.Operation, scope: _Scope) -> Place:
        key = op.location.attr
        if (place := self._places.get(key)) is None:
            place = self._places[key] = place_of(op.location)
        if (place.file, place.line) == scope.inherited:
            place = place._replace(ours=False)
        return place.inside(scope.caller)

    def _plain(self, op: ir.Operation, scope: _Scope) -> None:
        name, operands, results = op.name, self._sites(op.operands), op.results
        placed = op
        # JAX places a constant at the call of the whole function.
        if name == "stablehlo.constant" and not isinstance(op.location, ir.FileLineColLoc):
            users = (use.owner.operation for use in op.result.uses)
            placed = [op, *(user for user in users if not user.name.endswith("return"))][-1]
        origin, text = self._origin(self._place(placed, scope), name), self._attributes(op)
        traits = _traits_of(op) if name in _WITH_TRAITS else _NO_TRAITS
        if (len(op.regions) and name not in _PER_ELEMENT) or name == "func.call":
            self.survey.add(Site(Kind.VALUE, origin, loop=scope.loop, skip=Skip.NOT_ENTERED))
        for i, value in enumerate(results):
            sources = operands[i : i + 1] if name == "stablehlo.optimization_barrier" else operands
            skip = self._why_not(op, name, value, scope)
            self._add(
                scope, value, op, origin, sources, i,
                skip=skip, attributes=text, traits=traits, collective=name in _COLLECTIVES,
            )  # fmt: skip

    def _why_not(self, op: ir.Operation, name: str, value: ir.Value, scope: _Scope) -> Skip:
        if name == "stablehlo.custom_call":
            target = mlir.call_target(op)
            if target.startswith(("SPMDFullToShardShape", "xla.sdy.GlobalToLocalShape")):
                raise InputError(
                    "the module's manual sections are in HLO's form, which hides them from "
                    "level 'op': use level 'kernel'"
                )
            if target == "AllocateBuffer":
                return Skip.UNINITIALISED
            if target == "annotate_device_placement" and "_host" in self._attributes(op, all=True):
                return Skip.ON_HOST
            if len(op.results) > 1 and next(iter(value.uses), None) is None:
                return Skip.UNUSED
        elif name in _UPDATES and scope.loop != NONE and self._derive:
            update = self.survey.sites[self._site_of[op.operands[_UPDATES[name]]]]
            whole = self.survey.sites[self._site_of[op.operands[0]]]
            if survey.is_small_update(whole.size, update.size):
                return Skip.UPDATED_IN_PLACE
        return Skip.NOT

    def _attributes(self, op: ir.Operation, *, all: bool = False) -> str:
        """What tells this op from another of its name, such as a comparison's direction."""
        texts = []
        for name, value in mlir.attributes(op).items() if len(op.attributes) else ():
            small = name == "value" and getattr(value, "is_splat", False)
            if all or small or not (name in _UNTOLD or "." in name or name.endswith("_layouts")):
                if value not in self._texts:
                    self._texts[value] = str(value)[:200]
                texts.append(f"{name}={self._texts[value]}")
        return ", ".join(texts)

    def _add(
        self,
        scope: _Scope,
        value: ir.Value,
        op: ir.Operation | None,
        origin: Origin,
        operands: tuple[int, ...],
        result: int = 0,
        kind: Kind = Kind.VALUE,
        skip: Skip = Skip.NOT,
        **extra: Any,
    ) -> int:
        if (described := self._types.get(value.type)) is None:
            found = builder.describe(value.type)
            static = found is not None and min(found[0], default=0) >= 0
            described = (found[0], found[1].name) if found and static else ((), "")
            self._types[value.type] = described
        shape, dtype = described
        number = self._site_of[value] = self.survey.add(
            Site(
                kind, origin, self._crop.get(len(self.survey.sites), shape), dtype, operands,
                scope.loop, result, skip=skip or (Skip.NOT if dtype else _no_array(value.type)),
                per_device=scope.per_device, conditional=scope.conditional, **extra,
            )
        )  # fmt: skip
        site = self.survey.sites[number]
        derived = self._derive and op is not None and dtype and self._derived(number, site, op)
        if site.has_records and not derived:
            scope.steps.append(Tap(number, value, op))
            self._anchor = number
        elif site.skip == Skip.FILTERED:
            self._filtered[number] = len(scope.steps), Tap(number, value, op)
        return number

    def _derived(self, number: int, site: Site, op: ir.Operation) -> bool:
        """Whether the record follows from the module's text or from another record."""
        name, sites = site.origin.op, self.survey.sites
        if number in self._probed:
            return False
        if name == "stablehlo.constant":
            self._splats[number] = trips.splat_of(op, dtypes.BY_NAME[site.dtype])
        elif name not in _SAME_ELEMENTS or sites[site.operands[0]].dtype != site.dtype:
            return False
        else:
            self._splats[number] = self._splats.get(site.operands[0])
        if not site.has_records or self._anchor == NONE:
            return False
        if (splat := self._splats[number]) is not None and site.size <= _LARGEST_KNOWN:
            known = _splat_row(splat.tobytes(), site.dtype, site.size, self.survey.options.rows)
            self.survey.change(number, follows=self._anchor, known=known)
            return True
        if not site.operands or site.operands[0] < self._stretch or site.operands[0] in self._crop:
            return False
        source = sites[site.operands[0]]
        if not source.has_records or source.size != site.size or not _keeps_order(op):
            return False
        follows = site.operands[0] if source.follows == NONE else source.follows
        self.survey.change(number, follows=follows, known=source.known)
        return True

    def _call(self, op: ir.Operation, scope: _Scope) -> bool:
        """Inline it, unless it tells XLA where or how to run, or stands for a CHLO op."""
        hints = str(mlir.attributes(op).get("mhlo.frontend_attributes", ""))
        if op.name == "func.call" and ("_xla_" in hints or "inlineable" in hints):
            return False
        if mlir.attribute(op, "name", "").startswith(("chlo.", "mhlo.", "xla.")):
            return False
        function = self._functions[mlir.callee(op) or ""].clone(ip=False).operation
        first = place_of(function.location)
        inherited = (first.file, first.line) if first.name else None
        inner = replace(scope, caller=self._place(op, scope), inherited=inherited)
        block = mlir.body(function)
        self._ops(list(mlir.splice(block, list(op.operands), op)), inner)
        for result, value in zip(op.results, mlir.terminator(block).operands, strict=True):
            result.replace_all_uses_with(value)
        function.erase()
        op.erase()
        return True

    def _while(self, op: ir.Operation, scope: _Scope) -> bool:
        origin, count = self._origin(self._place(op, scope), op.name), trips.trip_count(op)
        enter, again = self.survey.open_loop(origin, scope.loop, conditional=scope.conditional)
        inner = replace(scope, loop=enter, conditional=False)
        state, changing = list(self._sites(op.operands)), []
        for i, unchanged in enumerate(trips.invariant(op)):
            if not unchanged:
                value = mlir.body(op, 0).arguments[i]
                state[i] = self._add(inner, value, None, origin, (state[i],), i, Kind.CARRY)
                changing.append(i)
        for values in (mlir.body(op, 0).arguments, mlir.body(op, 1).arguments, op.results):
            self._site_of.update(zip(values, state, strict=True))
        condition, _ = self._block(mlir.body(op, 0), inner)
        body, yielded = self._block(mlir.body(op, 1), inner)
        scope.steps += self.survey.close_loop(Loop(op, enter, again, count, condition, body))
        for i in changing:
            first = self.survey.sites[state[i]].operands[0]
            self.survey.change(state[i], operands=(first, yielded[i]))
            self._add(scope, op.results[i], op, origin, (state[i],), i, Kind.EXIT)
        return True

    def _branches(self, op: ir.Operation, scope: _Scope) -> bool:
        arms = [self._block(region.blocks[0], scope, conditional=True) for region in op.regions]
        if any(steps for steps, _ in arms):
            scope.steps.append(Branches(op, [steps for steps, _ in arms]))
        origin = self._origin(self._place(op, scope), op.name)
        for i, value in enumerate(op.results):
            sources = (*self._sites(op.operands), *(yielded[i] for _, yielded in arms))
            self._add(scope, value, op, origin, sources, i, Kind.MERGE)
        return True

    def _manual(self, op: ir.Operation, scope: _Scope) -> bool:
        """Enter it if it leaves nothing to the partitioner, so that a device has whole values."""
        mesh = meshes.mesh_of(op, self._module)
        if scope.per_device or mesh is None or mesh.devices != self._devices:
            return False
        origin, block = self._origin(self._place(op, scope), op.name), mlir.body(op)
        inner = replace(scope, steps=[], per_device=True)
        self._new_stretch()
        pieces = [
            self._add(inner, block.arguments[i], None, origin, (source,), i)
            for i, source in enumerate(self._sites(op.operands))
        ]
        steps, yielded = self._block(block, inner)
        for side, sites in (("out_shardings", yielded), ("in_shardings", pieces)):
            for site, labels in zip(
                sites, meshes.replicas(op, side, mesh, self._module), strict=False
            ):
                self.survey.change(site, replicas=labels)
        if inner.steps or steps:
            scope.steps.append(Branches(op, [inner.steps + steps]))
            self.mesh = self.mesh or mesh
        for i, value in enumerate(op.results):
            self._add(scope, value, op, origin, (yielded[i],), i, collective=True)
        return True


_RULES = {
    "func.call": OpSurvey._call,
    "stablehlo.composite": OpSurvey._call,
    "stablehlo.while": OpSurvey._while,
    "stablehlo.case": OpSurvey._branches,
    "stablehlo.if": OpSurvey._branches,
    meshes.MANUAL: OpSurvey._manual,
}
_UPDATES = {"stablehlo.dynamic_update_slice": 1, "stablehlo.scatter": -1}


def _no_array(kind: ir.Type) -> Skip:
    return Skip.UNREADABLE if isinstance(kind, ir.ShapedType) else Skip.NOT_AN_ARRAY


def _traits_of(op: ir.Operation) -> Traits:
    if op.name not in AXES:
        return Traits(calls_python="callback" in mlir.call_target(op))
    given = mlir.attributes(op)
    if op.name == "stablehlo.dot_general":
        numbers = stablehlo.DotDimensionNumbers(given["dot_dimension_numbers"])
    elif op.name == "stablehlo.gather":
        numbers = stablehlo.GatherDimensionNumbers(given["dimension_numbers"])
    elif op.name == "stablehlo.concatenate":
        return Traits(axes=((given["dimension"].value,),))
    else:
        return Traits(axes=tuple(tuple(given[name]) for name in AXES[op.name]))
    return Traits(axes=tuple(tuple(getattr(numbers, name)) for name in AXES[op.name]))


def _keeps_order(op: ir.Operation) -> bool:
    axes: Sequence[int] = list(mlir.attributes(op).get("broadcast_dimensions", ()))
    return axes == sorted(axes)


@lru_cache(maxsize=4096)
def _splat_row(element: bytes, dtype: str, size: int, rows: RowFormat) -> bytes:
    scalar = np.frombuffer(element, dtypes.BY_NAME[dtype].numpy)
    return splats.measure(scalar.reshape(()), size, rows).tobytes()
