"""Edits that test a culprit: one site's value is taken out of a program, or put into it.

    %y = stablehlo.log %x               %y = stablehlo.log %x
    %z = stablehlo.add %y, %y     ->    %r = stablehlo.select (is_finite %y), %y, 1
                                        %z = stablehlo.add %r, %r

A *stack* has a site's value on every trip: an axis for each loop around it, then the value's own.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from jax.extend.mlir import ir
from numpy.typing import NDArray

from hlosum.dialects.mlir import builder, contract
from hlosum.dialects.mlir import module as mlir
from hlosum.dialects.mlir.builder import Tensor
from hlosum.formats import dtypes, mixer
from hlosum.formats.options import Options, Point
from hlosum.formats.sites import Site
from hlosum.rewrite import elements
from hlosum.rewrite.op import probes
from hlosum.rewrite.op.sites import OpSurvey
from hlosum.rewrite.op.threading import Threader
from hlosum.rewrite.survey import Tap

Edit = Callable[[ir.Value, Tensor, Sequence[ir.Value]], Tensor]
"""From a site's value, what is carried and the loops' counters, to what is carried on."""


def made_finite(module: ir.Module, site: int) -> ir.Module:
    """A copy in which the site has 1 in place of each NaN and inf."""

    def finite(value: Tensor) -> Tensor:
        one = value.like(builder.constant(1, "f32").convert(value.element))
        # By its bits: XLA may let arithmetic see the value from before it was rounded.
        dtype = elements.dtype_of(value)
        codes = [elements.code_of(part, dtype.lane_bits) for part in elements.parts_of(value)]
        special = mixer.classify(elements.STABLEHLO, dtype, codes).special
        return value if special is None else builder.where(special, one, value)

    def edit(value: ir.Value, carried: Tensor, trips: Sequence[ir.Value]) -> Tensor:
        probes.reroute(value, finite)
        return carried

    return _edited(module, site, lambda _: builder.constant(0, "i32"), edit)


def returning(module: ir.Module, site: int, trips: tuple[int, ...]) -> ir.Module:
    """A copy with one more result: the site's stack, for loops of at most that many trips."""

    def empty(site: Site) -> Tensor:
        zero = builder.constant(0, "i32").convert(dtypes.BY_NAME[site.dtype].mlir)
        return zero.broadcast((*trips, *site.shape), ())

    def edit(value: ir.Value, stack: Tensor, now: Sequence[ir.Value]) -> Tensor:
        own = Tensor(value)
        return stack.update(own.reshape(*[1] * len(now), *own.shape), _start(stack, now))

    return _edited(module, site, empty, edit, returned=True)


def taking(module: ir.Module, site: int, stack: NDArray[Any]) -> ir.Module:
    """A copy in which the leading corner of the site's value comes from `stack`."""

    def given(_: Site) -> Tensor:
        dtype = dtypes.of(stack.dtype)
        element = dtype.mlir if dtype.bits >= 32 else "f32" if dtype.is_float else "i32"
        # Behind a barrier, so that XLA compiles its users as it would for a computed value.
        return builder.constant(stack, element).apply("optimization_barrier")

    def edit(value: ir.Value, stack: Tensor, now: Sequence[ir.Value]) -> Tensor:
        shape = stack.shape[len(now) :]
        sizes = [*[1] * len(now), *shape]
        kind = builder.tensor_type(sizes, stack.element)
        starts = [start.value for start in _start(stack, now)]
        window = builder.emit("dynamic_slice", [stack.value, *starts], [kind], slice_sizes=sizes)
        new = Tensor(window.result).reshape(*shape).convert(Tensor(value).element)
        probes.reroute(value, lambda old: old.update(new, [0] * len(shape)))
        return stack

    return _edited(module, site, given, edit)


def _start(stack: Tensor, trips: Sequence[ir.Value]) -> list[Tensor]:
    return [*map(Tensor, trips), *[builder.constant(0, "i32")] * (len(stack.shape) - len(trips))]


def _edited(
    module: ir.Module,
    site: int,
    start: Callable[[Site], Tensor],
    edit: Edit,
    *,
    returned: bool = False,
) -> ir.Module:
    module = mlir.clone(module)
    with module.context, ir.Location.name("hlosum"):
        found = OpSurvey(module, Options(sites=str(site), capture=(Point(site),)))
        function = mlir.entry(module)
        with ir.InsertionPoint.at_block_begin(mlir.body(function)):
            first = start(found.survey.sites[site]).value
        editor = _Editor(module, found.survey.loops_around(site), site, edit)
        last = editor.block(mlir.body(function), found.steps, first, mlir.producer(first))
        if returned:
            contract.add_result(function, last)
    mlir.run_passes(module, "symbol-dce")
    return module


class _Editor(Threader):
    def __init__(self, module: ir.Module, loops: Sequence[int], site: int, edit: Edit) -> None:
        super().__init__(module, loops)
        self._site, self._edit = site, edit

    def _tap(self, tap: Tap, carried: ir.Value) -> ir.Value:
        if tap.site != self._site:
            return carried
        return self._edit(tap.value, Tensor(carried), self.trips).value
