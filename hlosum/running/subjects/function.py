"""A JAX function as a subject. It is run as a pure one, whatever state it updates."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import jax
from jax.extend.mlir import ir

from hlosum.dialects import compat, effects
from hlosum.dialects.mlir import module as mlir
from hlosum.running import checks, state
from hlosum.running.jitted import Jitted
from hlosum.running.program import Program, compile_plain
from hlosum.running.state import Arrays
from hlosum.running.subjects.side import Side, device_named
from hlosum.running.subjects.subject import Subject
from hlosum.traces.trace import Trace


class FunctionSubject(Subject):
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
