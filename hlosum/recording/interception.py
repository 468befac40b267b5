"""Standing in for the executables that a job calls, by patching JAX.

JAX's dispatcher in C++ steps aside for an executable whose call is not its own, so a stand-in sees
every call: from `jit`, from a `Compiled`, and from `grad` or `vmap` of a jitted function.
"""

from __future__ import annotations

import copy
import gc
import inspect
import os
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import jax
from jax._src import (
    api_util,
    core,
    pjit,
    source_info_util,
    stages,
    traceback_util,
    tree_util,
)
from jax._src.interpreters import pxla
from jax._src.lib import _jax

from hlosum.dialects import compat
from hlosum.recording import abstraction, job_settings

_JAX = os.path.dirname(jax.__file__) + os.sep
_RUN_USERS_CODE = {
    *("scan", "while", "cond", "call_exported", "custom_linear_solve", "pallas_call"),
    "_odeint_wrapper",
}
_DISPATCHERS = 256

# The job's tracebacks, and the source lines that JAX notes, are to be those of the plain job.
traceback_util.register_exclusion(os.path.dirname(__file__))
source_info_util.register_exclusion(os.path.dirname(__file__))


class JitCall(NamedTuple):
    """A call of a jitted function for which JAX's dispatcher has stepped aside."""

    traced: Any
    """One object for all the calls with these shapes and static arguments."""
    leaves: Sequence[Any]
    function: Any
    args: Any
    kwargs: Any


class _JitOutcome(NamedTuple):
    results: Any
    flat_results: Any = None
    tree: Any = None
    leaves: Any = None
    jaxpr: Any = None
    executable: compat.Executable = None
    profiler: Any = None
    constants: Any = ()


class Found(NamedTuple):
    """An executable of the job's, met for the first time."""

    name: str
    executable: compat.Executable
    lowering: compat.Lowering | None
    """None if its module is gone, as for one that was loaded from a file."""
    compiler_options: Mapping[str, Any] | None = None
    call: JitCall | None = None
    """None under `grad` or `vmap`, and ahead of time."""
    ahead_of_time: bool = False


class StandIn:
    """Takes hoisted constants and flat arguments, and gives flat results."""

    minds_executable = False
    """Whether a call that it passes over has to be known for its own executable's."""

    def __init__(self, found: Found) -> None:
        self.executable = found.executable
        self._called_before = found.executable._unsafe_call is not None
        self.plain: Any = found.executable.unsafe_call
        self._in_cpp = job_settings.dispatched_in_cpp(self.plain) and not (
            found.ahead_of_time and self.plain.has_host_callbacks
        )

    def run(self, arguments: Sequence[Any]) -> Sequence[Any]:
        raise NotImplementedError

    def passes_over(self, leaves: Sequence[Any]) -> Any:
        """Something true, if a call of `jit` that is about to begin is to run plain, without `run`.

        That ticket comes back to `passed` or `failed`; of another stand-in, if the arguments'
        shardings lead to another executable.
        """
        return False

    def passed(self, ticket: Any, results: Sequence[Any]) -> None:
        pass

    def failed(self, ticket: Any, error: BaseException) -> None:
        pass

    def __call__(self, *arguments: Any) -> Sequence[Any]:
        try:
            results = self.plain(*arguments) if _thread.take("passed_over") else self.run(arguments)
        except jax.errors.JaxRuntimeError as error:
            if self._called_before and self._in_cpp and not _of_a_transfer(error):
                raise ValueError(str(error)) from None  # as JAX's dispatcher would
            raise
        self._called_before = True
        return results


def _of_a_transfer(error: Exception) -> bool:
    stack = traceback.walk_tb(error.__traceback__)
    return any(frame.f_code.co_name == "shard_args" for frame, _ in stack)


class _Thread(threading.local):
    """What one patch tells the next, further down the stack."""

    call: JitCall | None
    dispatching: JitCall
    passed_over: bool
    ran: StandIn

    def take(self, name: str) -> Any:
        """Only once: a callback may make calls of its own."""
        return vars(self).pop(name, None)


_thread = _Thread()
_run_in_python = pjit._run_python_pjit


@contextmanager
def intercepting(meet: Callable[[Found], StandIn | None], *, passing: bool) -> Iterator[None]:
    """Ask `meet` for a stand-in for each executable but JAX's single eager ops, and hlosum's own.

    With `passing`, stand-ins may pass calls over.
    """
    patches, compile, call = (
        _Patches(meet, passing),
        pxla.MeshComputation.compile,
        stages.Compiled.__call__,
    )

    def compile_and_meet(lowering: Any, compiler_options: Any = None, **keywords: Any) -> Any:
        executable = compile(lowering, compiler_options, **keywords)
        patches.compiled(lowering, executable, compiler_options, ahead_of_time=bool(keywords))
        return executable

    def meet_and_call(compiled: Any, /, *args: Any, **kwargs: Any) -> Any:
        patches.adopt(compiled)
        return call(compiled, *args, **kwargs)

    job_settings.forgive_cache_misses()
    with ExitStack() as stack:
        stack.callback(patches.let_go)
        for owner, name, patch in (
            (pxla.MeshComputation, "compile", compile_and_meet),
            (stages.Compiled, "__call__", meet_and_call),
            (pjit, "_run_python_pjit", patches.run_jit),
            (pjit, "_infer_input_type", abstraction.Types()),
        ):
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, patch)
        _empty_dispatchers()
        yield


class _Patches:
    def __init__(self, meet: Callable[[Found], StandIn | None], passing: bool) -> None:
        self._meet, self._passing, self._lock = meet, passing, threading.RLock()
        self._met: weakref.WeakSet[Any] = weakref.WeakSet()
        self._adopted: weakref.WeakSet[Any] = weakref.WeakSet()
        self._jitted_by_user: set[str] = set()
        """Where the functions are defined that are JAX's, and that the job has jitted."""
        self._dispatchers: dict[int, tuple[Any, StandIn, Any]] = {}

    def compiled(self, lowering: Any, executable: Any, options: Any, ahead_of_time: bool) -> None:
        call = _thread.take("call")
        if executable in self._met or not self._is_jobs(lowering, call, ahead_of_time):
            return
        name = compat.name_of(lowering)
        self._offer(Found(name, executable, lowering, options, call, ahead_of_time))

    def _is_jobs(self, lowering: Any, call: JitCall | None, ahead_of_time: bool) -> bool:
        known = lowering.compile_args.get("all_args_info")
        if known is None or hasattr(lowering, "has_log"):
            return False
        if ahead_of_time or compat.name_of(lowering) in _RUN_USERS_CODE:
            return True
        if call:
            return not _is_single_op(call.function)
        source = known.debug_info
        in_jax = (source.func_filename or "").startswith(_JAX)
        return not in_jax or source.func_src_info in self._jitted_by_user

    def _offer(self, found: Found) -> None:
        with self._lock:
            if found.executable not in self._met:
                if stand_in := self._meet(found):
                    found.executable._unsafe_call = stand_in
                self._met.add(found.executable)

    def adopt(self, compiled: Any) -> None:
        """A `Compiled` may be older than the recording, or come from a file."""
        if compiled in self._adopted:
            return
        executable = compiled._executable
        if isinstance(executable, pxla.MeshExecutable) and executable not in self._met:
            lowerings = (each for each in gc.get_objects() if type(each) is pxla.MeshComputation)
            lowering = next((each for each in lowerings if each._executable is executable), None)
            name = str(executable.build_unsafe_call().name).removeprefix("jit(").removesuffix(")")
            self._offer(Found(name, executable, lowering, ahead_of_time=True))
        if _stand_in(executable):
            compiled._call = None
        self._adopted.add(compiled)

    def run_jit(self, *given: Any) -> _JitOutcome:
        """Calls that are passed over go back to C++. In Python, each argument takes 18 µs."""
        call = JitCall(*given)
        if not core.trace_state_clean():
            if not _is_single_op(call.function):
                self._jitted_by_user.add(api_util.fun_sourceinfo(call.function))
            return _JitOutcome(*_run_in_python(*call))
        _, stand_in, dispatch = self._dispatchers.get(id(call.traced), (None, None, None))
        try:
            may_pass = stand_in and not job_settings.checks_results()
            if stand_in and may_pass and (ticket := stand_in.passes_over(call.leaves)):
                return self._pass_over(call, stand_in, dispatch, ticket)
            _thread.call = call
            outcome = _JitOutcome(*_run_in_python(*call))
        finally:
            vars(_thread).clear()
        if self._passing and not stand_in and (stand_in := _stand_in(outcome.executable)):
            if len(self._dispatchers) >= _DISPATCHERS:  # each keeps its program alive
                self._dispatchers.clear()
            self._dispatchers[id(call.traced)] = call.traced, stand_in, _dispatcher()
        return outcome

    def _pass_over(
        self, call: JitCall, stand_in: StandIn, dispatch: Any, ticket: Any
    ) -> _JitOutcome:
        _thread.dispatching = call
        try:
            results = dispatch(*call.leaves)
        except BaseException as error:
            stand_in.failed(ticket, error)
            raise
        ran = _thread.take("ran") or stand_in
        if ran is not stand_in and ran.minds_executable:
            self._dispatchers.pop(id(call.traced), None)  # so that each knows one executable
        ran.passed(ticket, results)
        return _JitOutcome(
            call.traced.out_tree.unflatten(results), jaxpr=call.traced.params["jaxpr"]
        )

    def let_go(self) -> None:
        for executable in list(self._met):
            if stand_in := _stand_in(executable):
                executable._unsafe_call = stand_in.plain
        for compiled in list(self._adopted):
            compiled._call = None
        _empty_dispatchers()  # or they would never go back to C++


def _empty_dispatchers() -> None:
    """Warm functions ask again, but do not recompile. An entry outlives the `jit` that made it."""
    pjit._cpp_pjit_cache_fun_only.clear()
    pjit._cpp_pjit_cache_explicit_attributes.clear()
    _jax.PjitFunctionCache.clear_all()


def _stand_in(executable: compat.Executable | None) -> StandIn | None:
    call = getattr(executable, "_unsafe_call", None)
    return call if isinstance(call, StandIn) else None


def _is_single_op(function: Any) -> bool:
    """Whether JAX itself has jitted it, to run one op of eager `jax.numpy`.

    What JAX wraps for the job is a closure or an object, and a public function that the job has
    jitted is still in its module as it was.
    """
    if hasattr(function, "_apply_primitive"):
        return True
    if not inspect.isfunction(function) or not function.__code__.co_filename.startswith(_JAX):
        return False
    if "<locals>" in function.__code__.co_qualname:
        return False
    name = function.__name__
    return name.startswith("_") or function.__globals__.get(name) is not function


def _dispatcher() -> Callable[..., Any]:
    """A second dispatcher in C++, from a function's leaves to its plain, flat results."""

    def miss(*_: Any) -> Any:
        _thread.call = call = _thread.dispatching
        _thread.passed_over = True
        ran = _JitOutcome(*_run_in_python(*call))
        executable = ran.executable
        if stand_in := _stand_in(executable):
            _thread.ran, executable = stand_in, copy.copy(executable)
            executable._unsafe_call = stand_in.plain
        constants = (ran.jaxpr.consts,) if jax.__version_info__ < (0, 12) else ()
        results = list(ran.flat_results)
        tree = jax.tree.structure([0] * len(results))
        facts: Any = executable, tree, ran.leaves, results, ran.jaxpr.effects
        facts += (*constants, ran.profiler, ran.constants)
        return results, pjit._get_fastpath_data(*facts), False

    keys = pxla.JitGlobalCppCacheKeys()
    return _jax.pjit(
        "hlosum", None, miss, [], [], keys, tree_util.dispatch_registry, pxla.cc_shard_arg
    )
