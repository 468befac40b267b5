"""Tracing a JAX function."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial, update_wrapper
from typing import Any

import jax

from hlosum.dialects import compat, effects, signatures
from hlosum.dialects.mlir import module as mlir
from hlosum.errors import InputError
from hlosum.formats.options import Fault, Options, Patterns
from hlosum.frontends import pytorch
from hlosum.running import state
from hlosum.running.growth import Growing
from hlosum.running.jitted import JIT_KEYWORDS, Jitted, check_callable
from hlosum.running.plain import with_plain
from hlosum.running.program import Program, compile_plain
from hlosum.traces.trace import Trace


def trace(
    function: Callable[..., Any] | None = None,
    /,
    *,
    level: str = "op",
    strict: bool = False,
    include: Patterns = (),
    exclude: Patterns = (),
    sites: str | None = None,
    capacity: int | None = None,
    reread: bool = False,
    fault: Fault | None = None,
    plain: bool = False,
    compiler_options: Mapping[str, Any] | None = None,
    **jit_options: Any,
) -> Any:
    """Like `jax.jit`, whose keywords it takes, but the function returns `(its result, a Trace)`.

    A function of Flax NNX, Equinox or Keras takes its usual arguments, and updates its state.
    A PyTorch module, or a function of tensors, runs eagerly.

    At `level="op"` the result may round differently from `jax.jit`'s, so two such traces cannot
    show that two set-ups agree. With `plain=True` each call first runs the program unobserved, on
    copies of its state, and the trace keeps records of those results too. At `level="kernel"` the
    result has `jax.jit`'s bits already.

    >>> import jax.numpy as jnp
    >>> out, trace = trace(jnp.tanh)(jnp.ones(3))
    >>> [record.op for record in trace.records]
    ['argument', 'stablehlo.tanh']
    """
    # Any other keyword that is not `jax.jit`'s is for `Options` to take or refuse.
    others = {name: jit_options.pop(name) for name in jit_options.keys() - JIT_KEYWORDS}
    options = Options(level, strict, include, exclude, sites, capacity, reread, fault, **others)
    if plain not in (False, True):
        raise InputError(f"plain is True or False, not {plain!r}")
    decorate = partial(
        Traced,
        options=options,
        jit_options=jit_options,
        compiler_options=compiler_options,
        plain=plain and level == "op",
    )
    return decorate if function is None else decorate(function)


@dataclass
class _Compiled:
    """A function's programs for one signature."""

    growing: Growing
    out_tree: Any
    compiler_options: Mapping[str, Any] | None

    def plain(self, leaves: Sequence[Any]) -> state.Arrays:
        values = state.values_of(self.growing.program.lowering, leaves)
        call, donates = self._plain
        return state.on_host(call(*(state.copies(values) if donates else values)))

    @cached_property
    def _plain(self) -> tuple[Callable[..., list[Any]], bool]:
        pure = effects.without_refs(self.growing.program.lowering)
        executable = compile_plain(pure, self.compiler_options)
        return compat.caller(pure, executable), mlir.donates(pure.stablehlo())


class Traced:
    """Compiles once per signature. It alone holds its programs, so they go when it goes."""

    def __init__(
        self,
        function: Callable[..., Any],
        options: Options,
        jit_options: Mapping[str, Any],
        compiler_options: Mapping[str, Any] | None,
        plain: bool,
    ) -> None:
        check_callable(function)
        update_wrapper(self, function, updated=())
        self._function, self._options, self._plain = function, options, plain
        self._jit_options, self._compiler_options = jit_options, compiler_options
        self._jitted: dict[tuple[type, ...], Jitted] = {}
        self._compiled: dict[Any, _Compiled] = {}
        self._last: tuple[Any, _Compiled | None] = None, None
        self._lock, self._steps = threading.Lock(), itertools.count()

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else partial(self, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> tuple[Any, Trace]:
        kinds = (*map(type, args), *map(type, kwargs.values()))
        if (jitted := self._jitted.get(kinds)) is None:
            if pytorch.is_given(self._function, (args, kwargs)):
                if self._options != Options() or self._jit_options or self._compiler_options:
                    raise InputError("a PyTorch run is traced whole, and takes no options")
                run = pytorch.eager_run(self._function, args, kwargs)
                return run.output, run.trace
            jitted = Jitted(self._function, args, kwargs, self._jit_options)
            jitted = self._jitted.setdefault(kinds, jitted)
        traces: list[Trace] = []
        result = jitted.around(partial(self._run, jitted, traces))(*args, **kwargs)
        return result, traces[0]

    def _run(self, jitted: Jitted, traces: list[Trace], /, *args: Any, **kwargs: Any) -> Any:
        """Stands in for the `jax.jit`."""
        dynamic, keywords, static = jitted.split(args, kwargs)
        leaves, tree = jax.tree_util.tree_flatten((dynamic, keywords))
        step = next(self._steps)
        options = self._options.at_step(step)
        key = tree, static, options.fault, compat.trace_context(), *signatures.of(leaves)
        last, compiled = self._last  # comparing is mostly by identity, and hashing is not
        if key != last and (compiled := self._compiled.get(key)) is None:
            with self._lock:
                if (compiled := self._compiled.get(key)) is None:
                    lowering, out_tree = jitted.lower(args, kwargs)
                    growing = Growing(Program(lowering, options, self._compiler_options))
                    compiled = _Compiled(growing, out_tree, self._compiler_options)
                    self._compiled[key] = compiled
        assert compiled is not None
        self._last = key, compiled
        plain = compiled.plain(leaves) if self._plain else None
        results, trace = compiled.growing.run(lambda program: program.execute(leaves, step))
        traces.append(trace if plain is None else with_plain(trace, plain))
        return compiled.out_tree.unflatten(results)
