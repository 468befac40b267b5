"""What `bisect` can change about a compilation: passes to disable, and options to set."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from hlosum.running import xla_options

_DUMP = re.compile(r"\.(\d{4,})\.[^/]*?\.after_(.+?)\.before_")
_NEEDED = re.compile(
    r"pipeline-start|layout.?(assignment|normalization)|copy.insertion|expander|decomposer|verifier"
    r"|flatten|call.inliner|float.normalization|canonicaliz|spmd.partition|shardy|sharding"
    r"|fusion.wrapper|legaliz|zero.sized|schedul|sanitize|dynamic.padder|upcaster|^dce$"
)
"""Passes that make a module fit to run, where the others make it faster. They are tried last."""

_CAUTIOUS: dict[str, dict[str, Any]] = {
    "cpu": {
        "xla_cpu_experimental_ynn_fusion_type": "",
        "xla_cpu_enable_fast_math": False,
        "xla_cpu_enable_fast_min_max": False,
        "xla_cpu_use_onednn": False,
        "xla_cpu_multi_thread_eigen": False,
        "xla_cpu_enable_concurrency_optimized_scheduler": False,
        "xla_allow_excess_precision": False,
        "xla_backend_optimization_level": 0,
    },
    "cuda": {
        "xla_gpu_enable_triton_gemm": False,
        "xla_gpu_autotune_level": 0,
        "xla_gpu_enable_command_buffer": "",
        "xla_gpu_enable_fast_min_max": False,
        "xla_gpu_ftz": False,
        "xla_gpu_enable_latency_hiding_scheduler": False,
        "xla_gpu_deterministic_ops": True,
        "xla_allow_excess_precision": False,
        "xla_gpu_disable_gpuasm_optimizations": True,
        "xla_backend_optimization_level": 0,
    },
}
"""Options for what lies outside the passes: libraries and code generation. The mildest first."""


class Change(NamedTuple):
    option: str
    value: Any
    """A pass, for the option that disables them; None to leave the option out."""


def applied(changes: Iterable[Change], given: Mapping[str, Any]) -> dict[str, Any]:
    options = dict(given)
    for option, value in changes:
        if option == xla_options.DISABLED and value is not None:
            value = ",".join([*xla_options.disabled_passes(options), value])
        options[option] = value
    return {option: value for option, value in options.items() if value is not None}


def dumping(folder: str) -> dict[str, Any]:
    """Options with which XLA writes the module after each pass that changed it."""
    return {"xla_dump_to": folder, "xla_dump_hlo_pass_re": ".*", "xla_dump_hlo_as_text": True}


def passes(folder: str) -> tuple[list[Change], list[Change]]:
    """Those in a dump, in the order in which they first ran: the optional, and the needed."""
    found = sorted(
        (int(match[1]), match[2])
        for path in Path(folder).iterdir()
        if (match := _DUMP.search(path.name)) and match[2] != "pipeline-start"
    )
    every = [Change(xla_options.DISABLED, name) for name in dict.fromkeys(n for _, n in found)]
    needed = [change for change in every if _NEEDED.search(change.value)]
    return [change for change in every if change not in needed], needed


def undoing(given: Mapping[str, Any]) -> list[Change]:
    """For each option that the user set, in the call or in `XLA_FLAGS`, its reverse."""
    flags = re.findall(r"--(xla_\w+)=(true|false)\b", os.environ.get("XLA_FLAGS", ""))
    chosen = {name: text == "true" for name, text in flags} | dict(given)
    return [
        Change(option, not value if isinstance(value, bool) else None)
        for option, value in chosen.items()
        if not option.startswith("xla_dump")
    ]


def cautious(platform: str) -> list[Change]:
    return [Change(*each) for each in _CAUTIOUS.get(platform, {}).items()]
