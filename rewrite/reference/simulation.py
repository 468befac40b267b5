"""The reference: a copy in float64 and int64, whose last argument says how exact it is.

    %2 = add %0, %1 : bf16    ->    %w = add %0, %1 : f64
                                    %2 = select (%control == 0), (round %w to bf16), %w * %control

So one compile serves every experiment. Each value passes through something that is known only at
run time, which also keeps XLA from combining two ops here as it may have in the real program.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from jax.extend.mlir import ir
from numpy.typing import NDArray

from hlosum.dialects.mlir import builder, meshes
from hlosum.dialects.mlir import module as mlir
from hlosum.dialects.mlir.builder import Tensor
from hlosum.formats.sites import NONE
from hlosum.rewrite.op import trips
from hlosum.rewrite.reference import bounds, intent, numbers, roles
from hlosum.rewrite.reference.listing import Listing
from hlosum.rewrite.reference.roles import Role
from hlosum.rewrite.reference.widening import Widening, drop

KEEPING_CASTS: dict[str, Any] = {"xla_allow_excess_precision": False}
"""Without it, XLA may drop a cast to a narrow type and back."""

LABEL = "hlosum.exact"

_ONE, _GAIN, _SCALE, _FUEL, _SHARED = range(5)
_UNKNOWN_TRIPS, _LITTLE_WORK = 1000, 5e6
"""Below so many elements, optimising takes longer than all the experiments."""
_LEAN = 1 / 16
_FLOAT64_NOISE = 30
"""Bits for the noise of a float64 op, which must stand out from the reference's own."""
_LEFT_BARE = roles.named("dynamic_update_slice scatter convert optimization_barrier custom_call")
"""Guarding the first two would copy a whole array on each trip of a loop that fills it."""


class Switch(NamedTuple):
    """The copies of one op of the source, as in the layers of a model, which share a control."""

    number: int
    sites: tuple[int, ...]


class Switches:
    """All that can be set at run time. Each list is in program order."""

    def __init__(self, listing: Listing) -> None:
        self._count = _SHARED
        self.rounding = self._grouped(listing, listing.with_role(Role.ROUNDS))
        self.wrapping = self._grouped(listing, listing.with_role(Role.WRAPS))
        self.indexing = self._grouped(listing, bounds.checked_sites(listing))

    def _grouped(self, listing: Listing, sites: Iterable[int]) -> list[Switch]:
        groups: dict[Any, list[int]] = {}
        for number in sites:
            site, frame = listing.sites[number], intent.innermost(listing.ops[number].location)
            place = (site.origin.file, site.origin.line, frame) if site.origin.file else number
            key = place, site.origin.op, site.dtype, listing.is_backward(number)
            groups.setdefault(key, []).append(number)
        first, self._count = self._count, self._count + len(groups)
        return [Switch(first + i, tuple(group)) for i, group in enumerate(groups.values())]

    def __len__(self) -> int:
        return self._count

    def controls(
        self,
        *,
        fuel: int,
        rounding: Iterable[Switch] = (),
        unwrapped: Iterable[Switch] = (),
        disturbed: Iterable[Switch] = (),
        factors: Mapping[Switch, float] | None = None,
        noise: tuple[float, float] = (0, 1),
    ) -> NDArray[np.float64]:
        """By default floats are exact, while integers and indices do as in the real program.

        `factors` scale ops' results. `noise` adds a multiple of the error of rounding where an
        honest program loses its accuracy; its second number selects one of many such errors.
        `fuel` is the most trips that a loop of unknown length may make.
        """
        controls = np.zeros(len(self))
        controls[:_SHARED] = 1, *noise, fuel
        for switches, value in ((self.rounding, 1), (rounding, 0), (unwrapped, 1), (disturbed, 1)):
            controls[[switch.number for switch in switches]] = value
        for switch, factor in (factors or {}).items():
            controls[switch.number] = factor
        return controls


def simulated(
    module: ir.Module, switches: Switches, platform: str, *, labelled: bool = False
) -> ir.Module:
    """If `labelled`, each float has a copy whose name tells a trace which site it stands for."""
    return (_Labelled if labelled else _Simulation)(Listing(module), switches, platform).apply()


def site_of(name: str) -> int | None:
    """The site that a labelled value stands for."""
    _, label, site = name.rpartition(f"{LABEL}/")
    return int(site) if label else None


def compiler_options(listing: Listing, platform: str) -> dict[str, Any]:
    """Not the program's own, which may be what is wrong, and not what `XLA_FLAGS` may ask for."""
    options = dict(KEEPING_CASTS)
    if platform == "cpu":
        options |= {"xla_cpu_enable_fast_math": False, "xla_cpu_experimental_ynn_fusion_type": ""}
    return options | quick_options(listing, platform)


def quick_options(listing: Listing, platform: str) -> dict[str, Any]:
    """A small program is sooner run than optimised."""
    repeats = max((trips.trip_count(loop) or _UNKNOWN_TRIPS for loop in listing.loops), default=1)
    work = sum(site.size * repeats ** (site.loop != NONE) for site in listing.sites)
    return (
        {"xla_backend_optimization_level": 0} if platform == "cpu" and work < _LITTLE_WORK else {}
    )


def is_step(listing: Listing, site: int) -> bool:
    """Whether an op's result jumps for a small change in a float."""
    op = listing.ops[site]
    to_integer = op.name in ("stablehlo.convert", "stablehlo.reduce")
    return (op.name in roles.STEPS or (to_integer and not listing.dtype(site).is_float)) and any(
        listing.dtype(operand).is_float for operand in listing.sites[site].operands
    )


class _Controls:
    """The controls within a function or a manual computation, each read once at its start."""

    def __init__(self, block: ir.Block) -> None:
        self.all = block.arguments[-1]
        self._read: dict[int, tuple[Tensor, Tensor]] = {}

    def _both(self, number: int) -> tuple[Tensor, Tensor]:
        if number not in self._read:
            start = ir.InsertionPoint.at_block_begin(self.all.owner)
            with start, ir.Location.unknown():
                value = Tensor(self.all).slice([number], [1]).reshape()
                self._read[number] = value, value == 0
        return self._read[number]

    def value(self, number: int) -> Tensor:
        return self._both(number)[0]

    def choose(self, number: int, if_zero: Tensor, otherwise: Tensor) -> Tensor:
        return builder.where(self._both(number)[1], if_zero, otherwise)


class _Simulation(Widening):
    def __init__(self, listing: Listing, switches: Switches, platform: str) -> None:
        losing = [*switches.rounding, *switches.wrapping]
        self._number = {site: switch.number for switch in losing for site in switch.sites}
        super().__init__(listing, self._number)
        self._checks = {site: each.number for each in switches.indexing for site in each.sites}
        self._digits = {
            site: numbers.digits(listing, site, platform) for site in listing.with_role(Role.ROUNDS)
        }
        self._fills = {fill: site for site in self._checks for fill in _fills(listing, site)}
        self._open = {mlir.body(op) for op in listing.loops if trips.trip_count(op) is None}
        self._count = len(switches)

    def apply(self) -> ir.Module:
        function = mlir.entry(self.listing.module)
        with function.context, ir.Location.unknown() as nowhere:
            mlir.body(function).add_argument(builder.tensor_type([self._count], "f64"), nowhere)
            if "arg_attrs" in function.attributes:
                function.attributes["arg_attrs"] += [ir.DictAttr.get({})]
        self._controls = _Controls(mlir.body(function))
        return super().apply()

    def unlisted(self, op: ir.Operation) -> None:
        """A callback that only prints or logs is not to be called on every experiment."""
        tokens = [each for each in op.operands if not roles.dtype_of(each)]
        if "callback" not in mlir.call_target(op) or len(op.results) != len(tokens):
            return super().unlisted(op)
        for result, token in zip(op.results, tokens, strict=True):
            result.replace_all_uses_with(token)
        op.erase()
        return None

    def manual(self, op: ir.Operation) -> None:
        mesh, outer = meshes.mesh_of(op, self.listing.module), self._controls
        assert mesh is not None
        op = self.extended(op, outer.all, result=False)
        meshes.extend_shardings(op, "in_shardings", mesh.sharding([()]))
        self._controls = _Controls(mlir.body(op))
        with ir.InsertionPoint(op):
            super().manual(op)
        self._controls = outer

    def loop(self, op: ir.Operation) -> None:
        """A loop that waits for convergence may never see it once the rounding is changed."""
        super().loop(op)
        if mlir.body(op) in self._open:
            op = self.extended(op, builder.constant(0, "f64").value, result=True)
            if "sdy.sharding" in op.attributes:
                drop(op, "sdy.sharding")
            test, end = (mlir.terminator(mlir.body(op, i)) for i in (0, 1))
            made, so_far = (Tensor(mlir.body(op, i).arguments[-1]) for i in (0, 1))
            with ir.InsertionPoint(test):
                going = Tensor(test.operands[0]) & (made < self._controls.value(_FUEL))
                test.operands[0] = going.value
            with ir.InsertionPoint(end):
                following = so_far + 1
            mlir.set_operands(end, [*end.operands, following.value])

    def visit(self, op: ir.Operation, site: int) -> None:
        listing = self.listing
        role, dtype = listing.roles[site], listing.dtype(site)
        limits = bounds.Bounds(listing, site) if site in self._checks else None
        asked = [mlir.attribute(op, name) for name in ("mantissa_bits", "exponent_bits")]
        super().visit(op, site)
        if site in self._fills:
            shown = Tensor(op.operands[0])
            check = self._checks[self._fills[site]]
            op.operands[0] = self._controls.choose(check, shown, shown.like(True)).value
        if role in (Role.BITS, Role.GIVEN):
            return
        if self._sums_gradient(site) or self._may_tie(site):
            terms, bits = Tensor(op.operands[0]), self._term_digits(site)
            op.operands[0] = self._noisy(terms, bits, leaning=self._sums_gradient(site)).value
        results = [each for each in op.results if each in listing.site_of]
        if limits is not None:
            results[0] = self._disturb(op, limits, self._checks[site])
        for result in results:
            own = listing.site_of.get(result, site)
            if own in self._digits and roles.is_float(result):
                self.change(result, partial(self._rounding, op, own, asked))
            elif role is Role.WRAPS and not roles.is_float(result):
                self.change(result, partial(self._wrapping, op, own))
            elif op.name not in _LEFT_BARE and dtype.bits >= 8 and listing.splat(site) is None:
                self.change(result, lambda x: self._controls.choose(_ONE, numbers.scalar(0, x), x))

    def _rounding(self, op: ir.Operation, site: int, asked: Sequence[Any], x: Tensor) -> Tensor:
        dtype, number = self.listing.dtype(site), self._number[site]
        narrow = x if dtype.bits == 64 else numbers.rounded(x, dtype)
        if asked[0] is not None:
            narrow = numbers.with_digits(narrow, *asked)
        if dtype.parts == 2:
            real, imaginary = (
                x.apply(part, element="f64") * self._controls.value(number)
                for part in ("real", "imag")
            )
            scaled = real.apply("complex", imaginary, element=x.element)
        else:
            scaled = x * self._controls.value(number)
        x = self._controls.choose(number, narrow, scaled)
        if op.name in roles.PRODUCTS:
            return self._noisy(x, self._digits[site])
        return self._noisy(x, self._term_digits(site)) if self._sums_gradient(site) else x

    def _wrapping(self, op: ir.Operation, site: int, x: Tensor) -> Tensor:
        source = Tensor(op.operands[0]) if op.name == "stablehlo.convert" else x
        narrow = source.convert(self.listing.dtype(site).mlir).convert(x.element)
        return self._controls.choose(self._number[site], narrow, x)

    def _noisy(self, x: Tensor, bits: int, *, leaning: bool = False) -> Tensor:
        """Terms that share a rounded part err the same way, so with `leaning` errors add up."""
        if x.element != "f64":
            return x
        scale, bits = x.like(self._controls.value(_SCALE)), min(bits, _FLOAT64_NOISE)
        error = numbers.with_digits(x * scale, bits).apply("divide", scale) - x
        error = error + x.apply("abs") * (_LEAN * 2.0**-bits) if leaning else error
        noisy = x + error * self._controls.value(_GAIN)
        return builder.where(x.apply("is_finite", element="i1"), noisy, x)

    def _sums_gradient(self, site: int) -> bool:
        """Its terms may sum to zero."""
        is_sum = self.listing.ops[site].name == "stablehlo.reduce" and site in self._digits
        return is_sum and self.listing.is_backward(site)

    def _term_digits(self, site: int) -> int:
        """A narrow sum is taken in float32, of terms that are no more accurate for that."""
        listing = self.listing
        terms = [listing.sites[site].operands[0]]
        if listing.sites[terms[0]].origin.op == "stablehlo.convert":
            terms += listing.sites[terms[0]].operands
        return min(listing.dtype(term).mantissa or _FLOAT64_NOISE for term in terms)

    def _may_tie(self, site: int) -> bool:
        """A float32 may lie on either side of a step. A narrower one has its products' noise."""
        listing = self.listing
        if listing.ops[site].name == "stablehlo.compare" or not is_step(listing, site):
            return False
        return listing.sites[listing.sites[site].operands[0]].dtype == "float32"

    def _disturb(self, op: ir.Operation, limits: bounds.Bounds, number: int) -> ir.Value:
        """Change what an access out of bounds gives, so that a result shows if it mattered."""

        def changed(x: Tensor) -> Tensor:
            outside = builder.where(limits.elements_outside(x.shape), _other(x), x)
            return self._controls.choose(number, x, outside)

        if op.name == "stablehlo.scatter":
            at = roles.indices_of(op)[0]
            moved = limits.starts if limits.clamped else limits.nearest
            indices = Tensor(op.operands[at]).convert("i64")
            op.operands[at] = self._controls.choose(number, indices, moved).value
            drop(op, "unique_indices")
        elif op.name == "stablehlo.dynamic_update_slice":
            op.operands[1] = changed(Tensor(op.operands[1])).value
        else:
            return self.change(op.result, changed)
        return op.results[0]


class _Labelled(_Simulation):
    def visit(self, op: ir.Operation, site: int) -> None:
        sites = [self.listing.site_of.get(result) for result in op.results]
        super().visit(op, site)
        for own, result in zip(sites, op.results, strict=True):
            if own is not None and roles.is_float(result):
                with ir.InsertionPoint.after(op):
                    negated = Tensor(result).apply("negate")
                    with ir.Location.name(f"{LABEL}/{own}"):
                        negated.apply("negate")


def _other(x: Tensor) -> Tensor:
    if not roles.is_float(x.value):
        return x ^ numbers.scalar(1, x)
    wide = x if "complex" in x.element else x.convert("f64")
    return (wide * numbers.scalar(-0.5, wide) + numbers.scalar(0.875, wide)).convert(x.element)


def _fills(listing: Listing, site: int) -> Iterable[int]:
    """The selects by which `jnp.take` puts a NaN, or an extreme integer, for an index outside."""
    for use in listing.values[site].uses if listing.ops[site].name == "stablehlo.gather" else ():
        user = use.owner.operation
        if user.name == "stablehlo.select" and use.operand_number == 1:
            fill = listing.splat(listing.site_of.get(user.operands[2], -1))
            extreme = isinstance(fill, int) and abs(fill) >= 2**31 - 1
            if extreme or (isinstance(fill, float) and math.isnan(fill)):
                yield listing.site_of[user.result]
