"""Running a lowered function without touching its caller's state."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from hlosum.dialects import compat, effects

Arrays = list[NDArray[Any]]


def values_of(lowering: compat.Lowering, leaves: Sequence[Any]) -> list[Any]:
    """The arguments of `effects.without_refs(lowering)`, from the function's flat arguments."""
    arguments = (*leaves, *effects.closed_over_refs(lowering))
    return [x[...] if isinstance(x, jax.Ref) else x for x in arguments]


def copies(leaves: Sequence[Any]) -> list[Any]:
    """For a program that donates its arguments."""
    return [jnp.copy(x) if isinstance(x, jax.Array) else x for x in leaves]


@contextmanager
def restoring(refs: Sequence[Any]) -> Iterator[None]:
    """Give each `jax.Ref` its value back at the end."""
    before = [ref[...] for ref in refs]
    try:
        yield
    finally:
        for ref, value in zip(refs, before, strict=True):
            ref[...] = value


def on_host(tree: Any) -> Arrays:
    """The leaves but for tokens, as the module has them."""
    leaves = (x for x in jax.tree.leaves(tree) if not isinstance(x, effects.Token))
    return [host_array(_canonical(x)) for x in leaves]


def _canonical(leaf: Any) -> Any:
    """JAX narrows Python's and NumPy's 64-bit numbers."""
    return leaf if getattr(leaf, "dtype", None) == jax.dtypes.float0 else jnp.asarray(leaf)


def host_array(value: Any) -> NDArray[Any]:
    """A PRNG key is its data, and the gradient of an integer is `False`."""
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    array = np.asarray(value)
    return np.zeros(array.shape, bool) if array.dtype == jax.dtypes.float0 else array
