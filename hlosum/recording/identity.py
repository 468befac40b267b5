"""Which executables are one function, and so share a count of steps.

Those of one Python object are, whatever their shapes. A new object is an old function if it has
the same definition and the same module, and the old object is gone: a job may well write
`jax.jit(lambda x: ...)(x)` in its loop.
"""

from __future__ import annotations

import hashlib
import inspect
import os
import re
import weakref
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import numpy as np

from hlosum.dialects import compat, origins
from hlosum.recording.interception import Found
from hlosum.traces.function import EVERY_RANK, Function

_Definition = tuple[str, str, int]


@dataclass(eq=False)
class Counted:
    function: Function
    steps: int = 0
    objects: list[Callable[[], Any]] = field(default_factory=list)
    """Weak references to what the job last called it by."""
    shapes: set[Any] = field(default_factory=set)

    @property
    def is_held(self) -> bool:
        return bool(self.objects) and all(each() is not None for each in self.objects)


class Functions:
    def __init__(self) -> None:
        self._by_objects: dict[tuple[int, ...], Counted] = {}
        self._by_module: dict[tuple[Any, ...], list[Counted]] = defaultdict(list)
        self._ahead_of_time: dict[_Definition, Counted] = {}
        self._names = Counter[str]()

    def identify(self, found: Found) -> Counted:
        if found.lowering is None:
            return self._new((found.name, "", 0), "", devices_of(found))
        objects = _objects(found)
        key, definition = tuple(map(id, objects)), _definition(found, objects)
        digest = _digest(found.lowering)
        alike = self._by_module[*definition, digest, *map(_constant, found.lowering.const_args)]
        counted = self._by_objects.get(key)
        if not (counted and counted.is_held and key == tuple(id(r()) for r in counted.objects)):
            counted = next((each for each in alike if not (objects and each.is_held)), None)
        shapes = tuple(found.executable.in_avals)
        if not counted and found.ahead_of_time:  # JAX does not say which object was lowered
            latest = self._ahead_of_time.get(definition)
            counted = latest if latest and shapes not in latest.shapes else None
        counted = counted or self._new(definition, digest, devices_of(found))
        counted.shapes.add(shapes)
        if counted not in alike:
            alike.append(counted)
        if found.ahead_of_time:
            self._ahead_of_time[definition] = counted
        if objects:
            self._by_objects[key], counted.objects = counted, list(map(weakref.ref, objects))
        return counted

    def _new(self, definition: _Definition, digest: str, devices: Sequence[Any]) -> Counted:
        number = self._names[definition[0]]
        self._names[definition[0]] += 1
        where = (EVERY_RANK, 0) if spans_processes(devices) else (jax.process_index(), os.getpid())
        return Counted(Function(*definition, digest, number, *where))


def devices_of(found: Found) -> list[Any]:
    if found.lowering is None:
        return list(found.executable.xla_executable.local_devices())
    return compat.devices_of(found.lowering)


def spans_processes(devices: Sequence[Any]) -> bool:
    return len({device.process_index for device in devices}) > 1


def _objects(found: Found) -> list[Any]:
    """The function, and those among its static arguments: that is how Equinox passes the job's."""
    if found.call is None:
        return []
    given = jax.tree.leaves((found.call.args, found.call.kwargs))
    objects = []
    for each in [found.call.function, *filter(_is_function, given)]:
        # A method is bound anew each time that it is looked up.
        objects += [each.__func__, each.__self__] if inspect.ismethod(each) else [each]
    return [each for each in objects if type(each).__weakrefoffset__]


def _is_function(leaf: Any) -> bool:
    return inspect.isfunction(leaf) or inspect.ismethod(leaf) or isinstance(leaf, partial)


def _definition(found: Found, objects: Sequence[Any]) -> _Definition:
    assert found.lowering is not None
    source = found.lowering.compile_args["all_args_info"].debug_info
    places = [(source.func_filename or "<frozen >", source.func_lineno or 0), *_places(objects)]
    place = origins.place_of_frames(found.name, places)
    return (found.name, place.file, place.line) if place.ours else (found.name, "", 0)


def _places(objects: Sequence[Any]) -> Iterator[tuple[str, int]]:
    for each in objects:
        for inner in [each.func, *each.args] if isinstance(each, partial) else [each]:
            if _is_function(inner) and (code := getattr(inspect.unwrap(inner), "__code__", None)):
                yield code.co_filename, code.co_firstlineno


def _digest(lowering: compat.Lowering) -> str:
    text = lowering.stablehlo().operation.get_asm(binary=True, assume_verified=True)
    return hashlib.sha256(re.sub(rb"module @\S+", b"", text, count=1)).hexdigest()[:32]


def _constant(value: Any) -> int:
    """JAX hoists large constants out of the module."""
    if isinstance(value, jax.Array):
        return id(value)
    return zlib.crc32(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
