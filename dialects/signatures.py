"""What a compiled program depends on in its arguments, read without JAX's Python properties."""

from __future__ import annotations

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import jax
from jax._src.array import ArrayImpl

from hlosum.errors import InputError

_of_array = attrgetter("aval", "_sharding", "_committed")


def of(leaves: Sequence[Any]) -> list[Any]:
    return [_of_array(leaf) if type(leaf) is ArrayImpl else _of_other(leaf) for leaf in leaves]


def _of_other(leaf: Any) -> Any:
    if isinstance(leaf, jax.core.Tracer):
        raise InputError(
            "a traced function cannot run inside jit, grad, vmap or scan: "
            "apply hlosum.trace to the outermost function"
        )
    if isinstance(leaf, jax.Array):
        return leaf.aval, leaf.sharding, leaf.committed
    return jax.typeof(leaf)
