"""The job's guards and debugging settings. They apply to its own work, and not to hlosum's."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache
from types import SimpleNamespace
from typing import Any

import jax
from jax._src import api_util, config, core, dispatch, pjit, xla_bridge

from hlosum.dialects import compat

backends_have_started = xla_bridge.backends_are_initialized
FoundNan = api_util.InternalFloatingPointError
"""What an executable raises under `jax.debug_nans`."""
_hushed = threading.local()


def in_a_callback() -> bool:
    """Whether this thread is one of XLA's."""
    return isinstance(threading.current_thread(), threading._DummyThread)


def is_deleted(value: Any) -> bool:
    return isinstance(value, jax.Array) and value.is_deleted()


def forbids_execution() -> bool:
    return bool(config.no_execution.value)


def checks_results() -> bool:
    return bool(dispatch.needs_check_special())


@contextmanager
def unchecked() -> Iterator[None]:
    """Without `jax.debug_nans`, which would raise before the log is handed over."""
    with config.debug_nans(False), config.debug_infs(False):
        yield


def check_results(name: str, results: Sequence[Any]) -> None:
    """What `jax.debug_nans` and `jax.debug_infs` do after a call."""
    for result in results:
        if hasattr(result, "_arrays"):
            dispatch.check_special_array(name, result)


@contextmanager
def hushed() -> Iterator[None]:
    """A job that logs or counts its compilations sees none of this thread's."""
    _mute_timers()
    with ExitStack() as stack:
        stack.enter_context(config.log_compiles(False))
        stack.enter_context(config.explain_cache_misses(False))
        stack.callback(setattr, _hushed, "now", getattr(_hushed, "now", False))
        _hushed.now = True
        yield


@contextmanager
def set_aside() -> Iterator[None]:
    """For work that touches none of the job's arrays."""
    with hushed(), unchecked(), jax.transfer_guard("allow"), core.eval_context():
        yield


@cache
def _mute_timers() -> None:
    timer = dispatch.log_elapsed_time

    def unless_hushed(*args: Any, **kwargs: Any) -> AbstractContextManager[None]:
        return nullcontext() if getattr(_hushed, "now", False) else timer(*args, **kwargs)

    dispatch.log_elapsed_time = unless_hushed  # type: ignore[assignment,misc]


def dispatched_in_cpp(plain: Any) -> bool:
    """Whether `jit` runs this call of an executable without Python, from its second time on."""
    return not (plain.ordered_effects or plain.has_unordered_effects or plain.mut)


@cache
def forgive_cache_misses() -> None:
    """`jax.no_tracing` raises at any miss of the dispatcher's cache. A recording empties that cache
    when it begins and ends, and keeps its functions out of it, so this stays for good: a miss that
    needs neither tracing nor compiling is let through."""
    pjit.config = SimpleNamespace(**vars(config) | {"no_tracing": _NoTracing()})  # type: ignore[assignment]


class _NoTracing:
    @property
    def value(self) -> bool:
        if not config.no_tracing.value or not core.trace_state_clean():
            return bool(config.no_tracing.value)
        miss = sys._getframe(1).f_locals  # of JAX's `cache_miss`, which raises if this is true
        try:
            jitted = SimpleNamespace(_fun=miss["fun"], _jit_info=miss["jit_info"])
            with hushed():
                lowered = pjit.jit_trace(jitted, *miss["args"], **miss["kwargs"]).lower()
        except Exception:
            return True
        call = getattr(compat.lowering_of(lowered)._executable, "_unsafe_call", None)
        return call is None or not dispatched_in_cpp(getattr(call, "plain", call))
