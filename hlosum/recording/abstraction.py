"""Working out the types of a call's arguments once, and not in each step.

JAX's dispatcher in C++ knows them at a glance. Where it steps aside, Python takes 5 µs for each.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax._src import array, pjit
from jax._src.random import prng

from hlosum.dialects import compat

_FUNCTIONS = 256
_in_python, _Array = pjit._infer_input_type, array.ArrayImpl


class Types:
    """Stands in for `pjit._infer_input_type`, and remembers each function's latest answer."""

    def __init__(self) -> None:
        self._latest: dict[int, tuple[list[Any], Any]] = {}

    def __call__(self, function: Any, describe: Any, leaves: Sequence[Any]) -> Any:
        looks = [(x.aval, x._sharding) if type(x) is _Array else _look(x) for x in leaves]
        if None in looks:
            return _in_python(function, describe, leaves)
        looks.append(compat.trace_context())
        known, avals = self._latest.get(id(function), (None, None))
        if known != looks:
            avals = _in_python(function, describe, leaves)
        if len(self._latest) >= _FUNCTIONS:
            self._latest.clear()
        self._latest[id(function)] = (
            looks,
            avals,
        )  # the same objects come again, and compare at once
        return avals


def _look(leaf: Any) -> Any:
    """All that its type depends on, or None for a tracer, a `jax.Ref` and the like."""
    kind = type(leaf)
    if kind is np.ndarray or isinstance(leaf, np.number | np.bool_):
        return kind, leaf.shape, leaf.dtype
    if kind is prng.PRNGKeyArray and type(data := leaf._base_array) is _Array:
        return kind, leaf._impl, data.aval, data._sharding
    return kind if kind in (float, bool) or (kind is int and abs(leaf) < 2**31) else None
