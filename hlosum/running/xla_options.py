"""The options that a program is compiled with, so that XLA keeps what hlosum put in."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any

DISABLED = "xla_disable_hlo_passes"
_BARRIER_REMOVAL = "cse_barrier_expander"


def disabled_passes(options: Mapping[str, Any]) -> list[str]:
    """An option replaces the list in `XLA_FLAGS`, so whoever adds to that has to repeat it."""
    flags = re.findall(rf"--{DISABLED}=(\S+)", os.environ.get("XLA_FLAGS", ""))
    return [name for name in options.get(DISABLED, ",".join(flags)).split(",") if name]


def strict(options: Mapping[str, Any]) -> dict[str, Any]:
    """For a module with a barrier after each op. The CPU would remove those before it fuses."""
    return {**options, DISABLED: ",".join([*disabled_passes(options), _BARRIER_REMOVAL])}


def observed(options: Mapping[str, Any], platform: str, *, fused: bool) -> dict[str, Any]:
    """`fused` is whether XLA may make kernels with several results."""
    if platform != "cuda":
        return dict(options)
    # In the concurrent modes XLA assigns buffers without the schedule, and aborts on a scan.
    chosen = {**options, "xla_gpu_command_buffer_scheduling_mode": "LHS"}
    if not fused:
        # It joins a forward value to a backward one, and all between them wait in memory.
        chosen[DISABLED] = ",".join([*disabled_passes(options), "multi_output_fusion"])
    return chosen


def runnable(options: Mapping[str, Any], platform: str) -> dict[str, Any]:
    """A GPU removes barriers only after it has fused, and cannot run a module that keeps them."""
    if platform == "cpu" or DISABLED not in options:
        return dict(options)
    kept = (name for name in disabled_passes(options) if name != _BARRIER_REMOVAL)
    return {**options, DISABLED: ",".join(kept)}
