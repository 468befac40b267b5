"""A function or a module with its arguments, to be run as often as a verdict needs."""

from __future__ import annotations

import inspect
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.mlir import ir
from numpy.typing import NDArray

from hlosum.dialects import compat
from hlosum.dialects.loading.read import read
from hlosum.dialects.mlir import contract
from hlosum.dialects.mlir import module as mlir
from hlosum.errors import InputError
from hlosum.formats import dtypes
from hlosum.formats.options import Options, Point
from hlosum.formats.sites import SiteTable
from hlosum.gpu_runtime import platforms
from hlosum.running.functions import Jitted
from hlosum.running.modules import Runner
from hlosum.running.program import Program, compile_plain
from hlosum.traces.trace import Trace

Arrays = list[NDArray[Any]]

_CAPTURE_RUNS, _CAPTURE_BYTES = 8, 2**29
_JIT_KEYWORDS = set(inspect.signature(jax.jit).parameters) - {"fun", "device", "compiler_options"}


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
        self._jit = take(_JIT_KEYWORDS)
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
        program = Program(self.lowering, options, self._given)

        def run() -> tuple[Arrays, Trace]:
            nonlocal program
            while True:
                outputs, trace = self._execute(program)
                if (larger := program.grown(trace, must_be_safe=False)) is None:
                    return outputs, trace
                program = larger

        return run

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


def on_host(tree: Any) -> Arrays:
    def array(leaf: Any) -> NDArray[Any]:
        is_key = isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        return np.asarray(jax.random.key_data(leaf) if is_key else jnp.asarray(leaf))

    return [array(leaf) for leaf in jax.tree.leaves(tree) if not _is_float0(leaf)]


def _is_float0(leaf: Any) -> bool:
    return bool(getattr(leaf, "dtype", None) == jax.dtypes.float0)


class _Function(Subject):
    def __init__(self, side: Side, jit_options: dict[str, Any]) -> None:
        super().__init__(side)
        self._jitted, self._device = Jitted(side.function, **jit_options), device_named(side.device)
        self._args, self._kwargs = tuple(side.args or ()), dict(side.kwargs or {})
        if self._device is not None:
            self._args, self._kwargs = self._placed()
        with self._on_device():
            lowered = self._jitted.jit.lower(*self._args, **self._kwargs)
        self.lowering = compat.lowering_of(lowered)

    def _on_device(self) -> Any:
        return jax.default_device(self._device or jax.config.jax_default_device)

    def _placed(self) -> Any:
        """The arguments, with the dynamic ones as JAX's own arrays on the device."""
        static = {where for where, _, _ in self._jitted.split(self._args, self._kwargs)[2]}

        def place(where: int | str, value: Any) -> Any:
            put = partial(jax.device_put, device=self._device)
            return value if where in static else jax.tree.map(put, value)

        args = tuple(place(i, value) for i, value in enumerate(self._args))
        return args, {name: place(name, value) for name, value in self._kwargs.items()}

    def _leaves(self) -> list[Any]:
        leaves = jax.tree.leaves(self._jitted.split(self._args, self._kwargs)[:2])
        if self._donates:  # the caller's arrays must outlive the verdict
            return [jnp.copy(x) if isinstance(x, jax.Array) else x for x in leaves]
        return leaves

    @cached_property
    def _donates(self) -> bool:
        return mlir.donates(self.lowering.stablehlo())

    @cached_property
    def _compiled(self) -> Any:
        return compat.caller(self.lowering, compile_plain(self.lowering, self._given))

    def plain(self) -> Arrays | None:
        if not self.eager:
            return on_host(self._compiled(*self._leaves()))
        args, kwargs = self._placed()
        try:
            with jax.disable_jit(), self._on_device():
                return on_host(self._jitted.function(*args, **kwargs))
        except NotImplementedError:  # some primitives have no eager form
            return None

    def edited(self, module: ir.Module) -> Arrays:
        lowering = compat.with_module(self.lowering, module)
        call = compat.caller(lowering, compile_plain(lowering, self._given))
        return on_host(call(*self._leaves()))

    def module(self) -> tuple[ir.Module, Arrays]:
        inputs = compat.module_inputs(self.lowering, self._leaves())
        return self.lowering.stablehlo(), on_host(inputs)

    def _execute(self, program: Program) -> tuple[Arrays, Trace]:
        results, trace = program.execute(self._leaves())
        return on_host(results), trace


class _Module(Subject):
    def __init__(self, side: Side, inputs: Any, seed: int) -> None:
        super().__init__(side)
        one = not isinstance(side.device, str | None) or ":" in (side.device or "")
        devices = [device_named(side.device)] if one else side.device
        self._bound = Runner(read(side.function), inputs, seed, devices)
        self.lowering = self._bound.lowering
        self.seed = seed if inputs is None and self._bound.inputs else None
        if contract.is_instrumented(self._bound.module):
            raise InputError("the module is instrumented already: start from the original")

    def plain(self) -> Arrays | None:
        return None if self.eager else self._bound.plain(self._given)

    def edited(self, module: ir.Module) -> Arrays:
        return self._bound.plain(self._given, module)

    def module(self) -> tuple[ir.Module, Arrays]:
        return self._bound.module, [np.asarray(x) for x in self._bound.inputs]

    def _execute(self, program: Program) -> tuple[Arrays, Trace]:
        return self._bound.execute(program)
