"""Making a module's entry function one that XLA runs: `main`, with no tuples and static shapes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import Any

import jax
from jax.extend.mlir import ir

from hlosum.dialects import compat
from hlosum.dialects.loading import checks, resources
from hlosum.dialects.mlir import builder
from hlosum.dialects.mlir import module as mlir
from hlosum.errors import InputError, one_line


def normalised(module: ir.Module) -> ir.Module:
    """A copy whose entry is a public `main` that takes and returns its tuples' leaves."""
    module = mlir.clone(module)
    resources.inline(module)
    function = mlir.entry(module)
    with module.context, function.location:
        _own_constants(module)
        function.attributes["sym_name"] = ir.StringAttr.get("main")
        function.attributes["sym_visibility"] = ir.StringAttr.get("public")
        if "sym_name" not in module.operation.attributes:
            module.operation.attributes["sym_name"] = ir.StringAttr.get("main")
        block, kind = mlir.body(function), mlir.signature(function)
        checks.within_nesting(_tuple_depth([*kind.inputs, *kind.results]))
        if any(isinstance(each, ir.TupleType) for each in kind.inputs):
            with ir.InsertionPoint.at_block_begin(block):
                for old in list(block.arguments):
                    old.replace_all_uses_with(_from_leaves(block, old.type, old.location))
            for _ in kind.inputs:
                block.erase_argument(0)
            _drop(function, "arg_attrs")
        if any(isinstance(each, ir.TupleType) for each in kind.results):
            end = mlir.terminator(block)
            with ir.InsertionPoint(end):
                leaves = [leaf for value in end.operands for leaf in _leaves(value)]
            mlir.set_operands(end, leaves)
            _drop(function, "res_attrs")
        mlir.retype(function)
    return module


def _own_constants(module: ir.Module) -> None:
    """A GPU's plugin is handed StableHLO alone, and refuses `arith`'s constants."""
    for op in mlir.walk(module.operation):
        if op.name == "arith.constant" and builder.describe(op.result.type):
            with ir.InsertionPoint(op), op.location:
                own = builder.emit("constant", [], [op.result.type], value=op.attributes["value"])
            op.result.replace_all_uses_with(own.result)
            op.erase()


def _drop(op: ir.Operation, name: str) -> None:
    if name in op.attributes:
        del op.attributes[name]


def _members(kind: ir.TupleType) -> list[ir.Type]:
    return [kind.get_type(i) for i in range(kind.num_types)]


def _tuple_depth(kinds: Sequence[ir.Type]) -> int:
    depth = 0
    while tuples := {kind for kind in kinds if isinstance(kind, ir.TupleType)}:
        depth, kinds = depth + 1, [member for kind in tuples for member in _members(kind)]
    return depth


def _from_leaves(block: ir.Block, kind: ir.Type, location: ir.Location) -> ir.Value:
    if not isinstance(kind, ir.TupleType):
        return block.add_argument(kind, location)
    members = [_from_leaves(block, member, location) for member in _members(kind)]
    return builder.emit("tuple", members, [kind]).result


def _leaves(value: ir.Value) -> Iterator[ir.Value]:
    if not isinstance(value.type, ir.TupleType):
        yield value
        return
    made = mlir.producer(value)
    for i, kind in enumerate(_members(value.type)):
        if made is not None and made.name == "stablehlo.tuple":
            yield from _leaves(made.operands[i])
        else:
            index = ir.Attribute.parse(f"{i} : i32")
            yield from _leaves(
                builder.emit("get_tuple_element", [value], [kind], index=index).result
            )


def check_types(kinds: Sequence[ir.Type]) -> None:
    for kind in kinds:
        described = builder.describe(kind)
        if not (str(kind.element_type) == described[1].mlir if described else _is_token(kind)):
            raise InputError(
                f"the entry function takes or returns {kind}, which XLA cannot hold: "
                "use ranked tensors of StableHLO's element types, such as tensor<2xi32>"
            )


def _is_token(kind: ir.Type) -> bool:
    return str(kind).endswith("token")


def avals(kinds: Sequence[ir.Type]) -> list[Any]:
    """JAX's abstract values for a signature's types."""
    described = map(builder.describe, kinds)
    return [jax.core.ShapedArray(d[0], d[1].numpy) if d else compat.TOKEN for d in described]


def is_polymorphic(module: ir.Module) -> bool:
    """Whether the entry function's shapes depend on its arguments."""
    kind = mlir.signature(mlir.entry(module))
    return _are_dynamic([*kind.inputs, *kind.results])


def _are_dynamic(kinds: Sequence[ir.Type]) -> bool:
    return any(each and min(each[0], default=0) < 0 for each in map(builder.describe, kinds))


def refined(module: ir.Module, arrays: Sequence[Any]) -> ir.Module:
    """The module for these arguments' shapes.

    Exporters pass dimensions as leading integer scalars, so those become constants.
    """
    if not _are_dynamic(mlir.signature(mlir.entry(module)).inputs) and any(
        "#stablehlo.bounds" in str(each) for each in mlir.signature(mlir.entry(module)).results
    ):
        raise InputError(
            "the shape of a result depends on the data, which JAX's runtime cannot return: "
            "pad it to a fixed size"
        )
    leading = takewhile(lambda x: x.ndim == 0 and x.dtype.kind == "i", arrays)
    exported = "jax.uses_shape_polymorphism" in module.operation.attributes  # it finds its own
    known = {} if exported else dict(enumerate(leading))
    shapes = [array.shape for array in arrays]
    module = mlir.clone(module)
    inner = mlir.entry(module)
    kind = mlir.signature(inner)
    with module.context, inner.location:
        static = [
            builder.tensor_type(shape, str(each.element_type))
            for shape, each in zip(shapes, kind.inputs, strict=True)
        ]
        marks = mlir.attributes(inner)
        marks["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(static, kind.results))
        inner.attributes["sym_name"] = ir.StringAttr.get("polymorphic_main")
        inner.attributes["sym_visibility"] = ir.StringAttr.get("private")
        outer = ir.Operation.create(
            "func.func", [], [], marks, regions=1, ip=ir.InsertionPoint(inner)
        )
        block = outer.regions[0].blocks.append(*static)
        with ir.InsertionPoint(block):
            arguments = []
            for i, (value, wanted) in enumerate(zip(block.arguments, kind.inputs, strict=True)):
                if i in known:
                    value = builder.constant(known[i], str(wanted.element_type)).value
                arguments.append(builder.emit("convert", [value], [wanted]).result)
            target = ir.FlatSymbolRefAttr.get("polymorphic_main")
            call = builder.emit("func.call", arguments, kind.results, callee=target)
            builder.emit("func.return", list(call.results), [])
    try:
        return ir.Module.parse(compat.refine_shapes(mlir.bytecode(module)), module.context)
    except (jax.errors.JaxRuntimeError, ir.MLIRError, ValueError) as error:
        raise InputError(f"the inputs' shapes do not fit the module: {one_line(error)}") from None
