"""The calling convention of `jax.export`, which its module alone does not tell."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.mlir import ir

from hlosum.dialects.mlir import builder, contract
from hlosum.dialects.mlir import module as mlir
from hlosum.errors import InputError

_CONVENTION = "hlosum.exported"


def note_convention(module: ir.Module, exported: jax.export.Exported) -> ir.Module:
    told = exported.platforms, exported.module_kept_var_idx, len(exported.in_avals)
    contract.set_text(module, _CONVENTION, json.dumps(told))
    return module


def choose_platform(module: ir.Module, platform: str) -> None:
    """A module for several platforms takes the index of one first. Make that a constant."""
    platforms, *rest = _convention(module)
    if len(platforms) < 2:
        return
    if platform not in platforms:
        raise InputError(f"the module was exported for {', '.join(platforms)}, not for {platform}")
    function = mlir.entry(module)
    block = mlir.body(function)
    with module.context, function.location, ir.InsertionPoint.at_block_begin(block):
        index = builder.constant(
            platforms.index(platform), builder.Tensor(block.arguments[0]).element
        )
        block.arguments[0].replace_all_uses_with(index.value)
        block.erase_argument(0)
        function.attributes["arg_attrs"] = ir.ArrayAttr.get(
            list(function.attributes["arg_attrs"])[1:]
        )
        mlir.retype(function)
    contract.set_text(module, _CONVENTION, json.dumps([[platform], *rest]))


def is_exported(module: ir.Module) -> bool:
    """Then it may hold several platforms' calls, in branches that the others do not take."""
    return _CONVENTION in module.operation.attributes


def used_inputs(module: ir.Module, inputs: Sequence[Any]) -> Sequence[Any]:
    """The module lacks the function's unused arguments, but a user may well give them."""
    _, kept, count = _convention(module)
    return [inputs[i] for i in kept] if len(inputs) == count else inputs


def _convention(module: ir.Module) -> list[Any]:
    return json.loads(mlir.attribute(module.operation, _CONVENTION, "[[], [], -1]"))
