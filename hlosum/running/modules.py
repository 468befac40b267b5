"""Instrumenting and running a module, and decoding a log that someone else's runtime wrote."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.extend.mlir import ir

from hlosum.dialects import compat
from hlosum.dialects.loading import checks, entry, exported
from hlosum.dialects.loading.read import Source, read
from hlosum.dialects.mlir import builder, contract, meshes
from hlosum.dialects.mlir import module as mlir
from hlosum.dialects.origins import place_of
from hlosum.errors import DeviceError, InputError, one_line
from hlosum.formats import array_files, log
from hlosum.formats.files import StrPath
from hlosum.formats.options import Fault, Options, Patterns
from hlosum.gpu_runtime import platforms
from hlosum.rewrite.lowering import lower as lowering_pass
from hlosum.rewrite.op import calls as op_calls
from hlosum.running import inputs as module_inputs
from hlosum.running.growth import Growing
from hlosum.running.plain import with_plain
from hlosum.running.program import Program, compile_plain
from hlosum.traces.part import Part
from hlosum.traces.trace import Trace
from hlosum.version import __version__

Inputs = Sequence[Any] | StrPath | None


def instrument(
    module: Source,
    *,
    lower: str | None = None,
    inputs: Inputs = None,
    level: str = "op",
    strict: bool = False,
    include: Patterns = (),
    exclude: Patterns = (),
    sites: str | None = None,
    capacity: int | None = None,
    fault: Fault | None = None,
    **others: Any,
) -> ir.Module:
    """A copy of `module` that logs each op's results, and returns the log as one more result.

    It holds `hlosum.*` custom calls, unless `lower` is `"cpu"`, `"cuda"` or `"portable"`. A
    shape-polymorphic module needs `inputs` to take its shapes from. A module that is instrumented
    already is at most lowered.

    >>> "hlosum.checksum" in str(instrument(jax.jit(jax.numpy.tanh).lower(1.0)))
    True
    """
    chosen = Options(level, strict, include, exclude, sites, capacity, fault=fault, **others)
    module = mlir.clone(read(module))
    if lower is not None and lower not in contract.LOWERINGS:
        raise InputError(f"unknown lowering {lower!r}: choose from {', '.join(contract.LOWERINGS)}")
    if chosen.level != "op":
        raise InputError("level 'kernel' works inside XLA's compiler: use run, trace or compile")
    if contract.is_instrumented(module):
        _no_new_options(chosen)
        table = contract.table_of(module)
    else:
        if entry.is_polymorphic(module):
            module = bind(module, inputs, "cuda" if lower == "cuda" else "cpu")[0]
        try:
            table = op_calls.instrument(module, chosen, _name(module))
        except ir.MLIRError as error:
            raise InputError(f"the module is not valid StableHLO: {one_line(error)}") from None
    lowered = mlir.attribute(module.operation, contract.LOWERED)
    if lower and lowered is None:
        lowering_pass.lower(module, table, platforms.kernels(lower, table.rows))
    elif lower and lower != lowered:
        raise InputError(f"the module is lowered for {lowered} already: start from the original")
    return module


def run(
    module: Source,
    inputs: Inputs = None,
    *,
    seed: int = 0,
    platform: str | None = None,
    lower: str | None = None,
    compiler_options: Mapping[str, Any] | None = None,
    plain: bool = True,
    level: str = "op",
    strict: bool = False,
    include: Patterns = (),
    exclude: Patterns = (),
    sites: str | None = None,
    capacity: int | None = None,
    reread: bool = False,
    fault: Fault | None = None,
    **others: Any,
) -> tuple[list[Any], Trace]:
    """Run a module instrumented, and return its results as NumPy arrays, and the trace.

    `inputs` is a list of arrays or a file of them; without it they come from `seed`.
    `lower="portable"` logs with plain StableHLO in place of the platform's own kernel.

    At `level="op"` the results may round differently from the module's own. So it also runs
    unobserved, and the trace keeps records of those results, unless `plain` is false.

    >>> run(jax.jit(jax.numpy.negative).lower(1.0), [2.0])[0]
    [array(-2., dtype=float32)]
    """
    if lower not in (None, "portable", *platforms.NATIVE):
        raise InputError(f"unknown lowering {lower!r}: choose from {', '.join(contract.LOWERINGS)}")
    if not isinstance(platform, str | None):
        raise InputError(f"platform is a name such as 'cpu' or 'cuda', not {platform!r}")
    if not isinstance(compiler_options, Mapping | None):
        raise InputError(f"compiler_options is a dictionary, not {compiler_options!r}")
    if plain not in (False, True):
        raise InputError(f"plain is True or False, not {plain!r}")
    chosen = Options(level, strict, include, exclude, sites, capacity, reread, fault, **others)
    platform = platform or (lower if lower in platforms.NATIVE else None)
    runner = Runner(read(module), inputs, seed, platform)
    results, trace = runner.traced(chosen, compiler_options, portable=lower == "portable")
    if plain and level == "op" and not contract.is_instrumented(runner.module):
        trace = with_plain(trace, runner.plain(compiler_options))
    return results, trace


def decode(module: Source, the_log: Any, *, plain: Inputs = None) -> Trace:
    """The trace in a log, an array or an .npy file, that the rewritten `module` returned.

    A rewritten module may round differently from the original. So that `diff` can tell whether
    two runtimes agree, give as `plain` the original's results there: a list of arrays, or a file.
    """
    module = read(module)
    table = contract.table_of(module)
    mesh = mlir.attribute(module.operation, contract.MESH)
    try:
        shape = (meshes.Mesh.parse(mesh).devices if mesh else 1, table.log_rows, table.rows.words)
    except (ValueError, TypeError):
        raise InputError("the module's mesh is damaged: rewrite the original again") from None

    def check(arrays: Sequence[Any]) -> None:
        last = arrays[-1] if arrays else np.zeros(0)  # all the results end with the log
        if last.dtype.kind not in "iu" or last.itemsize != 4 or last.size != math.prod(shape):
            raise InputError(
                f"this module's log is uint32[{shape[0] * shape[1]}, {shape[2]}], not "
                f"{last.dtype}{list(last.shape)}: give the last result of the rewritten module"
            )

    if isinstance(the_log, str | os.PathLike):
        the_log = array_files.load(the_log, check=check)[-1]
    check([words := np.asarray(the_log)])
    words = np.ascontiguousarray(words.astype(np.uint32)).reshape(shape)
    if (
        words[:, 0, log.STAMP] != contract.stamp(mlir.attribute(module.operation, contract.TABLE))
    ).any():
        raise InputError("the log was not written by this module: give the one that ran")
    parts = [Part(table, partial(np.asarray, each), device) for device, each in enumerate(words)]
    for part in parts:
        len(part.columns)  # so that damage is reported here, and not by whoever reads the trace
    trace = Trace(parts, {"hlosum": __version__, "platform": "external"})
    if isinstance(plain, str | os.PathLike):
        plain = array_files.load(plain)
    return trace if plain is None else with_plain(trace, plain)


def bind(
    module: ir.Module, inputs: Inputs, platform: str, seed: int = 0
) -> tuple[ir.Module, list[Any]]:
    """The module in the form that XLA runs, and its checked array arguments."""
    module = entry.normalised(module)
    exported.choose_platform(module, platform)
    function = mlir.entry(module)
    kinds = mlir.signature(function).inputs
    entry.check_types([*kinds, *mlir.signature(function).results])
    wanted = module_inputs.signature(kinds)

    def check(given: Sequence[Any]) -> list[Any]:
        return module_inputs.checked(exported.used_inputs(module, given), wanted)

    if inputs is None:
        inputs = module_inputs.seeded(wanted, seed)
    elif isinstance(inputs, str | os.PathLike):
        arguments = (a for a in mlir.body(function).arguments if builder.describe(a.type))
        # HLO numbers each name: `x.1`.
        names = [re.sub(r"\.\d+$", "", place_of(a.location).name) for a in arguments]
        inputs = array_files.load(inputs, names, check)
    elif not isinstance(inputs, list | tuple):
        raise InputError(f"inputs are a list of arrays or a file's path, not {type(inputs)}")
    arrays = check(inputs)
    if entry.is_polymorphic(module):
        if len(arrays) != len(kinds):
            raise InputError(
                "a shape-polymorphic module cannot take tokens: export it with static shapes"
            )
        module = entry.refined(module, arrays)
    return module, arrays


class Runner:
    """A module with its inputs and its devices, which can be run any number of times."""

    def __init__(
        self,
        module: ir.Module,
        inputs: Inputs,
        seed: int = 0,
        devices: str | Sequence[Any] | None = None,
    ) -> None:
        checks.runnable(module)
        if devices is None or isinstance(devices, str):
            lowered = mlir.attribute(module.operation, contract.LOWERED)
            default = lowered if lowered in platforms.NATIVE else None
            devices = platforms.devices(devices or default, mlir.partitions(module))
        self.module, arrays = bind(
            module, inputs, platform := platforms.platform_of(devices[0]), seed
        )
        if not exported.is_exported(module):
            checks.runs_on(module, platform)
        # A donating module would delete the caller's arrays.
        usable = set(devices) if len(devices) == 1 and not mlir.donates(self.module) else None
        self.inputs = [
            x if isinstance(x, jax.Array) and x.devices() == usable else np.asarray(x)
            for x in arrays
        ]
        self.seed = seed if inputs is None and arrays else None
        """Where the arguments were made from a seed."""
        signature = mlir.signature(mlir.entry(self.module))
        self._avals, results = entry.avals(signature.inputs), entry.avals(signature.results)
        self._results = results[:-1] if contract.is_instrumented(module) else results
        self.lowering = compat.lowering_of_module(
            self.module, _name(module), self._avals, self._results, devices
        )
        self._plain: dict[str, Callable[..., list[Any]]] = {}
        compat.load_lapack()

    def program(
        self,
        options: Options,
        compiler_options: Mapping[str, Any] | None = None,
        *,
        portable: bool = False,
    ) -> Program:
        if contract.is_instrumented(self.module):
            _no_new_options(options)
        return Program(self.lowering, options, compiler_options, portable=portable)

    def traced(
        self,
        options: Options,
        compiler_options: Mapping[str, Any] | None = None,
        *,
        portable: bool = False,
    ) -> tuple[list[Any], Trace]:
        program = self.program(options, compiler_options, portable=portable)
        return Growing(program, on_copies=not mlir.has_effects(self.module)).run(self.execute)

    def execute(self, program: Program) -> tuple[list[Any], Trace]:
        with self._running() as arguments:
            results, trace = program.execute(arguments)
            if self.seed is not None:
                trace.provenance = {**trace.provenance, "seed": str(self.seed)}
            return self._on_host(results), trace

    def plain(self, compiler_options: Mapping[str, Any] | None = None) -> list[Any]:
        """The results without any instrumentation."""
        if contract.is_instrumented(self.module):
            raise InputError("the module is instrumented already: start from the original")
        if (key := repr(compiler_options)) not in self._plain:
            self._plain[key] = _compiled(self.lowering, compiler_options)
        return self._results_of(self._plain[key])

    def edited(self, module: ir.Module, compiler_options: Mapping[str, Any] | None) -> list[Any]:
        """The plain results of an edited copy of the module."""
        lowering = compat.with_module(self.lowering, module)
        return self._results_of(_compiled(lowering, compiler_options))

    def _results_of(self, call: Callable[..., list[Any]]) -> list[Any]:
        with self._running() as arguments:
            return self._on_host(call(*arguments))

    @contextmanager
    def _running(self) -> Iterator[list[Any]]:
        arrays = iter(self.inputs)
        try:
            with jax.enable_x64(True):  # or 64-bit arguments would be narrowed in silence
                yield [
                    compat.new_token() if a is compat.TOKEN else next(arrays) for a in self._avals
                ]
        except jax.errors.JaxRuntimeError as error:
            raise DeviceError(f"the program failed while running: {one_line(error)}") from error

    def _on_host(self, results: Sequence[Any]) -> list[Any]:
        pairs = zip(results, self._results, strict=True)
        return [np.asarray(result) for result, aval in pairs if aval is not compat.TOKEN]


def _compiled(
    lowering: compat.Lowering, compiler_options: Mapping[str, Any] | None
) -> Callable[..., list[Any]]:
    return compat.caller(lowering, compile_plain(lowering, compiler_options))


def _name(module: ir.Module) -> str:
    name = mlir.attribute(module.operation, "sym_name") or mlir.attribute(
        mlir.entry(module), "sym_name"
    )
    return str(name).removeprefix("jit_")


def _no_new_options(options: Options) -> None:
    if options != Options():
        raise InputError("the module is instrumented already: give these options the original")
