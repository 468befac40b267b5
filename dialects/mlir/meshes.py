"""Shardy's manual computations, which `shard_map` and `pmap` lower to.

Where a program has one, each device has a log of its own, and the log that the program returns
is theirs stacked along the rows. A log declared replicated would verify, run, and be wrong.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jax.extend.mlir import ir

from hlosum.dialects.mlir import builder
from hlosum.dialects.mlir import module as mlir

MANUAL = "sdy.manual_computation"


class Mesh(NamedTuple):
    reference: str
    """`@name`, or an inline mesh."""
    axes: str
    """The quoted names of the manual axes, in the mesh's order."""
    devices: int

    @property
    def log_sharding(self) -> str:
        return self.sharding([[self.axes], ()])

    def sharding(self, splits: Sequence[Sequence[str]]) -> str:
        """`splits` has, for each dimension, the axes that it is split over."""
        dimensions = ", ".join(f"{{{', '.join(axes)}}}" for axes in splits)
        return f"<{self.reference}, [{dimensions}]>"

    def spelled(self) -> str:
        return f"{self.reference};{self.axes};{self.devices}"

    @classmethod
    def parse(cls, text: str) -> Mesh:
        reference, axes, devices = text.split(";")
        return cls(reference, axes, int(devices))


def mesh_of(manual: ir.Operation, module: ir.Module) -> Mesh | None:
    """The mesh of a manual computation, cut down to the axes that it makes manual."""
    shardings = f"{manual.attributes['in_shardings']}{manual.attributes['out_shardings']}"
    found = re.search(r"\[<(@[\w.$]+|mesh<.*?\]>), \[", shardings)
    if not found:
        return None
    reference, definition = found[1], _definition(found[1], module)
    chosen = re.findall(r'"[^"]*"', str(manual.attributes["manual_axes"]))
    axes = {name: size for name, size in axes_of(definition).items() if name in chosen}
    return Mesh(reference, ", ".join(axes), math.prod(axes.values()))


def replicas(
    manual: ir.Operation, side: str, mesh: Mesh, module: ir.Module
) -> list[tuple[int, ...]]:
    """`Site.replicas` for each value of `side`, which is `in_shardings` or `out_shardings`."""
    definition = _definition(mesh.reference, module)
    axes, order = axes_of(definition), re.search(r"device_ids=\[(.*?)\]", definition)
    place = np.argsort(list(map(int, order[1].split(",")))) if order else np.arange(mesh.devices)
    coordinates = dict(zip(axes, np.unravel_index(place, list(axes.values())), strict=True))
    labels = []
    for sharding in str(manual.attributes[side]).split(f"<{mesh.reference}, ")[1:]:
        label = np.zeros_like(place)
        for name in sorted(set(re.findall(r'"[^"]*"', re.sub(r"replicated={.*?}", "", sharding)))):
            label = label * axes[name] + coordinates[name]
        labels.append(tuple(np.unique(label, return_inverse=True)[1].tolist()))
    return [label if len(set(label)) < len(label) else () for label in labels]


def _definition(reference: str, module: ir.Module) -> str:
    if not reference.startswith("@"):
        return reference
    return str(ir.SymbolTable(module.operation)[reference[1:]].attributes["mesh"])


def axes_of(definition: str) -> dict[str, int]:
    return {name: int(size) for name, size in re.findall(r'("[^"]*")=(\d+)', definition)}


def local_type(the_log: ir.Value, mesh: Mesh) -> ir.Type:
    rows, words = the_log.type.shape
    return builder.tensor_type((rows // mesh.devices, words), "ui32")


def shardings(*each: str) -> ir.Attribute:
    return ir.Attribute.parse(f"#sdy.sharding_per_value<[{', '.join(filter(None, each))}]>")


def extend_shardings(manual: ir.Operation, name: str, *more: str) -> None:
    existing = str(manual.attributes[name]).partition("<[")[2].removesuffix("]>")
    manual.attributes[name] = shardings(existing, *more)


def on_each_log(
    mesh: Mesh | None,
    the_log: builder.Tensor,
    values: Sequence[builder.Tensor],
    change: Callable[..., builder.Tensor],
) -> builder.Tensor:
    """Apply `change(log, *values)` to every device's log, with all of `values` on each device."""
    if mesh is None:
        return change(the_log, *values)
    whole = [mesh.sharding([()] * len(value.shape)) for value in values]
    given = [(the_log, mesh.log_sharding, local_type(the_log.value, mesh))]
    given += [(v, sharding, v.value.type) for v, sharding in zip(values, whole, strict=True)]
    return on_each_device(mesh, given, (the_log.value.type, mesh.log_sharding), change)


def on_each_device(
    mesh: Mesh,
    given: Sequence[tuple[builder.Tensor, str, ir.Type]],
    result: tuple[ir.Type, str],
    compute: Callable[..., builder.Tensor],
) -> builder.Tensor:
    """A manual computation. Each value comes with its sharding and the type of one piece."""
    op = builder.emit(
        MANUAL, [value.value for value, _, _ in given], [result[0]], 1,
        in_shardings=shardings(*(sharding for _, sharding, _ in given)),
        out_shardings=shardings(result[1]),
        manual_axes=ir.Attribute.parse(f"#sdy<manual_axes{{{mesh.axes}}}>"),
    )  # fmt: skip
    op.regions[0].blocks.append(*(kind for _, _, kind in given))
    with ir.InsertionPoint(mlir.body(op)):
        computed = compute(*map(builder.Tensor, mlir.body(op).arguments))
        builder.emit("sdy.return", [computed.value], [])
    return builder.Tensor(op.result)
