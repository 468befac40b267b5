"""Giving a function's arguments the names that they have in its framework."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from itertools import zip_longest
from typing import Any

from jax.extend.mlir import ir

from hlosum.dialects import compat, effects
from hlosum.dialects.mlir import module as mlir
from hlosum.dialects.origins import place_of
from hlosum.frontends import frameworks
from hlosum.frontends.frontend import Call


def argument_names(
    function: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> dict[str, str]:
    """From JAX's names, such as `model.states[0][3]`, to the likes of `model.decoder.kernel`.

    `function` is what was given to `jax.jit`, and the arguments are a call's, static ones too. No
    array is read or kept.
    """
    names: dict[str, str] = {}
    for frontend in frameworks.loaded():
        # These read the insides of a framework. A release that has changed them costs the names.
        with suppress(Exception):
            names |= frontend.names(Call(function, args, kwargs))
    return names


def renamed(lowering: compat.Lowering, names: Mapping[str, str]) -> compat.Lowering:
    """`lowering` with its arguments renamed, for sites and filters at both levels."""
    lost = effects.lost_names(lowering)
    if not (names or lost):
        return lowering
    module = mlir.clone(lowering.stablehlo())
    arguments = list(mlir.body(mlir.entry(module)).arguments)
    for argument, known in zip_longest(reversed(arguments), reversed(lost)):
        name = known or place_of(argument.location).name
        if known or name in names:
            argument.set_location(ir.Location.name(names.get(name, name), context=module.context))
    return compat.with_module(lowering, module)
