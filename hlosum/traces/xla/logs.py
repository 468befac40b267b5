"""Reading the logs of XLA:GPU's checksum tracing, from an `xla_dump_to` folder, as a trace."""

from __future__ import annotations

import math
import os
import re
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np

from hlosum.errors import InputError
from hlosum.traces import storage
from hlosum.traces.part import Part
from hlosum.traces.xla import schema as schema
from hlosum.traces.xla.sites import Log, Module


def holds_logs(path: Path) -> bool:
    """Whether `path` is for `read`, rather than hlosum's own."""
    if path.is_dir():
        return not any(path.glob(f"*{storage.SUFFIX}")) and any(path.glob("*module_[0-9]*"))
    if path.suffix not in schema.SUFFIXES or not path.is_file():
        return False
    with open(path, "rb") as file:
        return file.read(len(storage.MAGIC)) != storage.MAGIC


def read(path: Path) -> tuple[list[Part], dict[str, str]]:
    """The parts and the provenance of a folder of logs, or of one log."""
    modules: dict[tuple[int, str, str], list[Log]] = defaultdict(list)
    whole = path.is_dir()
    listed = sorted(path.iterdir()) if whole else []
    for file in [f for f in listed if schema.LOG_NAME.fullmatch(f.name)] if whole else [path]:
        named = schema.LOG_NAME.fullmatch(file.name)
        key = (int(named["id"]), named["name"] or "", named["module"]) if named else (0, "", "")
        modules[key].append(_read_log(file, int(named["execution"]) if named and whole else 0))
    algorithms = {each.algorithm for logs in modules.values() for each in logs}
    if len(algorithms) > 1:
        raise InputError(f"{path} mixes XLA's logs with hlosum's: keep them in separate folders")
    if not any(len(each.entries) for logs in modules.values() for each in logs):
        raise InputError(
            f"{path} holds no checksums: name an hlosum trace, or run on a CUDA device with "
            "--xla_gpu_experimental_enable_checksum_tracing_on_thunks and --xla_dump_to"
        )
    parts: list[Part] = []
    steps: Counter[str] = Counter()
    for (_, name, prefix), logs in sorted(modules.items()):
        name, stem = name.removeprefix("jit_") or "module", (path if whole else path.parent, prefix)
        module = Module(name, logs, _thunks(*stem), _devices(*stem) if whole else 1)
        for step, group in module.executions():
            call = parts[-1].call + 1 if parts else 0
            parts += [module.part(e, i, steps[name] + step, call) for i, e in enumerate(group)]
        if logs[0].algorithm == schema.XLA:  # it counts from 0 again when a function is recompiled
            steps[name] = parts[-1].step + 1
    provenance = {"source": "xla_dump_to", "algorithm": (algorithm := algorithms.pop())}
    return parts, provenance | ({"platform": "cuda"} if algorithm == schema.XLA else {})


def _read_log(path: Path, execution: int) -> Log:
    entries, count, exported = schema.read_log(path)
    if exported:
        return Log(execution, entries, *exported)
    if count < schema.CAPACITY:
        return Log(execution, entries, schema.XLA, True)
    # The log may have filled up between two buffers of its last thunk.
    earlier = np.flatnonzero(entries["thunk"] != entries["thunk"][-1:])
    return Log(execution, entries[: earlier.max(initial=-1) + 1], schema.XLA, False)


def _thunks(folder: Path, prefix: str) -> dict[int, tuple[str, str]]:
    """Each thunk's name and kind, in program order. Those that the tracing adds have id 0."""
    for suffix in (".txt", ".pb") if prefix else ():
        if os.path.isfile(path := folder / f"{prefix}thunk_metadata{suffix}"):
            listed = schema.parsed(path, schema.PB.ThunkMetadataListProto).thunk_metadata
            return {
                t.thunk_info.thunk_id: (t.thunk_info.profile_annotation, t.thunk_kind)
                for t in listed
                if t.thunk_info.thunk_id
            }
    return {}


def _devices(folder: Path, prefix: str) -> int:
    config = folder / f"{prefix}config.pbtxt"
    text = config.read_text(errors="replace") if config.is_file() else ""
    counts = re.findall(r"^(?:replica_count|num_partitions): (\d{1,4})$", text, re.MULTILINE)
    return max(1, math.prod(int(count) for count in counts[:2]))
