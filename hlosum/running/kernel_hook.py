"""Running the kernel-level pass inside XLA's compiler, whose hook the whole process shares."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial

import jax

from hlosum.dialects import compat
from hlosum.formats.plan import Kernels
from hlosum.gpu_runtime import platforms
from hlosum.rewrite.kernel import stamping
from hlosum.rewrite.kernel.stamping import Stamp

_lock = threading.Lock()
_hooked: set[str] = set()
_failures: dict[Stamp, list[Exception]] = {}


def compile_stamped[T](compile: Callable[[], T], stamp: Stamp, kernels: Kernels) -> T:
    """Compile a stamped module, raising whatever the pass raised as it was raised."""
    with _lock:
        if kernels.platform not in _hooked:
            compat.after_scheduling(partial(_transform, kernels.platform), kernels.platform)
            _hooked.add(kernels.platform)
    try:
        return compile()
    except jax.errors.JaxRuntimeError:
        with _lock:  # two threads may be compiling the same stamp, and each takes one
            failure = _failures[stamp].pop() if stamp in _failures else None
            if not _failures.get(stamp):
                _failures.pop(stamp, None)
        if failure is None:
            raise
        raise failure from None


def _transform(platform: str, data: bytes) -> bytes | None:
    found = stamping.find_stamp(data)
    if found is None:
        return None
    try:
        return stamping.instrument(*found, platforms.NATIVE[platform])
    except Exception as error:  # XLA would keep only its text
        with _lock:
            _failures.setdefault(found[1], []).append(error)
        raise
