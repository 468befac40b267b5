"""What instrumenting a module costs on a GPU, as far as compiling it can tell."""

from __future__ import annotations

import json
import re
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jax.extend.mlir import ir

from hlosum.dialects import compat, hlo
from hlosum.dialects.loading import entry, exported
from hlosum.dialects.mlir import module as mlir
from hlosum.errors import CompileError
from hlosum.formats import dtypes
from hlosum.formats.options import Options
from hlosum.formats.sites import NONE
from hlosum.gpu_runtime import platforms
from hlosum.running import inputs as module_inputs
from hlosum.running.modules import Inputs, Runner
from hlosum.running.program import compile_plain

_THUNK = re.compile(r"^( *)\d+: k(\w+) +(?:\[.*?\] ?)?(?:kernel=)?([\w.]*)", re.MULTILINE)
_NO_LAUNCH = re.compile(r"While|Conditional|Sequential|Async|DynamicSlice|.*Done$")


class Launch(NamedTuple):
    """A kernel, a library call or a copy."""

    name: str
    graph: int | None
    """Which CUDA graph it is in, if any."""

    @property
    def is_ours(self) -> bool:
        return self.name.startswith("hlosum")


class Cost(NamedTuple):
    launches: list[Launch]
    """In order, with a loop's once."""
    peak_bytes: int
    recomputed: int
    """Kernels that XLA repeats to save memory."""
    early_launches: int
    """Kernels that let the next one start early, by programmatic dependent launch."""

    def figures(self) -> dict[str, int]:
        ours = sum(launch.is_ours for launch in self.launches)
        return {
            "kernels": len(self.launches) - ours,
            "hlosum_kernels": ours,
            "cuda_graphs": len({launch.graph for launch in self.launches} - {None}),
            "outside_graphs": sum(launch.graph is None for launch in self.launches),
            "recomputed": self.recomputed,
            "early_launches": self.early_launches,
            "peak_bytes": self.peak_bytes,
        }


@dataclass(frozen=True)
class Costs:
    title: str
    before: Cost
    after: Cost
    log_bytes: int
    read_bytes: int
    """What the checksums read, with a loop's values once."""

    def to_json(self) -> str:
        sides = {"before": self.before.figures(), "after": self.after.figures()}
        return json.dumps(sides | {"log_bytes": self.log_bytes, "read_bytes": self.read_bytes})

    def __str__(self) -> str:
        labels = ("kernels", "hlosum's kernels", "CUDA graphs", "kernels in no graph")
        figures = self.before.figures().values(), self.after.figures().values()
        rows = zip(
            (*labels, "kernels repeated", "early launches", "peak memory, bytes"),
            *figures,
            strict=True,
        )
        lines = [f"{label:20}{before:>16,}{after:>16,}" for label, before, after in rows]
        the_log = f"{'  of which the log':36}{self.log_bytes:>16,}"
        read = f"{'bytes checksummed':36}{self.read_bytes:>16,}"
        return "\n".join([self.title, f"{'before':>36}{'after':>16}", *lines, the_log, read])


def for_gpu(
    module: ir.Module,
    gpu: str,
    options: Options,
    inputs: Inputs = None,
    compiler_options: Mapping[str, Any] | None = None,
) -> Costs:
    """Compile `module` plain and instrumented. `inputs` only settle dynamic shapes."""
    module = entry.normalised(module)
    exported.choose_platform(module, "cuda")
    if inputs is None and not entry.is_polymorphic(module):
        wanted = module_inputs.signature(mlir.signature(mlir.entry(module)).inputs)
        inputs = [np.broadcast_to(np.zeros((), dtype.numpy), shape) for shape, dtype in wanted]
    runner = Runner(module, inputs, devices=platforms.absent_gpus(gpu, mlir.partitions(module)))
    given = dict(compiler_options or {})
    plain, before = _dumped(lambda dump: compile_plain(runner.lowering, given | dump))
    program, after = _dumped(lambda dump: runner.program(options, given | dump))
    return Costs(
        f"{program.table.name} at {program.table.level} level, compiled for an {gpu.upper()}",
        _cost(before, plain),
        _cost(after, program.executable),
        program.log_bytes,
        sum(
            site.size * dtypes.BY_NAME[site.dtype].numpy.itemsize
            for site in program.table.sites
            if site.has_records and site.follows == NONE
        ),
    )


def _cost(launches: list[Launch], executable: compat.Executable) -> Cost:
    ops = list(hlo.Module(compat.compiled_hlo(executable)).scheduled())
    early = sum(hlo.attributes(op).get("xla.pdl_launch") == "true" for op in ops)
    return Cost(launches, peak_bytes(executable), sum(map(hlo.is_repeat, ops)), early)


def peak_bytes(executable: compat.Executable) -> int:
    """Arguments, results and temporaries, on one device."""
    sizes = executable.memory_analysis()
    own = sizes.output_size_in_bytes - sizes.alias_size_in_bytes + sizes.temp_size_in_bytes
    return sizes.argument_size_in_bytes + own


def _dumped(compile: Callable[[dict[str, str]], Any]) -> tuple[Any, list[Launch]]:
    with tempfile.TemporaryDirectory() as folder, compat.persistent_cache(False):
        compiled = compile({"xla_dump_to": folder})
        # XLA writes the second file only if it made a graph.
        dumps = sorted(Path(folder).glob("*.thunk_sequence*.txt"))
        if not dumps:
            raise CompileError("XLA wrote no list of kernels: remove xla_dump_* from XLA_FLAGS")
        return compiled, _launches(dumps[-1].read_text())


def _launches(thunks: str) -> list[Launch]:
    launches, graph, graphs, graph_indent = [], None, 0, 0
    for indent, kind, name in _THUNK.findall(thunks):
        graph = graph if len(indent) > graph_indent else None
        if kind == "CommandBuffer":
            graph, graphs, graph_indent = graphs, graphs + 1, len(indent)
        elif not _NO_LAUNCH.match(kind):
            launches.append(Launch(name if kind.endswith("Kernel") else kind, graph))
    return launches
