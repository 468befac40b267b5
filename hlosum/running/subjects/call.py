"""From the arguments of a live verdict to its subjects."""

from __future__ import annotations

import os
from typing import Any

from hlosum.errors import InputError
from hlosum.running import bundle_files
from hlosum.running.jitted import JIT_KEYWORDS
from hlosum.running.subjects.function import FunctionSubject
from hlosum.running.subjects.module import ModuleSubject
from hlosum.running.subjects.side import Side
from hlosum.running.subjects.subject import Subject


class Call:
    """The arguments of a live verdict, sorted into hlosum's, `jax.jit`'s and the function's."""

    def __init__(self, function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        def take(names: Any) -> dict[str, Any]:
            return {name: keywords.pop(name) for name in list(keywords) if name in names}

        self.options = take(
            {"level", "strict", "include", "exclude", "sites", "capacity", "reread"}
        )
        self._jit = take(JIT_KEYWORDS - {"device"})
        placed = take({"compiler_options", "device", "platform"})
        self._module = {} if callable(function) else take({"inputs", "seed"})
        if "fault" in keywords:
            raise InputError("plant a fault with hlosum.trace or run, and diff the two traces")
        kwargs = {**keywords.pop("kwargs", {}), **keywords}
        device = placed.get("device") or placed.get("platform")
        options = placed.get("compiler_options")
        if bundle_files.is_bundle(function):
            bundle = bundle_files.opened(function)
            function, options = bundle.module, bundle.options | (options or {})
            self._module["inputs"] = self._module.get("inputs") or bundle.inputs
        self.side = Side(function, args, kwargs, options, device)

    def subject(self, side: Side | None = None) -> Subject:
        side = side.over(self.side) if side else self.side
        if callable(side.function):
            return FunctionSubject(side, self._jit)
        if side.kwargs or self._jit:
            raise InputError(f"a module takes no keyword {next(iter(side.kwargs or self._jit))!r}")
        inputs: Any = list(side.args or ()) or self._module.get("inputs")
        if (
            side.args
            and len(inputs) == 1
            and isinstance(inputs[0], list | tuple | str | os.PathLike)
        ):
            inputs = inputs[0]
        return ModuleSubject(side, inputs, self._module.get("seed", 0))
