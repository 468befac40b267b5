"""PyTorch as a side. It is imported only once a user has given its objects."""

from __future__ import annotations

import dataclasses
import inspect
import sys
from collections.abc import Iterator, Mapping
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray


def is_given(function: Any, arguments: Any = ()) -> bool:
    """Whether a call is PyTorch's: of a module or its method, or on tensors."""
    if (torch := sys.modules.get("torch")) is None:
        return False
    if isinstance(function, partial):
        return is_given(function.func, (function.args, function.keywords, arguments))
    owner = function.__self__ if inspect.ismethod(function) else function
    kinds = torch.Tensor, torch.nn.Module
    return any(isinstance(leaf, kinds) for _, leaf in leaves((owner, arguments)))


def eager_run(*args: Any, **kwargs: Any) -> Any:
    """`eager.run`, which imports PyTorch."""
    return import_module(f"{__name__}.eager").run(*args, **kwargs)


def as_array(value: Any) -> NDArray[Any]:
    """A tensor, or anything that NumPy reads."""
    read = import_module(f"{__name__}.eager").as_numpy if is_given(value) else np.asarray
    return np.asarray(read(value))


def leaves(tree: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """With their paths, in JAX's order, which sorts the keys of a plain dict."""
    if isinstance(tree, Mapping):
        keys = sorted(tree, key=str) if type(tree) is dict else tree
        children = [(f"[{key!r}]", tree[key]) for key in keys]
    elif isinstance(tree, list | tuple):
        children = [(f"[{i}]", child) for i, child in enumerate(tree)]
    elif dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        children = [(f".{f.name}", getattr(tree, f.name, None)) for f in dataclasses.fields(tree)]
    else:
        yield path, tree
        return
    for step, child in children:
        yield from leaves(child, path + step)
