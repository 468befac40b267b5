"""Finding one's way in an MLIR module. Nothing here costs more than the part that it looks at."""

from __future__ import annotations

import hashlib
import io
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from jax.extend.mlir import ir, passmanager

from hlosum.errors import InputError

_EFFECTS = {f"stablehlo.{name}" for name in ("infeed", "outfeed", "send", "recv")}


def operations(block: ir.Block) -> list[ir.Operation]:
    return [op.operation for op in block]


def body(op: ir.Operation, region: int = 0) -> ir.Block:
    return op.regions[region].blocks[0]


def terminator(block: ir.Block) -> ir.Operation:
    return block.operations[len(block.operations) - 1].operation


def walk(root: ir.Operation) -> list[ir.Operation]:
    """`root` and every op inside it, outer before inner."""
    found: list[ir.Operation] = []

    def visit(op: ir.Operation) -> ir.WalkResult:
        found.append(op)
        return ir.WalkResult.ADVANCE

    root.walk(visit, ir.WalkOrder.PRE_ORDER)
    return found


def attribute(op: ir.Operation, name: str, default: Any = None) -> Any:
    """The Python value of a string, integer, boolean or symbol attribute."""
    return op.attributes[name].value if name in op.attributes else default


def attributes(op: ir.Operation) -> dict[str, ir.Attribute]:
    """All but dense complex ones: the bindings raise for those, or abort if asked by position."""
    found = {}
    for name in op.attributes:
        with suppress(TypeError):
            found[name] = op.attributes[name]
    return found


def producer(value: ir.Value) -> ir.Operation | None:
    owner = value.owner
    return None if isinstance(owner, ir.Block) else owner.operation


def call_target(op: ir.Operation) -> str:
    """The target of a custom call, or an empty string for any other op."""
    return str(attribute(op, "call_target_name", ""))


def callee(op: ir.Operation) -> str | None:
    """The function that a call or a composite runs."""
    name = {"func.call": "callee", "stablehlo.composite": "decomposition"}.get(op.name)
    return name and attribute(op, name)


def functions(module: ir.Module) -> dict[str, ir.Operation]:
    found = (op for op in operations(module.body) if op.name == "func.func")
    return {attribute(op, "sym_name"): op for op in found}


def entry(module: ir.Module) -> ir.Operation:
    """`main`, or else the only public function, or else the only one that nothing calls."""
    found = functions(module)
    if "main" in found:
        return found["main"]
    names = [n for n, op in found.items() if attribute(op, "sym_visibility", "public") == "public"]
    if len(names) != 1:
        called = {callee(op) for op in walk(module.operation)}
        names = [name for name in names or found if name not in called]
    if len(names) != 1:
        choice = f"rename one of {', '.join(names[:8])} to main" if names else "add a main"
        raise InputError(f"the module has no single entry function: {choice}")
    return found[names[0]]


def signature(function: ir.Operation) -> ir.FunctionType:
    return function.attributes["function_type"].value


def retype(function: ir.Operation) -> None:
    """Make a function's type agree with its body."""
    inputs = [argument.type for argument in body(function).arguments]
    results = [value.type for value in terminator(body(function)).operands]
    function.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(inputs, results))


def set_operands(op: ir.Operation, operands: Sequence[ir.Value]) -> None:
    """Replace a terminator by one with other operands."""
    ir.Operation.create(op.name, [], list(operands), loc=op.location, ip=ir.InsertionPoint(op))
    op.erase()


def splice(block: ir.Block, arguments: Sequence[ir.Value], before: ir.Operation) -> Iterator[Any]:
    """Move a block's ops in front of `before`, yielding each; the terminator stays behind."""
    for parameter, argument in zip(block.arguments, arguments, strict=True):
        parameter.replace_all_uses_with(argument)
    for op in operations(block)[:-1]:
        op.move_before(before)
        yield op


def partitions(module: ir.Module) -> int:
    return int(attribute(module.operation, "mhlo.num_partitions", 1))


def has_effects(module: ir.Module) -> bool:
    """Whether running it twice could be seen from outside."""
    return any(
        op.name in _EFFECTS or attribute(op, "has_side_effect", False)
        for op in walk(module.operation)
    )


def donates(module: ir.Module) -> bool:
    marks = attributes(entry(module)).get("arg_attrs", ())
    return any("jax.buffer_donor" in each or "tf.aliasing_output" in each for each in marks)


def bytecode(module: ir.Module) -> bytes:
    buffer = io.BytesIO()
    module.operation.write_bytecode(buffer)
    return buffer.getvalue()


def clone(module: ir.Module) -> ir.Module:
    """A copy to change. JAX caches the modules that it lowers, so theirs must stay as they are."""
    return adopt(module.operation.clone(ip=False).operation)


def adopt(op: ir.Operation) -> ir.Module:
    """Move what a free-standing `builtin.module` op holds into an `ir.Module`."""
    with op.context:
        module = ir.Module.create(op.location)
    for name, value in attributes(op).items():
        module.operation.attributes[name] = value
    for inner in operations(body(op)):
        module.body.append(inner)
    return module


def run_passes(module: ir.Module, pipeline: str) -> None:
    manager = passmanager.PassManager.parse(f"builtin.module({pipeline})", module.context)
    manager.enable_verifier(False)
    manager.run(module.operation)


def fingerprint(module: ir.Module) -> str:
    """Equal for modules that differ only in their locations."""
    text = module.operation.get_asm(binary=True, assume_verified=True)
    return hashlib.sha256(text).hexdigest()[:32]
