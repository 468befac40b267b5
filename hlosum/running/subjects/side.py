"""How one side of a comparison is run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from hlosum.errors import InputError
from hlosum.gpu_runtime import platforms


@dataclass(frozen=True)
class Side:
    """One side of a comparison. What it leaves out is as the call to `compare` gives it.

    >>> import jax.numpy as jnp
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


def device_named(name: Any) -> Any:
    if not isinstance(name, str):
        return name
    platform, _, number = name.partition(":")
    if number and not number.isdigit():
        raise InputError(f"bad device {name!r}: write cpu, cuda or cuda:1")
    return platforms.devices(platform, int(number or 0) + 1)[-1]
