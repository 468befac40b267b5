"""What watching knows of one of the job's executables, and the forms in which it replays it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import cached_property
from typing import Any

import jax
import numpy as np

from hlosum.dialects import compat, effects
from hlosum.dialects.mlir import module as mlir
from hlosum.errors import InputError
from hlosum.formats import dtypes
from hlosum.formats.options import Options
from hlosum.formats.sites import (
    ARGUMENT,
    NONE,
    RESULT,
    WATCHED,
    Kind,
    Origin,
    Site,
    SiteTable,
    Skip,
)
from hlosum.frontends import names
from hlosum.recording import job_settings
from hlosum.recording.interception import Found
from hlosum.recording.observer import argument_names, lowering_of
from hlosum.rewrite.op.sites import OpSurvey
from hlosum.running import checks, replicas, state
from hlosum.running.program import compile_plain
from hlosum.traces.function import Function
from hlosum.traces.part import Part
from hlosum.watching.meters import LateMeter, Meter, Reading

_LARGE, _METERS, _LATE_BYTES = 2**20, 16, 2**16
_OPTIONS = Options(include=f"op:^({ARGUMENT}|{RESULT})$")


class Results(IntEnum):
    """Which of a call's results are measured."""

    NONE, SMALL, STATE, ALL, LATER = range(5)
    """`LATER` is `SMALL`, by a `LateMeter`."""


class Watched:
    """Its inputs and results are the module's, without tokens and hoisted constants. A `jax.Ref` is
    an input, and its final value a result."""

    def __init__(self, found: Found, function: Function, plain: Any) -> None:
        self.function, self._plain, self._given = function, plain, found.compiler_options
        self._impure = lowering_of(found)
        self._lowering = effects.without_refs(names.renamed(self._impure, argument_names(found)))
        self.has_refs = bool(self._impure.compile_args.get("mut"))
        self.devices = compat.devices_of(self._lowering)
        self.local = [
            i for i, d in enumerate(self.devices) if d.process_index == jax.process_index()
        ]
        self.is_local, self.calls_host = (
            len(self.local) == len(self.devices),
            plain.has_host_callbacks,
        )
        self.is_on_one_cpu = [device.platform for device in self.devices] == ["cpu"]
        constants = len(self._lowering.const_args)
        kept = sorted(self._lowering.compile_args["kept_var_idx"])
        self._constants = [self._lowering.const_args[i] for i in kept if i < constants]
        self._kept = [i - constants for i in kept if i >= constants]
        self._all_kept = len(self._kept) == compat.argument_count(self._lowering)
        inputs, results = compat.placements(found.executable)
        self._placed = [*inputs[len(self._constants) :], *results]
        self.inputs, self.results = len(self._kept), len(results)
        donated = compat.donated(self._lowering)[len(self._constants) :]
        self.donated = [] if self.has_refs else [i for i, given in enumerate(donated) if given]
        self._values = [_site(aval, at, self.devices) for aval, at in self._placed]
        self.bytes = [_bytes(site) * len(self.local) for site in self._values]
        self._has_keys = any(map(compat.is_key, (aval for aval, _ in self._placed)))
        kinds = {site[2:4] for site in self._values[: self.inputs] if site.size > 1}
        measurable = {i: x for i, x in enumerate(self._values[self.inputs :]) if not x.skip}
        small = [i for i, x in measurable.items() if x[2:4] not in kinds and x.size <= _LARGE]
        self._chosen = {Results.NONE: [], Results.ALL: [*measurable]}
        self._meters: dict[Any, tuple[Meter | LateMeter, list[int], list[int]]] = {}
        self._always_measure(small)
        self.is_known = False
        """Whether `table` has been made."""
        self.feeds: dict[int, str] = {}
        """The name of the input that a result has been seen to become."""
        self._survey()

    def _always_measure(self, small: list[int]) -> None:
        self.state = sorted({*self._chosen[Results.ALL]} - {*small})
        """The results that are large, or like an argument. They may be measured less often."""
        self._chosen |= {Results.SMALL: small, Results.LATER: small, Results.STATE: self.state}
        self._meters.clear()
        self._small_bytes = sum(self.bytes[self.inputs + i] for i in small)

    def is_donated_later(self, result: int) -> None:
        """A counter, say, which is gone before a `LateMeter` could read it."""
        if result in (small := self._chosen[Results.SMALL]):
            self._always_measure([i for i in small if i != result])

    def may_wait(self, given: tuple[int, ...]) -> bool:
        """Whether a call with these new inputs can do with a `LateMeter`."""
        size = self._small_bytes + sum([self.bytes[i] for i in given])
        return self.is_on_one_cpu and self.is_known and 0 < size <= _LATE_BYTES

    def _survey(self) -> None:
        """The op level's sites give the dataflow. Only inputs and results will have records."""
        module = mlir.clone(self._lowering.stablehlo())
        fingerprint = mlir.fingerprint(module)
        marks = mlir.attributes(mlir.entry(module)).get("res_attrs", ())
        known = ["jax.result_info" in m and m["jax.result_info"].value for m in marks]
        self._result_names = [str(name or "").removeprefix(RESULT) for name in known]
        with module.context:
            found = OpSurvey(module, Options())
        self._sites, self._made = (
            found.survey.sites,
            found.results[len(found.results) - self.results :],
        )
        arguments = [i for i, site in enumerate(self._sites) if site.origin.op == ARGUMENT]
        self.numbers = arguments[len(arguments) - self.inputs :]
        """The site of each input, and then of each result."""
        self.numbers += range(len(self._sites), len(self._sites) + self.results)
        self.first_result, self._fingerprint = len(self._sites), fingerprint

    @cached_property
    def table(self) -> SiteTable:
        """Ask once a later call has shown what the results become."""
        self.is_known = True
        sites = [
            site if site.is_marker else site._replace(skip=Skip.FILTERED, follows=NONE, known=b"")
            for site in self._sites
        ]
        for number, value in zip(self.numbers[: self.inputs], self._values, strict=False):
            sites[number] = value._replace(origin=sites[number].origin, result=sites[number].result)
        given = [""] * self.results + self._result_names
        for i, source in enumerate(self._made):
            name = self.feeds.get(i) or given[i - self.results]
            origin = sites[source].origin._replace(op=RESULT, name=name)
            value = self._values[self.inputs + i]
            sites.append(value._replace(origin=origin, operands=(source,), result=i))
        results = [
            number if sites[number].size and sites[number].dtype else NONE
            for number in self.numbers[self.inputs :]
        ]
        return SiteTable(
            self.function.name, "op", tuple(sites), tuple(results), len(self.numbers), exact=True,
            fingerprint=WATCHED + self._fingerprint, options=_OPTIONS.to_json(),
        )  # fmt: skip

    @cached_property
    def parts(self) -> list[Part]:
        """For each of this process's devices, without a log."""
        return [
            Part(
                self.table, lambda: np.zeros(0, np.uint32), i,
                process=self.devices[i].process_index,
                device_name=str(self.devices[i]), function=self.function,
            )
            for i in self.local
        ]  # fmt: skip

    def name_of_input(self, position: int) -> str:
        return self._sites[self.numbers[position]].origin.name

    def inputs_of(self, leaves: Sequence[Any]) -> Sequence[Any]:
        if self.has_refs:
            with job_settings.set_aside():
                leaves = state.values_of(self._impure, leaves)
        return leaves if self._all_kept else [leaves[i] for i in self._kept]

    def results_of(self, leaves: Sequence[Any], results: Sequence[Any]) -> Sequence[Any]:
        if not self.has_refs:
            return results
        with job_settings.set_aside():
            return [*results, *(ref[...] for ref in effects.updated_refs(self._impure, leaves))]

    def measure(
        self, inputs: Sequence[Any], given: tuple[int, ...], results: Sequence[Any], which: Results
    ) -> Reading:
        """`given` are the positions of the inputs to measure."""
        meter, given_, made = self._meters.get((given, which)) or self._meter(given, which)
        values = [inputs[i] for i in given_] + [results[i] for i in made]
        if len(self.devices) == 1:
            return meter([[*map(compat.physical, values)] if self._has_keys else values])
        shardings = [self._placed[i][1] for i in given_]
        values[: len(given_)] = compat.sharded(values[: len(given_)], shardings)
        pieces = [compat.pieces(value) for value in values]
        return meter([[each[self.devices[i]] for each in pieces] for i in self.local])

    def _meter(
        self, given: tuple[int, ...], which: Results
    ) -> tuple[Meter | LateMeter, list[int], list[int]]:
        """Past a few patterns of new inputs, the others go unmeasured, and nothing is compiled."""
        if len(self._meters) >= _METERS and given:
            return self._meters.get(((), which)) or self._meter((), which)
        inputs, results = [i for i in given if not self._values[i].skip], self._chosen[which]
        positions = [*inputs, *(self.inputs + i for i in results)]
        meter = (LateMeter if which is Results.LATER and positions else Meter)(
            [self.numbers[i] for i in positions],
            [self._values[i] for i in positions],
            [self.devices[i] for i in self.local],
        )
        return self._meters.setdefault((given, which), (meter, inputs, results))

    @cached_property
    def lowering(self) -> compat.Lowering:
        """For a replay: it takes `arguments`, prints nothing, and runs on past its checks."""
        return compat.bare(checks.silenced(self._lowering))

    def arguments(self, inputs: Sequence[Any]) -> list[Any]:
        return [*self._constants, *inputs]

    @property
    def compiler_options(self) -> dict[str, Any]:
        return compat.compiler_options_of(self._lowering) | dict(self._given or {})

    @cached_property
    def rerun(self) -> Callable[[Sequence[Any]], Sequence[Any]]:
        """From inputs to results, by the job's own executable if the job cannot tell."""
        if compat.touches_host(self._impure):
            call = compile_plain(self.lowering, self._given).unsafe_call
            return lambda inputs: call(*self.arguments(inputs))
        if self._plain.ordered_effects or mlir.has_effects(self._lowering.stablehlo()):
            raise InputError(f"{self.function.label} has effects that a replay would repeat")

        def run(inputs: Sequence[Any]) -> Sequence[Any]:
            leaves = [None] * compat.argument_count(self._lowering)
            for position, value in zip(self._kept, inputs, strict=True):
                leaves[position] = value
            return self._plain(*self._lowering.const_args, *leaves)

        return run


def _site(aval: Any, sharding: Any, devices: Sequence[Any]) -> Site:
    """One device's piece of an input or a result. It has no origin yet."""
    site = Site(Kind.VALUE, Origin(""), conditional=True, per_device=len(devices) > 1)
    array = compat.physical_aval(aval)
    if aval is compat.TOKEN or array.dtype.name not in dtypes.BY_NAME or not array.size:
        return site._replace(skip=Skip.NOT_AN_ARRAY)
    shape = (*sharding.shard_shape(aval.shape), *array.shape[aval.ndim :])
    return site._replace(
        shape=shape, dtype=array.dtype.name,
        skip=Skip.ON_HOST if sharding.memory_kind not in (None, "device") else Skip.NOT,
        replicas=replicas.labels(aval, sharding, devices),
    )  # fmt: skip


def _bytes(site: Site) -> int:
    return site.size * dtypes.BY_NAME[site.dtype].numpy.itemsize if site.dtype else 0
