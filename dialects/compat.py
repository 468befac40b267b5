"""The private or version-dependent parts of jax and jaxlib. recording/ patches some others."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from hlosum.dialects.mlir import module as mlir
from hlosum.errors import HlosumError

SUPPORTED = ((0, 11, 2), (0, 13))
if not SUPPORTED[0] <= jax.__version_info__ < SUPPORTED[1]:
    raise HlosumError(
        f"jax {jax.__version__} is not supported: run pip install 'jax>=0.11.2,<0.13'"
    )

from jax._src import config, core, distributed, sharding_impls, stages, tree_util, xla_bridge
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

_MEMORY_KIND = "mhlo.memory_kind"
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


def argument_count(lowering: Lowering) -> int:
    """The function's flat arguments, used or not."""
    return len(_all_avals(lowering)) - len(lowering.const_args)


def donated(lowering: Lowering) -> Sequence[bool]:
    """For each of the module's arguments."""
    return lowering._donated_invars


def bare(lowering: Lowering) -> Lowering:
    """`lowering` as one that takes the module's arguments, hoisted constants and all."""
    result, count = copy.copy(lowering), len(lowering.compile_args["global_in_avals"])
    changed = {"kept_var_idx": set(range(count)), "all_args_info": None}
    result.compile_args, result._executable = lowering.compile_args | changed, None
    result.const_args = []
    return result


def with_log(lowering: Lowering, module: ir.Module, *, split: bool, taken: bool) -> Lowering:
    """`lowering` for `module`, its own with the log as one more result, and if `taken`, argument.

    A log that is `split` over the devices says so itself.
    """
    sharding = sharding_impls.UNSPECIFIED if split else replicated(lowering._device_list)
    shape = mlir.signature(mlir.entry(module)).results[-1].shape
    fields = (core.ShapedArray(tuple(shape), np.dtype(np.uint32)), sharding, None)
    _keep_memory_kinds(mlir.entry(module))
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


def _keep_memory_kinds(function: ir.Operation) -> None:
    """XLA ignores the results' memory kinds unless every result has one, the log too."""
    marks = list(mlir.attributes(function).get("res_attrs", ()))
    if any(_MEMORY_KIND in mark for mark in marks) and _MEMORY_KIND not in marks[-1]:
        with function.context:
            last = {each.name: each.attr for each in marks[-1]}
            marks[-1] = ir.DictAttr.get(last | {_MEMORY_KIND: ir.StringAttr.get("device")})
            function.attributes["res_attrs"] = ir.ArrayAttr.get(marks)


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
    return _Caller(executable, constants, (arguments, {}), results)


class _Caller(stages.Compiled):
    __call__ = stages.Compiled.__call__  # as it is before a recording patches it


def placements(executable: Executable) -> tuple[list[Any], list[Any]]:
    """The shape and sharding of each argument and result, but for the tokens of effects."""
    return (
        list(zip(executable.in_avals, executable._in_shardings, strict=True)),
        list(zip(executable.out_avals, executable._out_shardings, strict=True)),
    )


def compiled_hlo(executable: Executable) -> bytes:
    """The scheduled module, as an `HloModuleProto`."""
    return bytes(executable.xla_executable.hlo_modules()[0].as_serialized_hlo_module_proto())


physical_aval = core.physical_aval


def is_key(aval: Any) -> bool:
    return aval is not TOKEN and jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key)


def physical(value: Any) -> Any:
    """A PRNG key's data, with no call."""
    return getattr(value, "_base_array", value)


def sharded(values: Sequence[Any], shardings: Sequence[Any]) -> list[Any]:
    """As an executable places its arguments: unlike `device_put`, with no word to other hosts."""
    reuse = [_jax.ArrayCopySemantics.REUSE_INPUT] * len(values)
    return list(pxla.shard_args(shardings, [None] * len(values), reuse, values))


def pieces(array: Any) -> dict[Any, Any]:
    """An array's piece on each of this process's devices."""
    array = physical(array)
    return dict(zip(array.sharding._addressable_device_assignment, array._arrays, strict=True))


def coordinator() -> Any:
    """The client of the service that `jax.distributed.initialize` starts."""
    return distributed.global_state.client
