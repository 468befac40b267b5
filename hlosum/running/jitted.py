"""A function as JAX compiles it: a `jax.jit`, with what its framework does around each call."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import jax

from hlosum.dialects import compat
from hlosum.errors import InputError
from hlosum.frontends import frameworks, names
from hlosum.frontends.frontend import Call

JIT_KEYWORDS = inspect.signature(jax.jit).parameters.keys() - {"fun", "compiler_options"}


class _Stop(BaseException):
    """Leaves a framework's Python before it writes any state back."""


def check_callable(function: Any) -> None:
    if not callable(function):
        raise InputError(f"expected a function, not {type(function)}: modules go to hlosum.run")


class Jitted:
    """The arguments decide whose function it is: one that takes an NNX model is NNX's."""

    def __init__(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        options: Mapping[str, Any],
    ) -> None:
        self.jit, self.around = frameworks.adapter(Call(function, args, kwargs), options)
        self._numbers, self._names = compat.static_arguments(self.jit)

    def instead[T](
        self, action: Callable[..., T], args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> T:
        """Call `action` with the arguments that `jit` would get, and leave all state alone."""

        def stop(*args: Any, **kwargs: Any) -> NoReturn:
            raise _Stop(action(*args, **kwargs))

        try:
            self.around(stop)(*args, **kwargs)
        except _Stop as stopped:
            return stopped.args[0]  # type: ignore[no-any-return]
        raise AssertionError("the framework did not call its jit")

    def split(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any, Any]:
        """`jit`'s dynamic arguments and keywords, and a key for the static ones."""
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

    def lower(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[compat.Lowering, Any]:
        """The lowering for `jit`'s arguments, and the tree of its results."""
        try:
            traced = self.jit.trace(*args, **kwargs)
        except Exception as error:
            if reason := frameworks.refusal(error):
                raise InputError(reason) from error
            raise
        if any(aval.is_high for aval in (*traced.jaxpr.in_avals, *traced.jaxpr.out_avals)):
            raise InputError("the function takes or returns a hijax value: use arrays in its place")
        lowered = traced.lower()
        better = names.argument_names(self.jit.__wrapped__, args, kwargs)
        return names.renamed(compat.lowering_of(lowered), better), lowered.out_tree
