"""A function or a module with its arguments, to be run as often as a verdict needs."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np
from jax.extend.mlir import ir
from numpy.typing import NDArray

from hlosum.dialects import compat, effects
from hlosum.dialects.loading.read import read
from hlosum.dialects.mlir import contract
from hlosum.dialects.mlir import module as mlir
from hlosum.errors import InputError
from hlosum.formats import dtypes
from hlosum.formats.options import Options, Point
from hlosum.formats.sites import SiteTable
from hlosum.gpu_runtime import platforms
from hlosum.running import checks, state
from hlosum.running.growth import Growing
from hlosum.running.jitted import JIT_KEYWORDS, Jitted
from hlosum.running.modules import Runner
from hlosum.running.program import Program, compile_plain
from hlosum.traces.trace import Trace

Arrays = state.Arrays

_CAPTURE_RUNS, _CAPTURE_BYTES = 8, 2**29


@dataclass(frozen=True)
class Side:
    """One side of a comparison. What it leaves out is as the call to `compare` gives it.

    >>> Side(jnp.sin, args=(1.0,), device="cpu").eager
    False
    """

    function: Any = None
    """A JAX function, or a module."""
    args: Sequence[Any] | None = None
    kwargs: Mapping[str, Any] | None = None
    compiler_options: Mapping[str, Any] | None = None
    device: Any = None
    """A `jax.Device`, or a name such as `"cpu"` or `"cuda:1"`."""
    eager: bool = False
    values: Any = None
    """In place of a function: saved activations, as a dict of arrays, an `.npz` or a
    `.safetensors` file."""

    def over(self, base: Side) -> Side:
        given = {f.name: getattr(self, f.name) for f in fields(self)}
        side = replace(base, **{name: x for name, x in given.items() if x is not None})
        options = {**(base.compiler_options or {}), **(self.compiler_options or {})}
        return replace(side, compiler_options=options)


class Call:
    """The arguments of a live verdict, sorted into hlosum's, `jax.jit`'s and the function's."""

    def __init__(self, function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        def take(names: Any) -> dict[str, Any]:
            return {name: keywords.pop(name) for name in list(keywords) if name in names}

        self.options = take(
            {"level", "strict", "include", "exclude", "sites", "capacity", "reread"}
        )
        self._jit = take(JIT_KEYWORDS - {"device"})
        placed = take({"compiler_options", "device", "platform"})
        self._module = {} if callable(function) else take({"inputs", "seed"})
        if "fault" in keywords:
            raise InputError("plant a fault with hlosum.trace or run, and diff the two traces")
        kwargs = {**keywords.pop("kwargs", {}), **keywords}
        device = placed.get("device") or placed.get("platform")
        self.side = Side(function, args, kwargs, placed.get("compiler_options"), device)

    def subject(self, side: Side | None = None) -> Subject:
        side = side.over(self.side) if side else self.side
        if callable(side.function):
            return _Function(side, self._jit)
        if side.kwargs or self._jit:
            raise InputError(f"a module takes no keyword {next(iter(side.kwargs or self._jit))!r}")
        inputs: Any = list(side.args or ()) or self._module.get("inputs")
        if (
            side.args
            and len(inputs) == 1
            and isinstance(inputs[0], list | tuple | str | os.PathLike)
        ):
            inputs = inputs[0]
        return _Module(side, inputs, self._module.get("seed", 0))


def device_named(name: Any) -> Any:
    if not isinstance(name, str):
        return name
    platform, _, number = name.partition(":")
    if number and not number.isdigit():
        raise InputError(f"bad device {name!r}: write cpu, cuda or cuda:1")
    return platforms.devices(platform, int(number or 0) + 1)[-1]


class Subject(ABC):
    """Each run starts from the same state, and leaves the caller's alone. Its arrays are the
    module's results but for tokens, which include the final values of state updated in place."""

    lowering: compat.Lowering
    seed: int | None = None
    """Where the arguments were made from a seed."""
    raised: str | None = None
    """The message of a check in the program, such as `equinox.error_if`, that a run failed."""

    def __init__(self, side: Side) -> None:
        self.eager, self._given = side.eager, dict(side.compiler_options or {})

    @property
    def compiler_options(self) -> dict[str, Any]:
        return compat.compiler_options_of(self.lowering) | self._given

    @property
    def platform(self) -> str:
        return platforms.platform_of(compat.devices_of(self.lowering)[0])

    @property
    def has_kernel_level(self) -> bool:
        return self.platform in platforms.NATIVE

    @abstractmethod
    def plain(self) -> Arrays | None:
        """The results with nothing observed; None if there is no way to run it so."""

    @abstractmethod
    def edited(self, module: ir.Module) -> Arrays:
        """The plain results of an edited copy of its module, which has the same signature."""

    @abstractmethod
    def module(self) -> tuple[ir.Module, Arrays]:
        """The module, which is not to be changed, and its arguments."""

    @abstractmethod
    def _execute(self, program: Program) -> tuple[Arrays, Trace]: ...

    def observed(self, options: Options) -> Callable[[], tuple[Arrays, Trace]]:
        """Compiles once, or again for a larger log, and returns what runs it."""
        if self.eager:  # a barrier after each op stands in for running them one by one
            options = replace(options, level="op", strict=True, reread=False)
        growing = Growing(Program(self.lowering, options, self._given), on_copies=True)
        return partial(growing.run, self._execute)

    def values(
        self, points: Sequence[Point], table: SiteTable, options: Options
    ) -> dict[Point, NDArray[Any]]:
        """The values at as many points as a few reruns fetch: each takes one trip of a site."""
        rounds: list[dict[int, Point]] = [{} for _ in range(_CAPTURE_RUNS)]
        room = _CAPTURE_BYTES
        for point in dict.fromkeys(points):
            site = table.sites[point.site]
            size = site.size * dtypes.BY_NAME[site.dtype].lane_bits // 4
            free = next((each for each in rounds if point.site not in each), None)
            if free is not None and size <= room:
                free[point.site], room = point, room - size
        values: dict[Point, NDArray[Any]] = {}
        for chosen in filter(None, rounds):
            # Each device copies its own piece, so the device is chosen when the log is read.
            wanted = tuple(Point(point.site, point.iteration) for point in chosen.values())
            _, trace = self.observed(replace(options, capture=wanted))()
            for device in {point.device for point in chosen.values()}:
                part = next(p for p in trace.parts if device in (None, p.device))
                found = part.captured()
                values |= {p: found[p.site] for p in chosen.values() if p.device == device}
        return values


class _Function(Subject):
    def __init__(self, side: Side, jit_options: dict[str, Any]) -> None:
        super().__init__(side)
        self._call = tuple(side.args or ()), dict(side.kwargs or {})
        self._jitted = Jitted(side.function, *self._call, jit_options)
        self._device, self._failures = device_named(side.device), list[str]()
        with self._on_device(), effects.checks_as_callbacks():
            lowering, leaves = self._jitted.instead(self._lower, *self._call)
        self._impure, self._refs = lowering, effects.updated_refs(lowering, leaves)
        self._values = state.values_of(lowering, leaves)
        self.lowering = checks.disarmed(effects.without_refs(lowering), self._failures.append)
        self._donates = mlir.donates(self.lowering.stablehlo())

    def _on_device(self) -> Any:
        return jax.default_device(self._device or jax.config.jax_default_device)

    def _lower(self, /, *args: Any, **kwargs: Any) -> tuple[compat.Lowering, list[Any]]:
        if self._device is not None:
            args, kwargs = self._placed(args, kwargs)
        leaves = jax.tree.leaves(self._jitted.split(args, kwargs)[:2])
        return self._jitted.lower(args, kwargs)[0], leaves

    def _placed(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The arguments, with the dynamic ones as JAX's own arrays on the device."""
        static = {where for where, _, _ in self._jitted.split(args, kwargs)[2]}

        def put(leaf: Any) -> Any:
            if not isinstance(leaf, jax.Ref):
                return jax.device_put(leaf, self._device)
            return jax.new_ref(put(leaf[...]))

        def place(where: int | str, value: Any) -> Any:
            return value if where in static else jax.tree.map(put, value)

        args = tuple(place(i, value) for i, value in enumerate(args))
        return args, {name: place(name, value) for name, value in kwargs.items()}

    def _leaves(self) -> list[Any]:
        return state.copies(self._values) if self._donates else self._values

    def _finished(self, results: Sequence[Any]) -> Arrays:
        arrays = state.on_host(results)
        self.raised = self.raised or next(iter(self._failures), None)
        return arrays

    @cached_property
    def _compiled(self) -> Any:
        return compat.caller(self.lowering, compile_plain(self.lowering, self._given))

    def plain(self) -> Arrays | None:
        if not self.eager:
            return self._finished(self._compiled(*self._leaves()))
        try:
            with jax.disable_jit(), self._on_device(), state.restoring(self._refs):
                return self._jitted.instead(self._eagerly, *self._call)
        except NotImplementedError:  # some primitives have no eager form
            return None
        except Exception:
            # Op by op there is no running past a check. Any other error is the caller's to see.
            self._finished(self._compiled(*self._leaves()))
            if self.raised is None:
                raise
            return None

    def _eagerly(self, /, *args: Any, **kwargs: Any) -> Arrays:
        args, kwargs = self._placed(args, kwargs)
        results = state.on_host(self._jitted.jit(*args, **kwargs))
        leaves = jax.tree.leaves(self._jitted.split(args, kwargs)[:2])
        return results + state.on_host([x[...] for x in effects.updated_refs(self._impure, leaves)])

    def edited(self, module: ir.Module) -> Arrays:
        lowering, known = compat.with_module(self.lowering, module), len(self._failures)
        call = compat.caller(lowering, compile_plain(lowering, self._given))
        arrays = state.on_host(call(*self._leaves()))
        del self._failures[known:]  # they are not this program's
        return arrays

    def module(self) -> tuple[ir.Module, Arrays]:
        inputs = compat.module_inputs(self.lowering, self._values)
        return self.lowering.stablehlo(), state.on_host(inputs)

    def _execute(self, program: Program) -> tuple[Arrays, Trace]:
        results, trace = program.execute(self._leaves())
        return self._finished(results), trace


class _Module(Subject):
    def __init__(self, side: Side, inputs: Any, seed: int) -> None:
        super().__init__(side)
        one = not isinstance(side.device, str | None) or ":" in (side.device or "")
        devices = [device_named(side.device)] if one else side.device
        self._bound = Runner(read(side.function), inputs, seed, devices)
        self.lowering = self._bound.lowering
        self.seed = self._bound.seed
        if contract.is_instrumented(self._bound.module):
            raise InputError("the module is instrumented already: start from the original")

    def plain(self) -> Arrays | None:
        return None if self.eager else self._bound.plain(self._given)

    def edited(self, module: ir.Module) -> Arrays:
        return self._bound.edited(module, self._given)

    def module(self) -> tuple[ir.Module, Arrays]:
        return self._bound.module, [np.asarray(x) for x in self._bound.inputs]

    def _execute(self, program: Program) -> tuple[Arrays, Trace]:
        return self._bound.execute(program)
