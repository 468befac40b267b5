"""The names that JAX gives to a function's arguments: a parameter, then a path in its pytree."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import jax

from hlosum.frontends.frontend import Call

Path = tuple[Any, ...]


def parameters(call: Call) -> list[tuple[str, Any]]:
    """Each parameter's name and value."""
    try:
        given = inspect.signature(call.function).bind(*call.args, **call.kwargs)
    except (TypeError, ValueError):
        return [("args", call.args), ("kwargs", dict(call.kwargs))]
    return list(given.arguments.items())


def named_leaves(
    call: Call, is_leaf: Callable[[Any], bool] | None = None
) -> Iterator[tuple[str, Any]]:
    for name, value in parameters(call):
        for path, leaf in jax.tree.leaves_with_path(value, is_leaf=is_leaf):
            yield name + spelled(path), leaf


def spelled(path: Path) -> str:
    return "".join(
        f"[{key.key}]" if isinstance(key, jax.tree_util.FlattenedIndexKey) else str(key)
        for key in path
    )
