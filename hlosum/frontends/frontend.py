"""What hlosum asks of a framework."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

Function = Callable[..., Any]


class Call(NamedTuple):
    function: Any
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    bound: tuple[int | str, ...] = ()
    """The positions and keywords that a partial application or a method had fixed."""


class Adapter(NamedTuple):
    """A framework's function, taken apart into a `jax.jit` and the Python around its call."""

    jit: Any
    around: Callable[[Function], Function]
    """Given a stand-in for `jit`, the function as its user calls it. State that it updates in
    place is among `jit`'s results, and is written back only once the stand-in has returned."""


class Frontend:
    """Each method answers with nothing where the question is not its framework's."""

    def adapter(self, call: Call, jit_options: Mapping[str, Any]) -> Adapter | None:
        """How to run a function that is the framework's, or takes its objects."""
        return None

    def unbound(self, function: Any) -> Call | None:
        """The function inside one of the framework's partial applications, and what is bound."""
        return None

    def names(self, call: Call) -> Mapping[str, str]:
        """From JAX's names of a jit's arguments to the framework's. `call` is the jit's own."""
        return {}

    def refusal(self, error: Exception) -> str | None:
        """Why a function cannot be run, if that is what an error from tracing it means."""
        return None

    def check_message(self, callback: Function) -> Callable[..., str | None] | None:
        """If a `jax.pure_callback` is there to raise an error: from its operands to the message."""
        return None
