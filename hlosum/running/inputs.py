"""A module's inputs: from files, from a seed or from Python, checked against its signature."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.mlir import ir
from numpy.typing import NDArray

from hlosum.dialects.mlir import builder
from hlosum.errors import InputError, LimitError, one_line
from hlosum.formats import array_files, limits, options
from hlosum.formats.dtypes import DType

Signature = Sequence[tuple[tuple[int, ...], DType]]
"""The shape and dtype of each array argument. A size that the inputs decide is negative."""


def signature(kinds: Sequence[ir.Type]) -> Signature:
    """Tokens are left out: they are supplied when the module runs."""
    return [described for described in map(builder.describe, kinds) if described]


def seeded(wanted: Signature, seed: int) -> list[NDArray[Any]]:
    """Normal floats, fair booleans, and integers from 0 to 3, which suit most indices."""
    sizes = [(math.prod(shape), dtype.numpy.itemsize) for shape, dtype in wanted]
    needed = sum(n * width for n, width in sizes) + 8 * max((n for n, _ in sizes), default=0)
    if needed > limits.MEMORY:
        raise LimitError(
            f"seeding the arguments takes {needed / 2**30:,.0f} GiB, more than this machine has: "
            "export the module with smaller shapes"
        )
    random, arrays = np.random.default_rng(options.whole("seed", seed)), []
    for i, (shape, dtype) in enumerate(wanted):
        if min(shape, default=0) < 0:
            raise InputError(
                f"argument {i} has a dynamic shape, so a seed is not enough: give inputs"
            )
        if not dtype.is_float:
            values = random.integers(0, min(4, (dtype.mask ^ dtype.sign) + 1), shape)
        else:
            values = random.standard_normal(shape, np.float32)
            if dtype.parts == 2:
                values = values + 1j * random.standard_normal(shape, np.float32)
        arrays.append(np.asarray(values if dtype.signed else np.abs(values)).astype(dtype.numpy))
    return arrays


def checked(arrays: Sequence[Any], wanted: Signature) -> list[Any]:
    """XLA would run on anything of the right byte size, so nothing else gets that far."""
    if len(arrays) != len(wanted):
        raise InputError(f"the module takes {len(wanted)} arrays, but {len(arrays)} were given")
    return [_checked(i, *pair) for i, pair in enumerate(zip(arrays, wanted, strict=True))]


def _checked(i: int, array: Any, wanted: tuple[tuple[int, ...], DType]) -> Any:
    shape, dtype = wanted
    if isinstance(array, jax.Array) and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    elif not isinstance(array, jax.Array):
        try:
            array = _on_host(array, dtype)
        except (ValueError, OverflowError, TypeError) as error:
            raise InputError(f"argument {i} must be {dtype.name}: {one_line(error)}") from None
    sizes = zip(shape, array.shape, strict=False)
    if array.dtype != dtype.numpy or array.ndim != len(shape) or any(0 <= a != b for a, b in sizes):
        spelled = ", ".join("?" if size < 0 else str(size) for size in shape)
        raise InputError(
            f"argument {i} must be {dtype.name}[{spelled}], not {array.dtype}{list(array.shape)}"
        )
    return array


def _on_host(given: Any, dtype: DType) -> NDArray[Any]:
    if type(given) in (int, float, bool, complex):  # a Python number has no width of its own
        widest = complex if dtype.parts == 2 else float if dtype.is_float else int
        kinds = [bool, int, float, complex]
        fits = kinds.index(type(given)) <= kinds.index(widest)
        array = np.array(given, dtype.numpy if fits else None)
        if fits and not dtype.is_float and int(array) != given:
            raise ValueError(f"{given} is out of its range")
        return array
    array = np.asarray(given)
    if not array.dtype.isnative:
        return array.astype(array.dtype.newbyteorder("="))
    return array_files.named(array, dtype)
