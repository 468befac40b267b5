"""Every private or version-dependent part of jax and jaxlib that hlosum touches."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import jax
import numpy as np

from hlosum.dialects.mlir import module as mlir
from hlosum.errors import HlosumError

SUPPORTED = ((0, 11, 2), (0, 13))
if not SUPPORTED[0] <= jax.__version_info__ < SUPPORTED[1]:
    raise HlosumError(
        f"jax {jax.__version__} is not supported: run pip install 'jax>=0.11.2,<0.13'"
    )

from jax._src import config, core, pjit, sharding_impls, stages, tree_util, xla_bridge
from jax._src.interpreters import pxla
from jax._src.lib import _jax
from jax._src.lib import lapack as _lapack
from jax.extend import xla
from jax.extend.mlir import ir
from jaxlib import _hlo

Lowering = Any
"""JAX's record of a module with its arguments' types and shardings, its effects and callbacks."""

Executable = Any
"""A compiled `Lowering`."""

TOKEN = core.abstract_token
OPAQUE_TO_SHARDY = ("chlo.erf",) if jax.__version_info__ < (0, 12) else ()
trace_context = config.trace_context
persistent_cache = config.enable_compilation_cache


def hlo_text_to_proto(text: str) -> bytes:
    return bytes(_hlo.hlo_module_from_text(text).as_serialized_hlo_module_proto())


def hlo_to_stablehlo(proto: bytes) -> bytes:
    return bytes(_jax.mlir.hlo_to_stablehlo(proto))


def deserialize_artifact(data: bytes, context: ir.Context) -> ir.Module:
    """Read a VHLO artifact, which may hold Shardy's ops beside StableHLO's."""
    return _jax.mlir.deserialize_portable_artifact(data, context)


def serialize_artifact(module: ir.Module, version: str) -> bytes:
    return bytes(_jax.mlir.serialize_portable_artifact(module, version, True))


def refine_shapes(bytecode: bytes) -> bytes:
    return bytes(_jax.mlir.refine_polymorphic_shapes(bytecode, enable_shardy=True))


def load_lapack() -> None:
    """JAX does this while lowering a linear algebra op; without it, a LAPACK call crashes."""
    _lapack._lapack.initialize()


def request_cpu_devices(count: int) -> None:
    """Have at least this many, if it is not too late."""
    if (
        count > max(1, jax.config.values["jax_num_cpu_devices"])
        and not xla_bridge.backends_are_initialized()
    ):
        jax.config.update("jax_num_cpu_devices", count)


def request_no_accelerator() -> None:
    """If it is not too late. JAX drops a CUDA plugin that fails to start, compiler and all."""
    if not xla_bridge.backends_are_initialized():
        jax.config.update("jax_platforms", "cpu")


def after_scheduling(transform: Callable[[bytes], bytes | None], platform: str) -> None:
    """Have XLA pass every scheduled module of a platform through `transform`."""
    stage = xla.PipelineStage.POST_SCHEDULER
    xla.register_hlo_module_transformation(
        transform, name="hlosum", stage=stage, platforms=platform
    )


def new_token() -> Any:
    return jax.lax.create_token()


def is_jitted(function: Any) -> bool:
    return isinstance(function, _jax.PjitFunction) and hasattr(function, "_jit_info")


def static_arguments(jitted: Any) -> tuple[Sequence[int], Sequence[str]]:
    """The positions and the names that a jitted function treats as static."""
    return jitted._jit_info.static_argnums, jitted._jit_info.static_argnames


def lowering_of_module(
    module: ir.Module, name: str, inputs: Sequence[Any], outputs: Sequence[Any], devices: Any
) -> Lowering:
    """Let JAX run a module that it did not lower. The shardings come from the executable."""
    open_sharding = sharding_impls.UNSPECIFIED
    return pxla.MeshComputation(
        name, module, [], (), (devices[0].platform,), (), tuple(devices),
        global_in_avals=inputs, global_out_avals=outputs,
        in_shardings=(open_sharding,) * len(inputs), out_shardings=(open_sharding,) * len(outputs),
        in_layouts=(None,) * len(inputs), out_layouts=(None,) * len(outputs),
        tuple_args=False, unordered_effects=[], ordered_effects=[], host_callbacks=[],
        keepalive=[], kept_var_idx=set(range(len(inputs))), backend=devices[0].client,
        num_devices=len(devices), committed=True,
    )  # fmt: skip


def lowering_of(lowered: jax.stages.Lowered) -> Lowering:
    return lowered._lowering


def name_of(lowering: Lowering) -> str:
    return str(lowering._name).removeprefix("jit(").removesuffix(")")


def devices_of(lowering: Lowering) -> list[Any]:
    return list(lowering._device_list)


def compiler_options_of(lowering: Lowering) -> dict[str, Any]:
    return dict(lowering._compiler_options_kvs)


def touches_host(lowering: Lowering) -> bool:
    """Whether running it calls Python, or changes a `jax.Ref`."""
    return bool(lowering.compile_args["host_callbacks"] or lowering.compile_args.get("mut"))


def module_inputs(lowering: Lowering, leaves: Sequence[Any]) -> list[Any]:
    """The module's arguments: JAX puts hoisted constants first, and drops what is unused."""
    kept = lowering.compile_args["kept_var_idx"]
    return [leaf for i, leaf in enumerate([*lowering.const_args, *leaves]) if i in kept]


def with_module(lowering: Lowering, module: ir.Module) -> Lowering:
    """`lowering` for an edited copy of its module, which has the same signature."""
    result = copy.copy(lowering)
    result._hlo, result._executable = module, None
    return result


def with_log(lowering: Lowering, module: ir.Module, *, split: bool, taken: bool) -> Lowering:
    """`lowering` for `module`, its own with the log as one more result, and if `taken`, argument.

    A log that is `split` over the devices says so itself.
    """
    sharding = sharding_impls.UNSPECIFIED if split else replicated(lowering._device_list)
    shape = mlir.signature(mlir.entry(module)).results[-1].shape
    fields = (core.ShapedArray(tuple(shape), np.dtype(np.uint32)), sharding, None)
    result, changed = with_module(lowering, module), dict(lowering.compile_args)
    for name, last in zip(
        ("global_out_avals", "out_shardings", "out_layouts"), fields, strict=True
    ):
        changed[name] = (*changed[name], last)
    at = len(changed["global_in_avals"]) - closed_over(lowering)
    if mutation := changed.get("mut"):
        moved = [i if i is None or i < at else i + taken for i in mutation.out_mut]
        changed["mut"] = mutation._replace(out_mut=[*moved, None])
    if taken:
        for name, new in zip(
            ("global_in_avals", "in_shardings", "in_layouts"), fields, strict=True
        ):
            changed[name] = (*changed[name][:at], new, *changed[name][at:])
        changed["kept_var_idx"] = {*changed["kept_var_idx"], len(_all_avals(lowering))}
        changed["all_args_info"] = pxla.AllArgsInfo(
            (*_all_avals(lowering), fields[0]), core.DebugInfo("jit", name_of(lowering), None, None)
        )
    result.compile_args, result.has_log = changed, True
    return result


def replicated(devices: Sequence[Any]) -> Any:
    """A mesh of our own would not do: JAX would describe the user's results in its terms."""
    if len(devices) == 1:
        return jax.sharding.make_single_device_sharding(devices[0])
    return sharding_impls.GSPMDSharding.get_replicated(devices)


def closed_over(lowering: Lowering) -> int:
    """How many of the module's arguments, its last, are `jax.Ref`s that JAX passes unasked."""
    mutation = lowering.compile_args.get("mut")
    return len(mutation.in_mut) if mutation else 0


def _all_avals(lowering: Lowering) -> Sequence[Any]:
    """Hoisted constants, then the arguments, used or not."""
    known = lowering.compile_args.get("all_args_info")
    return known.in_avals if known else lowering.compile_args["global_in_avals"]


def caller(lowering: Lowering, executable: Executable) -> Callable[..., list[Any]]:
    """From a function's flat arguments to its flat results, through JAX's dispatcher in C++."""
    if TOKEN in executable.in_avals:  # which that dispatcher does not take
        return executable.unsafe_call
    constants, mutation = lowering.const_args, lowering.compile_args.get("mut")
    arguments = tuple(
        stages.ArgInfo(aval, False) for aval in _all_avals(lowering)[len(constants) :]
    )
    count = list(mutation.out_mut).count(None) if mutation else len(executable.out_avals)
    results = tree_util.tracing_registry.flatten([0] * count)[1]
    return stages.Compiled(executable, constants, (arguments, {}), results)


def placements(executable: Executable) -> tuple[list[Any], list[Any]]:
    """The shape and sharding of each argument and result, but for the tokens of effects."""
    return (
        list(zip(executable.in_avals, executable._in_shardings, strict=True)),
        list(zip(executable.out_avals, executable._out_shardings, strict=True)),
    )


def compiled_hlo(executable: Executable) -> bytes:
    """The scheduled module, as an `HloModuleProto`."""
    return bytes(executable.xla_executable.hlo_modules()[0].as_serialized_hlo_module_proto())


@contextmanager
def watching_compiles(watch: Callable[[Lowering, Executable, Any], None]) -> Iterator[None]:
    """Show `watch` each executable before `jit` or a `Compiled` uses it, with its options."""
    compile = pxla.MeshComputation.compile

    def watched(lowering: Lowering, compiler_options: Any = None, **keywords: Any) -> Executable:
        executable = compile(lowering, compiler_options, **keywords)
        watch(lowering, executable, compiler_options)
        return executable

    pxla.MeshComputation.compile = watched  # type: ignore[assignment,method-assign]
    _jax.PjitFunctionCache.clear_all()  # functions that ran before ask again, but do not recompile
    try:
        yield
    finally:
        pxla.MeshComputation.compile = compile  # type: ignore[method-assign]


def is_users(lowering: Lowering) -> bool:
    """False for hlosum's own programs, and for the single ops of eager `jax.numpy`."""
    known = lowering.compile_args.get("all_args_info")
    if known is None or hasattr(lowering, "has_log"):
        return False
    file = known.debug_info.func_filename or ""
    holds_code = file.endswith("pmap.py") or name_of(lowering) in ("scan", "while", "cond")
    return holds_code or not file.startswith(os.path.dirname(jax.__file__) + os.sep)


def call_of(executable: Executable) -> Callable[..., Any]:
    """From hoisted constants and flat arguments to flat results."""
    return executable.unsafe_call


def set_call(executable: Executable, call: Callable[..., Any]) -> None:
    """JAX's dispatcher in C++ steps aside for any call but its own."""
    executable._unsafe_call = call


class JitCall(NamedTuple):
    """A call of a jitted function for which JAX's dispatcher has stepped aside."""

    traced: Any
    """One object for all the calls with these shapes and static arguments."""
    leaves: Sequence[Any]
    function: Any
    args: Any = ()
    kwargs: Any = None

    @property
    def is_ordinary(self) -> bool:
        debugging = config.debug_nans.value or config.debug_infs.value
        return core.trace_state_clean() and not debugging


class JitOutcome(NamedTuple):
    results: Any
    flat_results: Any = None
    tree: Any = None
    leaves: Any = None
    jaxpr: Any = None
    executable: Executable = None
    profiler: Any = None
    constants: Any = ()


_run_in_python = pjit._run_python_pjit


def run_in_python(call: JitCall) -> JitOutcome:
    return JitOutcome(*_run_in_python(*call))


@contextmanager
def intercepting_calls(run: Callable[[JitCall], JitOutcome]) -> Iterator[None]:
    pjit._run_python_pjit = lambda *call: run(JitCall(*call))  # type: ignore[assignment]
    try:
        yield
    finally:
        pjit._run_python_pjit = _run_in_python


def dispatcher(call: JitCall, run: Callable[[JitCall], JitOutcome]) -> Callable[..., JitOutcome]:
    """A second dispatcher in C++, from the leaves of such calls. It asks `run` once for each
    placement of them, and from then on uses the executable that `run` gave."""
    traced, function, jaxpr = call.traced, call.function, call.traced.params["jaxpr"]

    def miss(*leaves: Any) -> Any:
        ran = run(JitCall(traced, list(leaves), function))
        constants = (ran.jaxpr.consts,) if jax.__version_info__ < (0, 12) else ()
        facts: Any = ran.executable, ran.tree, ran.leaves, ran.flat_results, ran.jaxpr.effects
        facts += (*constants, ran.profiler, ran.constants)
        remembered = pjit._get_fastpath_data(*facts)
        return ran.results, remembered, False

    keys = pxla.JitGlobalCppCacheKeys()
    fast = _jax.pjit(
        "hlosum", None, miss, [], [], keys, tree_util.dispatch_registry, pxla.cc_shard_arg
    )
    return lambda leaves: JitOutcome(fast(*leaves), jaxpr=jaxpr)
