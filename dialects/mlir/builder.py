"""Writing StableHLO with Python's operators, at the current insertion point and location."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.extend.mlir import ir

from hlosum.formats import dtypes
from hlosum.formats.dtypes import DType


def emit(
    name: str,
    operands: Sequence[ir.Value],
    results: Sequence[ir.Type],
    regions: int = 0,
    **attrs: Any,
) -> ir.Operation:
    """Create an op of any dialect. A list of integers becomes an `array<i64>`, an int an `i64`."""
    attributes = {key: _attribute(value) for key, value in attrs.items()}
    name = name if "." in name else f"stablehlo.{name}"
    return ir.Operation.create(name, results, operands, attributes, regions=regions)


def _attribute(value: Any) -> ir.Attribute:
    if isinstance(value, ir.Attribute):
        return value
    if isinstance(value, str):
        return ir.StringAttr.get(value)
    if isinstance(value, int):
        return ir.IntegerAttr.get(ir.IntegerType.get_signless(64), value)
    return ir.DenseI64ArrayAttr.get(list(value))


def tensor_type(shape: Sequence[int], element: str) -> ir.Type:
    return ir.Type.parse(f"tensor<{''.join(f'{size}x' for size in shape)}{element}>")


def describe(kind: ir.Type) -> tuple[tuple[int, ...], DType] | None:
    """The shape and dtype of a tensor type. A size that is not static is negative."""
    if not isinstance(kind, ir.RankedTensorType):
        return None
    dtype = dtypes.BY_MLIR.get(str(kind.element_type).replace("si", "i"))
    return (tuple(max(size, -1) for size in kind.shape), dtype) if dtype else None


def _binary(name: str) -> Callable[[Tensor, Any], Tensor]:
    return lambda self, other: self.apply(name, self.like(other))


def _comparison(direction: str) -> Any:
    def compare(self: Tensor, other: Any) -> Tensor:
        how = ir.Attribute.parse(f"#stablehlo<comparison_direction {direction}>")
        return self.apply("compare", self.like(other), element="i1", comparison_direction=how)

    return compare


class Tensor:
    """A value with a static shape."""

    def __init__(self, value: ir.Value) -> None:
        self.value = value
        self.shape: tuple[int, ...] = tuple(value.type.shape)
        self.element = str(value.type.element_type)

    __add__, __sub__, __mul__ = _binary("add"), _binary("subtract"), _binary("multiply")
    __and__, __or__, __xor__ = _binary("and"), _binary("or"), _binary("xor")
    __lshift__, __rshift__ = _binary("shift_left"), _binary("shift_right_logical")
    __lt__, __gt__, __ge__, __eq__ = map(_comparison, ("LT", "GT", "GE", "EQ"))

    def __invert__(self) -> Tensor:
        return self.apply("not")

    def apply(
        self,
        name: str,
        *others: Tensor,
        shape: Sequence[int] | None = None,
        element: str | None = None,
        **attributes: Any,
    ) -> Tensor:
        """An op on this value and `others`. Its result has this shape and element by default."""
        result = tensor_type(self.shape if shape is None else shape, element or self.element)
        operands = [self.value, *(other.value for other in others)]
        return Tensor(emit(name, operands, [result], **attributes).result)

    def like(self, other: Any) -> Tensor:
        """A Python number or a scalar, in this shape."""
        other = other if isinstance(other, Tensor) else constant(other, self.element)
        return other if other.shape == self.shape else other.broadcast(self.shape, ())

    def convert(self, element: str) -> Tensor:
        return self if element == self.element else self.apply("convert", element=element)

    def bitcast(self, element: str, shape: Sequence[int] | None = None) -> Tensor:
        if element == self.element:
            return self
        return self.apply("bitcast_convert", shape=shape, element=element)

    def reshape(self, *shape: int) -> Tensor:
        return self if shape == self.shape else self.apply("reshape", shape=shape)

    def broadcast(self, shape: Sequence[int], axes: Sequence[int]) -> Tensor:
        return self.apply("broadcast_in_dim", shape=shape, broadcast_dimensions=axes)

    def slice(self, start: Sequence[int], shape: Sequence[int]) -> Tensor:
        stop = [first + size for first, size in zip(start, shape, strict=True)]
        ones = [1] * len(shape)
        return self.apply(
            "slice", shape=shape, start_indices=start, limit_indices=stop, strides=ones
        )

    def update(self, window: Tensor, start: Sequence[Tensor | int]) -> Tensor:
        at = [i.convert("i32") if isinstance(i, Tensor) else constant(i, "i32") for i in start]
        return self.apply("dynamic_update_slice", window, *at)


def constant(value: Any, element: str) -> Tensor:
    """A constant of one of NumPy's own dtypes."""
    array = np.asarray(value, dtypes.BY_MLIR[element].numpy)
    kind = tensor_type(array.shape, element)
    if element == "i1":
        attribute = ir.Attribute.parse(f"dense<{str(array.tolist()).lower()}> : {kind}")
    else:
        attribute = ir.DenseElementsAttr.get(np.ascontiguousarray(array), type=kind)
    return Tensor(emit("constant", [], [kind], value=attribute).result)


def iota(shape: Sequence[int], axis: int, element: str = "ui32") -> Tensor:
    return Tensor(emit("iota", [], [tensor_type(shape, element)], iota_dimension=axis).result)


def where(condition: Tensor, then: Any, otherwise: Any) -> Tensor:
    model = then if isinstance(then, Tensor) else otherwise
    return condition.apply(
        "select", model.like(then), model.like(otherwise), shape=model.shape, element=model.element
    )


def concatenate(pieces: Sequence[Tensor], axis: int = 0) -> Tensor:
    shape = list(pieces[0].shape)
    shape[axis] = sum(piece.shape[axis] for piece in pieces)
    return pieces[0].apply("concatenate", *pieces[1:], shape=shape, dimension=axis)


def reduce(inputs: Sequence[Tensor], ops: Sequence[str], axes: Sequence[int]) -> list[Tensor]:
    """One reduction of several inputs, each from zero with its own binary op."""
    if not axes:
        return list(inputs)
    shape = [size for axis, size in enumerate(inputs[0].shape) if axis not in axes]
    zeros = [constant(0, each.element).value for each in inputs]
    results = [tensor_type(shape, each.element) for each in inputs]
    op = emit("reduce", [*(each.value for each in inputs), *zeros], results, 1, dimensions=axes)
    block = op.regions[0].blocks.append(*[zero.type for zero in zeros] * 2)
    with ir.InsertionPoint(block):
        sides = [Tensor(argument) for argument in block.arguments]
        pairs = zip(ops, sides[: len(ops)], sides[len(ops) :], strict=True)
        emit("return", [a.apply(name, b).value for name, a, b in pairs], [])
    return [Tensor(result) for result in op.results]
