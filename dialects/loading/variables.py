"""Global variables, as IREE's `ml_program` and `util` dialects have them. jaxlib reads neither.

In the text, each declaration becomes a function, and each load and store a custom call. In the
module, those then become constants, arguments and results.
"""

from __future__ import annotations

import re
from collections import defaultdict

from jax.extend.mlir import ir

from hlosum.dialects.mlir import builder
from hlosum.dialects.mlir import module as mlir
from hlosum.errors import InputError

_LOAD, _STORE, _PREFIX = "hlosum.load", "hlosum.store", "hlosum.variable."
_NAME = r'@(?P<name>"[^"\n]*+"|[\w$.]++)'
_VALUE = r"(?P<value>%[\w$.#-]++)"
_TYPE = r"(?P<type>tensor<[^<>\n]*+(?:<\w++>)?>)"
_MARKS = r"(?: *+\{[^{}\n]*+\})?"
_DECLARATION = re.compile(
    rf"^[ \t]*+(?:ml_program|util)\.global (?:\w++ )*+{_NAME}{_MARKS}(?P<rest>[^\n]*+)",
    re.MULTILINE,
)
_INITIAL = re.compile(r" *+[(=] *+(dense(?:_resource)?<[^>]*+>|#util\.byte_pattern<(\d{1,3})>)")
_ADDRESS = re.compile(rf"{_VALUE} = util\.global\.address (?:immutable )?{_NAME}[^\n]*+")
_INDIRECT = re.compile(
    rf"util\.global\.load\.indirect (?:immutable )?{_VALUE} *+: *+!util\.ptr<[^\n ]*+ *+-> *+"
)
_LOADS = re.compile(
    rf"\b(?:ml_program\.global_load(?:_const)?|util\.global\.load(?: immutable)?) {_NAME} *+: *+"
)
_STORES = [
    re.compile(rf"\bml_program\.global_store {_NAME} = {_VALUE} *+: *+{_TYPE}"),
    re.compile(rf"\butil\.global\.store {_VALUE}, *+{_NAME} *+: *+{_TYPE}"),
]
_SYNONYMS = [
    (re.compile(r"(?<=\s)(?:util|ml_program)\.(func|return|call)(?=\s)"), r"func.\1"),
    (re.compile(r"= util\.unfoldable_constant "), "= stablehlo.constant "),
]  # fmt: skip


def are_in(text: str) -> bool:
    code = r"^[^\n\"/]*?\b(?:ml_program|util)\.\w"
    return ("util." in text or "ml_program." in text) and bool(re.search(code, text, re.MULTILINE))


def respelled(text: str) -> str:
    """The same lines, in dialects that jaxlib parses."""
    addresses: dict[str, str] = {}

    def direct(found: re.Match[str]) -> str:
        if found["name"] is None:
            return f"util.global.load @{addresses.get(found['pointer'], '')} : "
        addresses[found["value"]] = found["name"]
        return ""

    indirect = _INDIRECT.pattern.replace("?P<value>", "?P<pointer>")
    text = re.sub(f"{_ADDRESS.pattern}|{indirect}", direct, text)
    text = _DECLARATION.sub(_as_function, text)
    text = _LOADS.sub(lambda m: f"stablehlo.custom_call @{_LOAD}() {_marks(m)} : () -> ", text)
    for store in _STORES:
        text = store.sub(
            lambda m: (
                f"stablehlo.custom_call @{_STORE}({m['value']}) {_marks(m)} : ({m['type']}) -> ()"
            ),
            text,
        )
    for synonym, replacement in _SYNONYMS:
        text = synonym.sub(replacement, text)
    return text


def _marks(found: re.Match[str]) -> str:
    return f'{{variable = "{found["name"].strip('"')}"}}'


def _as_function(declaration: re.Match[str]) -> str:
    """One that returns the initial value, or has no body if the module does not hold that."""
    name, rest = declaration["name"].strip('"'), declaration["rest"]
    if not (kind := re.search(_TYPE, rest)):
        raise InputError(f"global variable @{name} is not a tensor: pass it as an argument")
    head = f'func.func private @"{_PREFIX}{name}"() -> {kind[0]}'
    if not (initial := _INITIAL.match(rest)):
        return head
    value = initial[1]
    if initial[2]:  # one element's bytes stand for all
        bits = re.search(r"[fi](\d+)", kind[0])
        value = f'dense<"0x{f"{int(initial[2]):02X}" * max(1, int(bits[1] if bits else 8) // 8)}">'
    return f"{head} {{ %0 = stablehlo.constant {value} : {kind[0]} return %0 : {kind[0]} }}"


def replace(module: ir.Module) -> None:
    """A variable with no value in the module becomes an argument, and one that is stored a result.

    They follow the entry function's own, in the order of their declarations.
    """
    declared = {
        name.removeprefix(_PREFIX): op
        for name, op in mlir.functions(module).items()
        if name.startswith(_PREFIX)
    }
    function, uses = mlir.entry(module), defaultdict(list)
    for op in _ops_run(module, function):
        if mlir.call_target(op) in (_LOAD, _STORE):
            uses[mlir.attribute(op, "variable")].append(op)
    if unknown := uses.keys() - declared.keys():
        raise InputError(f"global variable @{min(unknown)} is used but not declared: declare it")
    with module.context:
        final = [
            _thread(function, name, op, uses[name]) for name, op in declared.items() if uses[name]
        ]
        end = mlir.terminator(mlir.body(function))
        mlir.set_operands(end, [*end.operands, *(value for value in final if value is not None)])
        mlir.retype(function)
        kind = mlir.signature(function)
        for key, count in (("arg_attrs", len(kind.inputs)), ("res_attrs", len(kind.results))):
            if marks := list(mlir.attributes(function).get(key, ())):
                padding = [ir.DictAttr.get({})] * (count - len(marks))
                function.attributes[key] = ir.ArrayAttr.get(marks + padding)
    for op in declared.values():
        op.erase()


def _ops_run(module: ir.Module, function: ir.Operation) -> list[ir.Operation]:
    """Of the entry function and what it calls. The other functions go: they never run."""
    idle = {k: op for k, op in mlir.functions(module).items() if not k.startswith(_PREFIX)}
    ops = mlir.walk(idle.pop(mlir.attribute(function, "sym_name")))
    for op in ops:
        if (callee := mlir.callee(op)) in idle:
            ops += mlir.walk(idle.pop(callee))
    for op in idle.values():
        op.erase()
    return ops


def _thread(
    function: ir.Operation, name: str, declaration: ir.Operation, uses: list[ir.Operation]
) -> ir.Value | None:
    """Give each load the latest value. Returns the final one, if any was stored."""
    has_value, (kind,) = len(declaration.regions[0].blocks), mlir.signature(declaration).results
    stored = any(mlir.call_target(op) == _STORE for op in uses)
    if (stored or not has_value) and any(op.parent != function for op in uses):
        raise InputError(
            f"global variable @{name} is used inside a loop, a branch or a call: "
            "pass it as an argument"
        )
    value = None
    for op in uses:
        is_store = mlir.call_target(op) == _STORE
        if (op.operands[0] if is_store else op.result).type != kind:
            raise InputError(f"global variable @{name} is {kind}, but is used as another type")
        if is_store:
            value = op.operands[0]
        else:
            if has_value and (value is None or not stored):
                with ir.InsertionPoint(op), op.location:
                    initial = mlir.body(declaration).operations[0].attributes["value"]
                    value = builder.emit("constant", [], [kind], value=initial).result
            elif value is None:
                value = mlir.body(function).add_argument(kind, ir.Location.name(name))
            op.result.replace_all_uses_with(value)
        op.erase()
    return value if stored else None
