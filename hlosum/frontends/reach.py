"""The objects that a function can reach without being given them."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from typing import Any

from hlosum.dialects import effects
from hlosum.dialects.origins import is_library

_MOST_OBJECTS, _MOST_MEMBERS = 2000, 100


def reachable(function: Any, is_wanted: Callable[[Any], bool]) -> list[tuple[str, Any]]:
    """Each wanted object with the name that holds it, the nearest first. The search goes through
    closures, and the user's own globals and objects, and not into what is wanted."""
    found, seen = [("self", function)], {id(function)}
    for name, each in islice(found, _MOST_OBJECTS):
        for inner, other in () if is_wanted(each) else _referents(each):
            if id(other) not in seen:
                seen.add(id(other))
                found.append((inner or name, other))
    return [(name, each) for name, each in found if is_wanted(each)]


def _referents(value: Any) -> Iterable[tuple[str | None, Any]]:
    if inspect.ismethod(value):
        return [("self", value.__self__), (None, value.__func__)]
    if isinstance(value, partial):
        return [*((None, x) for x in (value.func, *value.args)), *value.keywords.items()]
    if inspect.isfunction(value):
        names = () if is_library(value.__code__.co_filename) else _global_names(value.__code__)
        return [*effects.captured(value).items(), *((k, value.__globals__.get(k)) for k in names)]
    if isinstance(value, list | tuple | dict):
        members = value.values() if isinstance(value, dict) else value
        return [(None, member) for member in islice(members, _MOST_MEMBERS)]
    if inspect.ismodule(value) or inspect.isclass(value):
        return []
    own = getattr(value, "__dict__", {})
    if "__wrapped__" in own:  # such as a jitted function
        return [(None, own["__wrapped__"])]
    return list(islice(own.items(), _MOST_MEMBERS))


def _global_names(code: Any) -> Iterator[str]:
    yield from code.co_names
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _global_names(inner)
