"""What a trace says about the software and the machine that made it."""

from __future__ import annotations

__lazy_modules__ = ["llvmlite"]

import json
import os
import platform
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jaxlib
from llvmlite import binding

from hlosum.gpu_runtime import platforms
from hlosum.version import __version__


def describe(devices: Sequence[Any], **details: Mapping[str, Any] | str) -> dict[str, str]:
    processor = {"processor": binding.get_host_cpu_name()} if devices[0].platform == "cpu" else {}
    return {
        "hlosum": __version__,
        "jax": jax.__version__,
        "jaxlib": jaxlib.__version__,
        "python": platform.python_version(),
        "platform": platforms.platform_of(devices[0]),
        "device": str(devices[0].device_kind),
        **processor,
        "devices": str(len(devices)),
        "process": str(jax.process_index()),
        "processes": str(jax.process_count()),
        "xla_flags": os.environ.get("XLA_FLAGS", ""),
    } | {k: v if isinstance(v, str) else json.dumps(v, default=str) for k, v in details.items()}
