"""A subject's exact results, and how far from them its real ones may be."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from jax.extend.mlir import ir

from hlosum.analysis.accuracy import Error, Exact
from hlosum.dialects import compat
from hlosum.dialects.mlir import module as mlir
from hlosum.errors import CompileError, InputError, LimitError
from hlosum.formats import limits
from hlosum.formats.options import Options
from hlosum.formats.sites import ARGUMENT, Kind
from hlosum.rewrite.op import trips
from hlosum.rewrite.reference import numbers, roles, simulation
from hlosum.rewrite.reference.listing import Listing
from hlosum.rewrite.reference.roles import Role
from hlosum.running.copies import Copy
from hlosum.running.subjects import Arrays, Subject

_NOISES = [(gain, scale) for scale in (1.0, 1.37, 1.71) for gain in (8.0, -8.0)]
"""Each is a way for products and gradients to be 8 times less accurate than their dtypes are."""
_NOTHING = 1e-7
"""An exact result this much smaller than its noise is zero, but for float64's own rounding."""
_STALLED, _MOVING = 0.9, 0.5
"""The share of an update that is lost when a step stalls, and the most that a cure may lose."""
_SPARE_TRIPS, _ANY_TRIPS = 256, 2**31
_DRAWS, _LEEWAY = 6, 16


class Reference:
    """Results are numbered as the subject's arrays are."""

    def __init__(self, subject: Subject, rtol: float | None, say: Callable[[str], None]) -> None:
        if rtol is not None and not (isinstance(rtol, int | float | np.floating) and rtol >= 0):
            raise InputError(f"rtol is a number, 0 or more, not {rtol!r}")
        self.subject, self.rtol, self.say = subject, rtol, say
        self.module = subject.lowering.stablehlo()
        self.listing = listing = Listing(self.module)
        self.switches = simulation.Switches(listing)
        self.in_float64 = [
            s for s in self.switches.rounding if listing.dtype(s.sites[0]).bits == 64
        ]
        self.sites = [site for site in listing.results if listing.sites[site].dtype]
        self._within_memory(8 * (self._largest() + sum(listing.sites[i].size for i in self.sites)))
        say("compiling the reference")
        edited = simulation.simulated(self.module, self.switches, subject.platform)
        options = simulation.compiler_options(listing, subject.platform)
        try:
            self._run, needed = Copy(subject, edited, options).compiled()
        except CompileError as error:
            subject.plain()  # the program's own error comes first
            raise CompileError(f"the float64 reference fails: {error}") from error
        self._within_memory(needed, held=True)
        say("running the program")
        self.real: Arrays = subject.plain() or []
        self.fuel, self._runs = self._trips(), 0
        self.exact = [Exact(each) for each in self.run()]
        self.errors = self.errors_of(self.real)
        self.allowed = self._by_dtype() if rtol is None else self._by_rtol(rtol)
        self.excused: set[int] = set()
        """The results that are allowed more, because any rounding moves them that much."""
        self.updates: set[int] = set()
        """Those whose error is relative to their change from an argument."""
        self.zeros: dict[int, float] = {}
        """Those that are zero in exact arithmetic, with the noise that each may hold."""
        self.shaky: dict[int, float] = {}
        """Those of which the reference itself may be wrong, and by how much."""
        self._allow_for_noise()
        self._weigh_float64()
        if rtol is None and not self.failing:
            self._judge_updates()

    def run(self, **controls: Any) -> Arrays:
        self._runs += 1
        self.say(f"experiment {self._runs}")
        controls.setdefault("fuel", self.fuel)
        return self._run(self.switches.controls(**controls))

    def errors_of(self, results: Arrays) -> list[Error]:
        return [exact.error(each) for exact, each in zip(self.exact, results, strict=True)]

    @property
    def failing(self) -> list[int]:
        """The results that are beyond what is allowed, the worst first."""
        over = {i: self._over(i, error) for i, error in enumerate(self.errors)}
        return sorted((i for i in over if over[i] > 1), key=lambda i: -over[i])

    def _over(self, i: int, error: Error) -> float:
        if i in self.zeros:
            return error.absolute / self.zeros[i]
        if not error.size or math.isinf(self.allowed[i]):
            return 0
        return error.size / self.allowed[i] if self.allowed[i] else math.inf

    def excess(self, results: Arrays, among: Iterable[int] | None = None) -> float:
        """How many times the worst of those results is beyond what is allowed."""
        among = range(len(results)) if among is None else among
        return max((self._over(i, self.exact[i].error(results[i])) for i in among), default=0)

    def name(self, i: int) -> str:
        marks = mlir.attributes(mlir.entry(self.module)).get("res_attrs")
        position = [n for n, site in enumerate(self.listing.results) if site in self.sites][i]
        if marks is not None and "jax.result_info" in marks[position]:
            return marks[position]["jax.result_info"].value or "result"
        return f"result {i}"

    def copy(self, module: ir.Module, what: str, options: Any = None) -> Copy:
        self.say(what)
        return Copy(self.subject, module, options)

    def _largest(self) -> int:
        listing, losing = self.listing, self.listing.with_role(Role.ROUNDS)
        read = [
            i for site in losing if self._is_product(site) for i in listing.sites[site].operands
        ]
        return max((listing.sites[i].size for i in read), default=0)

    def _is_product(self, site: int) -> bool:
        return self.listing.sites[site].origin.op in roles.PRODUCTS

    def _within_memory(self, needed: int, *, held: bool = False) -> None:
        """With `held`, it is XLA's own figure for each device."""
        devices = compat.devices_of(self.subject.lowering)
        own = (devices[0].memory_stats() or {}).get("bytes_limit")
        room = own * len(devices) if own else limits.MEMORY
        if (total := needed * (len(devices) if held else 1)) > room:
            raise LimitError(
                f"the float64 reference needs at least {total / 2**30:,.1f} GiB, and there are "
                f"{room / 2**30:,.1f}: audit a smaller batch, or one part of the model"
            )

    @cached_property
    def has_open_loops(self) -> bool:
        return any(trips.trip_count(loop) is None for loop in self.listing.loops)

    def _trips(self) -> int:
        """Far more than any loop makes in the real program."""
        if not self.has_open_loops:
            return _ANY_TRIPS
        sites = self.listing.sites
        tests = [i for i, site in enumerate(sites) if site.origin.op == "stablehlo.compare"]
        looping = [i for i in tests if sites[i].loop >= 0 and not sites[i].shape]
        chosen = looping or [i for i, site in enumerate(sites) if site.kind == Kind.VALUE]
        trace = self.subject.observed(Options(sites=",".join(map(str, chosen))))()[1]
        most = max((max(record.iteration, default=0) for record in trace.records), default=0)
        return 4 * most + _SPARE_TRIPS if trace.complete else _ANY_TRIPS

    @cached_property
    def is_firm(self) -> bool:
        """Whether a second exact run, with room for more trips, gives what the first did."""
        if not (self.has_open_loops or self.listing.with_role(Role.GIVEN)):
            return True
        return self.excess(self.run(fuel=2 * self.fuel + 1)) <= 1 / _LEEWAY

    @cached_property
    def _digits(self) -> list[int | None]:
        """For each result, the fewest bits of any float that it comes from; None without any."""
        listing, platform = self.listing, self.subject.platform
        by_bits: dict[int, list[int]] = {}
        for site in listing.with_role(Role.ROUNDS):
            by_bits.setdefault(numbers.digits(listing, site, platform), []).append(site)
        for site, own in enumerate(listing.sites):
            if own.dtype and listing.roles.get(site) in (Role.GIVEN, Role.BITS) and own.operands:
                by_bits.setdefault(listing.dtype(site).mantissa or 99, []).append(site)
        by_bits.pop(99, None)
        reached = {bits: listing.downstream(sites) for bits, sites in by_bits.items()}
        return [
            min((b for b in reached if site in reached[b]), default=None) for site in self.sites
        ]

    def _by_dtype(self) -> list[float]:
        """Half the digits may be lost."""
        return [0 if bits is None else 2 ** (-(bits + 1) / 2) for bits in self._digits]

    def _by_rtol(self, rtol: float) -> list[float]:
        floats = [self.listing.dtype(site).is_float for site in self.sites]
        return [
            rtol * (own or bits is not None) for own, bits in zip(floats, self._digits, strict=True)
        ]

    @cached_property
    def _jumpy(self) -> set[int]:
        """The results that no program could keep accurate: gradients, and what a tie decides."""
        listing = self.listing
        starts = [
            i for i in listing.ops if listing.is_backward(i) or simulation.is_step(listing, i)
        ]
        reached = listing.downstream(starts)
        return {i for i, site in enumerate(self.sites) if site in reached}

    def _allow_for_noise(self) -> None:
        """A key's bias has a gradient of zero, Adam divides noise by noise, and ReLUs flip."""
        several = len(self.sites) > 1
        jumpy = self._jumpy if self.rtol is None else set()
        for noise in _NOISES:
            if not any(i in jumpy or (several and self.errors[i].rms > 0.1) for i in self.failing):
                return
            for i, error in enumerate(self.errors_of(self.run(noise=noise))):
                if several and self.exact[i].rms < _NOTHING * error.absolute < math.inf:
                    self.zeros[i] = max(self.zeros.get(i, 0), _LEEWAY * error.absolute)
                elif i in jumpy and self.allowed[i] < error.size < math.inf:
                    self.allowed[i] = error.size
                    self.excused.add(i)
        if moved := self.excused.intersection(self.failing):
            # The sign of noise is no more wrong for more noise, which leaves it no margin.
            louder = self.run(noise=(8 * _NOISES[0][0], 1.0))
            for i in moved:
                if self.exact[i].error(louder[i]).size < 2 * self.allowed[i]:
                    self.allowed[i] *= 2

    def _weigh_float64(self) -> None:
        """Where the program is in float64 too, the reference may be no nearer the truth."""
        if self.in_float64 and len(self.sites) > 1 and not self.zeros:
            for i, error in enumerate(self.errors_of(self.run(noise=_NOISES[0]))):
                if self.exact[i].rms < _NOTHING * error.absolute < math.inf:
                    self.zeros[i] = _LEEWAY * error.absolute
        for results in self.jitters(self.in_float64) if self.in_float64 else ():
            for i, error in enumerate(self.errors_of(results)):
                if i in self.shaky or self._over(i, error) > 1:
                    self.shaky[i] = max(self.shaky.get(i, 0), error.size)
        for i, size in self.shaky.items():
            self.allowed[i] = _LEEWAY * size

    def _judge_updates(self) -> None:
        """Weights that did not move are within any tolerance of those that did."""
        arguments = [i for i, site in enumerate(self.listing.sites) if site.origin.op == ARGUMENT]
        arrays = [i for i in arguments if self.listing.sites[i].dtype]
        given = dict(zip(arrays, self.subject.module()[1], strict=False))
        starts = {i: self._updated(site) for i, site in enumerate(self.sites)}
        changes = {
            i: Exact(self.exact[i].values, given[at]) for i, at in starts.items() if at in given
        }
        errors = {i: change.error(self.real[i]) for i, change in changes.items()}
        lost = sum(errors[i].absolute ** 2 * self.real[i].size for i in changes)
        whole = sum(change.rms**2 * self.real[i].size for i, change in changes.items())
        if lost > _STALLED**2 * whole > 0:
            for i in (i for i in changes if errors[i].rms > _STALLED and changes[i].rms):
                self.exact[i], self.errors[i], self.allowed[i] = changes[i], errors[i], _MOVING
                self.updates.add(i)

    def _updated(self, site: int, *, added: bool = False) -> int | None:
        """The argument of the same type to which a result adds something."""
        own = (sites := self.listing.sites)[site]
        if own.origin.op == ARGUMENT:
            return site if added else None
        if own.origin.op == "stablehlo.convert":
            return self._updated(own.operands[0], added=added)
        if own.origin.op in roles.ADDITIONS and not added and self.listing.dtype(site).is_float:
            found = (self._updated(operand, added=True) for operand in own.operands)
            return next((i for i in found if i is not None and sites[i].shape == own.shape), None)
        return None

    def jitters(self, switches: Sequence[simulation.Switch]) -> Iterable[Arrays]:
        """Runs in which each of those ops is off by about as much as one rounding."""
        random, listing = np.random.default_rng(0), self.listing
        units = [
            2.0 ** -numbers.digits(listing, s.sites[0], self.subject.platform) for s in switches
        ]
        for _ in range(_DRAWS // 2):
            steps = np.multiply(units, random.choice([-1, -0.5, 0, 0.5, 1], len(units)))
            for sign in (1, -1):
                yield self.run(factors=dict(zip(switches, 1 + sign * steps, strict=True)))
