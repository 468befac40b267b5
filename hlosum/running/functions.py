"""Tracing a JAX function."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable
from dataclasses import fields
from functools import partial, update_wrapper
from typing import Any

import jax

from hlosum.dialects import compat
from hlosum.errors import InputError
from hlosum.formats.options import Options
from hlosum.running.program import Program
from hlosum.traces.trace import Trace

_OPTIONS = {field.name for field in fields(Options)}


def trace(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Like `jax.jit`, but the function returns `(its result, a Trace)`.

    It takes `jax.jit`'s keywords, and `level`, `strict`, `include`, `exclude`, `sites`,
    `capacity`, `reread` and `fault`. At the default `level="op"` the result may round differently
    from `jax.jit`'s; at `level="kernel"` it has the same bits.

    >>> import jax.numpy as jnp
    >>> out, trace = trace(jnp.tanh)(jnp.ones(3))
    >>> [record.op for record in trace.records]
    ['argument', 'stablehlo.tanh']
    """
    if function is None:
        return partial(trace, **options)
    return Traced(Jitted(function, **jit_options(options)), hlosum_options(options))


def hlosum_options(keywords: dict[str, Any]) -> Options:
    return Options(**{name: value for name, value in keywords.items() if name in _OPTIONS})


def jit_options(keywords: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in keywords.items() if name not in _OPTIONS}


class Jitted:
    """A jitted function, with the knowledge of which of its arguments are static."""

    def __init__(self, function: Callable[..., Any], **options: Any) -> None:
        if not callable(function):
            raise InputError(f"expected a function, not {type(function)}: modules go to hlosum.run")
        self.function = function
        # Jitting it again would lose its static arguments, its donation and its shardings.
        self.jit: Any = (
            function if compat.is_jitted(function) and not options else jax.jit(function, **options)
        )
        self._numbers, self._names = compat.static_arguments(self.jit)

    def split(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any, Any]:
        """The dynamic arguments and keywords, and a key for the static ones."""
        if not (self._numbers or self._names):
            return args, kwargs, ()
        static = {i % len(args) for i in self._numbers if -len(args) <= i < len(args)}
        named: list[Any] = [(i, args[i]) for i in sorted(static)]
        named += [(name, kwargs[name]) for name in self._names if name in kwargs]
        return (
            tuple(arg for i, arg in enumerate(args) if i not in static),
            {name: value for name, value in kwargs.items() if name not in self._names},
            tuple((where, type(value), value) for where, value in named),
        )


class Traced:
    """Compiles once per signature. It alone holds its programs, so they go when it goes."""

    def __init__(self, jitted: Jitted, options: Options) -> None:
        update_wrapper(self, jitted.function, updated=())
        self._jitted, self._options = jitted, options
        self._compiled: dict[Any, tuple[Program, Any]] = {}
        self._lock, self._steps = threading.Lock(), itertools.count()

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else partial(self, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> tuple[Any, Trace]:
        dynamic, keywords, static = self._jitted.split(args, kwargs)
        leaves, tree = jax.tree_util.tree_flatten((dynamic, keywords))
        step = next(self._steps)
        options = self._options.at_step(step)
        key = tree, static, options.fault, compat.trace_context(), *map(_signature, leaves)
        if (found := self._compiled.get(key)) is None:
            with self._lock:
                if (found := self._compiled.get(key)) is None:
                    lowered = self._jitted.jit.lower(*args, **kwargs)
                    program = Program(compat.lowering_of(lowered), options)
                    found = self._compiled[key] = program, lowered.out_tree
        program, out_tree = found
        results, trace = program.execute(leaves, step)
        while larger := program.grown(trace):
            program, self._compiled[key] = larger, (larger, out_tree)
            results, trace = program.execute(leaves, step)
        return out_tree.unflatten(results), trace


def _signature(leaf: Any) -> Any:
    if isinstance(leaf, jax.core.Tracer):
        raise InputError(
            "a traced function cannot run inside jit, grad, vmap or scan: "
            "apply hlosum.trace to the outermost function"
        )
    if isinstance(leaf, jax.Array):
        return leaf.aval, leaf.sharding, leaf.committed
    return jax.typeof(leaf)
