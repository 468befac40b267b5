"""Other ways to watch a program's values. Each makes a function that runs one step and waits.

They hash each argument and each op's result, but for reshapes and single numbers' broadcasts. XLA's
hash is one product and one sum for each element, the least that notices a permutation. The host's
is a bare XOR. Neither gives counts, ranges or a sketch, so each peer does less than hlosum.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from samples.common import Program

Step = Callable[[], Any]
_SAME_ELEMENTS = ("reshape", "squeeze", "copy", "stop_gradient")
_INLINED = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call")


def plain(program: Program, **compiler_options: Any) -> Step:
    jitted = jax.jit(program[0], compiler_options=compiler_options or None)
    return lambda: jax.block_until_ready(jitted(*program[1]))


def callbacks(program: Program) -> Step:
    def step(*leaves: Any) -> Any:
        return _evaluate(jaxpr, partial(jax.debug.callback, _hash), *leaves, loops=True)

    jaxpr = jax.make_jaxpr(program[0])(*program[1])
    run = plain((step, tuple(jax.tree.leaves(program[1]))))
    return lambda: (run(), jax.effects_barrier())


def hashed_inside(program: Program) -> Step | None:
    """The hashes are part of the jitted step, so XLA may fuse them and store nothing."""
    if (step := _with_values(program, _device_hash)) is None:
        return None
    run = plain((lambda *leaves: _stacked(*step(*leaves)), tuple(jax.tree.leaves(program[1]))))
    return lambda: np.asarray(run()[1])


def returned(program: Program) -> Step | None:
    """The step returns every value, and a second jitted function hashes them."""
    if (step := _with_values(program, lambda value: value)) is None:
        return None
    first, leaves = jax.jit(step), jax.tree.leaves(program[1])
    second = jax.jit(lambda values: jnp.stack(list(map(_device_hash, values))))
    return lambda: np.asarray(second(first(*leaves)[1]))


def has_loop(program: Program) -> bool:
    equations = jax.make_jaxpr(program[0])(*program[1]).eqns
    return any(eqn.primitive.name in ("scan", "while") for eqn in equations)


def _with_values(program: Program, keep: Callable[[Any], Any]) -> Callable[..., Any] | None:
    """It cannot see into a loop, so it is no peer for a program that has one."""

    def step(*leaves: Any) -> Any:
        kept = list(map(keep, leaves))
        return _evaluate(jaxpr, lambda value: kept.append(keep(value)), *leaves, loops=False), kept

    jaxpr = jax.make_jaxpr(program[0])(*program[1])
    return None if has_loop(program) else step


def _stacked(results: Any, hashes: list[jax.Array]) -> tuple[Any, jax.Array]:
    return results, jnp.stack(hashes)


def _device_hash(value: Any) -> jax.Array:
    flat = jnp.asarray(value).reshape(-1)
    bits = flat if flat.dtype == bool else flat.view(f"uint{8 * flat.dtype.itemsize}")
    return (bits.astype(jnp.uint32) * (2 * jnp.arange(flat.size, dtype=jnp.uint32) + 1)).sum()


def one_output(program: Program) -> Program:
    """XLA's checksum tracing refuses a module with several."""

    def step(*arguments: Any) -> jax.Array:
        leaves = jax.tree.leaves(program[0](*arguments))
        return jnp.concatenate([leaf.astype(jnp.float32).reshape(-1) for leaf in leaves])

    return step, program[1]


def _hash(value: Any) -> int:
    flat = np.asarray(value).reshape(-1)
    return int(np.bitwise_xor.reduce(flat.view(np.uint8 if flat.nbytes % 8 else np.uint64)))


def _evaluate(
    closed: Any, observe: Callable[[Any], None], *arguments: Any, loops: bool
) -> list[Any]:
    """Evaluate a jaxpr, showing `observe` each op's results."""
    values = dict(
        zip(
            [*closed.jaxpr.constvars, *closed.jaxpr.invars],
            [*closed.consts, *arguments],
            strict=True,
        )
    )

    def read(variable: Any) -> Any:
        return variable.val if hasattr(variable, "val") else values[variable]

    for eqn in closed.eqns:
        operands, params = list(map(read, eqn.invars)), dict(eqn.params)
        if eqn.primitive.name in _INLINED:
            inner = params.get("jaxpr") or params["call_jaxpr"]
            results = _evaluate(inner, observe, *operands, loops=loops)
        else:
            if loops and (key := {"scan": "jaxpr", "while": "body_jaxpr"}.get(eqn.primitive.name)):
                body = partial(_evaluate, params[key], observe, loops=True)
                params[key] = jax.make_jaxpr(body)(*params[key].in_avals)
            results = eqn.primitive.bind(*operands, **params)
            results = results if eqn.primitive.multiple_results else [results]
            spread = eqn.primitive.name == "broadcast_in_dim" and np.size(operands[0]) == 1
            for result in () if spread or eqn.primitive.name in _SAME_ELEMENTS else results:
                observe(result)
        values.update(zip(eqn.outvars, results, strict=True))
    return list(map(read, closed.jaxpr.outvars))
