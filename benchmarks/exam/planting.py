"""Planting one fault in a function, by editing its jaxpr. hlosum takes no part in this."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from benchmarks.exam.models import Program

EDITS = ("constant", "nan", "dropped", "extra")
_OWN_LINES = ("models.py", "gpt2.py", "resnet.py")
_DROPPABLE = {"add", "sub", "mul", "div", "tanh", "exp", "logistic", "max", "neg", "rsqrt", "sin"}
_ARITHMETIC = _DROPPABLE | {"dot_general", "conv_general_dilated", "reduce_sum", "log", "sqrt"}
Path = tuple[Any, ...]
Line = tuple[str, int]


class Planted(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]
    line: Line | None
    """Of the fault; None if it is in an argument."""


def rebuilt(
    program: Program, change: Callable[[Any], Any] = lambda jaxpr: jaxpr
) -> Callable[..., Any]:
    """The function again, from its jaxpr, whose equations keep their source lines."""
    closed, shapes = jax.make_jaxpr(program[0], return_shape=True)(*program[1])
    edited = core.ClosedJaxpr(change(closed.jaxpr), closed.consts)

    def model(*args: Any) -> Any:
        return jax.tree.structure(shapes).unflatten(
            core.jaxpr_as_fun(edited)(*jax.tree.leaves(args))
        )

    return model


def plant(program: Program, kind: str, random: np.random.Generator) -> Planted:
    if kind == "input":
        leaves, tree = jax.tree.flatten(program[1])
        at = random.choice([i for i, x in enumerate(leaves) if _is_float(x)])
        values = np.array(leaves[at])
        values.flat[random.integers(values.size)] += 1
        leaves[at] = jax.device_put(values, leaves[at].sharding if leaves[at].committed else None)
        return Planted(rebuilt(program), tree.unflatten(leaves), None)
    lines = []

    def change(jaxpr: Any) -> Any:
        every = list(_equations(jaxpr))
        chosen = kind if any(_fits(place[1], kind) for place in every) else "extra"
        places = [place for place in every if _fits(place[1], chosen)]
        path, equation, line = places[random.integers(len(places))]
        lines.append(line)
        return _replaced(jaxpr, path, _faulty(equation, chosen, random))

    return Planted(rebuilt(program, change), program[1], lines[0])


def _is_float(value: Any) -> bool:
    return jnp.issubdtype(value.dtype, jnp.floating)


def _equations(jaxpr: Any, outer: Line | None = None) -> Iterator[tuple[Path, Any, Line]]:
    """Not those of small jitted helpers, which many lines share."""
    for i, equation in enumerate(jaxpr.eqns):
        frames = equation.source_info.traceback.frames if equation.source_info.traceback else ()
        own = (
            (frame.file_name, frame.line_num)
            for frame in frames
            if frame.file_name.endswith(_OWN_LINES) and "-packages" not in frame.file_name
        )
        if line := next(own, outer):
            yield (i,), equation, line
        for name in ("jaxpr", "body_jaxpr"):
            inner = getattr(equation.params.get(name), "jaxpr", None)
            if inner and (equation.primitive.name in ("scan", "while") or len(inner.eqns) > 30):
                yield from (((i, name, *path), *rest) for path, *rest in _equations(inner, line))


def _literals(equation: Any) -> list[int]:
    given = enumerate(equation.invars)
    return [
        i
        for i, x in given
        if isinstance(x, core.Literal) and _is_float(x.aval) and abs(float(x.val)) < 1e6
    ]


def _fits(equation: Any, kind: str) -> bool:
    if equation.primitive.name not in _ARITHMETIC or not _is_float(out := equation.outvars[0].aval):
        return False
    first = equation.invars[0]
    if kind == "dropped":
        alike = (first.aval.shape, first.aval.dtype) == (out.shape, out.dtype)
        return (
            equation.primitive.name in _DROPPABLE and alike and not isinstance(first, core.Literal)
        )
    return bool(_literals(equation)) if kind == "constant" else out.size > 0


def _faulty(equation: Any, kind: str, random: np.random.Generator) -> list[Any]:
    """The equations that take its place."""
    if kind == "constant":
        given, at = list(equation.invars), _literals(equation)[0]
        given[at] = core.Literal(
            np.asarray(float(given[at].val) * 1.5 + 0.25, given[at].aval.dtype), given[at].aval
        )
        return [equation.replace(invars=given)]
    out = equation.outvars[0]
    chosen = random.integers(out.aval.size)

    def patch(x: jax.Array) -> jax.Array:
        if kind != "nan":
            return x * 1.25 if kind == "extra" else jax.lax.copy_p.bind(x)
        place = jax.lax.iota(np.int32, x.size).reshape(x.shape)
        return x + jax.lax.log((place != chosen).astype(x.dtype) * 2 - 1)

    extra = jax.make_jaxpr(patch)(out.aval).jaxpr
    source = equation.invars[0] if kind == "dropped" else extra.invars[0]
    names = {extra.invars[0]: source, extra.outvars[0]: out}

    def renamed(variables: list[Any]) -> list[Any]:
        return [x if isinstance(x, core.Literal) else names.get(x, x) for x in variables]

    added = [
        each.replace(
            invars=renamed(each.invars),
            outvars=renamed(each.outvars),
            source_info=equation.source_info,
        )
        for each in extra.eqns
    ]
    return added if kind == "dropped" else [equation.replace(outvars=[source]), *added]


def _replaced(jaxpr: Any, path: Path, new: list[Any]) -> Any:
    at, *deeper = path
    if deeper:
        equation, (name, *rest) = jaxpr.eqns[at], deeper
        inner = equation.params[name]
        changed = core.ClosedJaxpr(_replaced(inner.jaxpr, tuple(rest), new), inner.consts)
        new = [equation.replace(params=equation.params | {name: changed})]
    return jaxpr.replace(eqns=[*jaxpr.eqns[:at], *new, *jaxpr.eqns[at + 1 :]])
