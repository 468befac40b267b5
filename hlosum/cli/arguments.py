"""The arguments that several commands share."""

from __future__ import annotations

__lazy_modules__ = [
    "hlosum.dialects",
    "hlosum.dialects.loading",
    "hlosum.dialects.mlir",
    "hlosum.formats",
    "hlosum.formats.options",
    "hlosum.running",
    "jax.extend.mlir",
]

import os
import re
from pathlib import Path
from typing import Annotated, Any

import typer
from jax.extend.mlir import ir

from hlosum.dialects import compat
from hlosum.dialects.loading import read
from hlosum.dialects.mlir import module
from hlosum.errors import InputError
from hlosum.formats import limits
from hlosum.formats.options import Fault
from hlosum.running import bundle_files


def option(*names: str, metavar: str | None = None, help: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=help, show_default=False)


Module = Annotated[
    str, typer.Argument(metavar="IN", help="StableHLO, VHLO, jax.export or HLO; - is stdin.")
]
Output = Annotated[
    str, option("-o", "--output", metavar="OUT", help="Where to write; - is stdout.")
]
Inputs = Annotated[str | None, option(metavar="FILE", help="Arguments: .npz, .npy or safetensors.")]
Seed = Annotated[int | None, option(metavar="N", help="Make the arguments from a seed [0].")]
Platform = Annotated[str | None, option(metavar="cpu|cuda", help="By default, the GPU if any.")]
Level = Annotated[str, typer.Option(metavar="op|kernel", help="Observe each op, or each kernel.")]
Strict = Annotated[bool, option("--strict", help="Round after each op, as eager execution does.")]
Include = Annotated[
    list[str] | None, option(metavar="REGEX", help="Only sites whose op, name or file:line match.")
]
Exclude = Annotated[list[str] | None, option(metavar="REGEX", help="Leave out sites that match.")]
Sites = Annotated[str | None, option(metavar="RANGES", help="Only these site ids: 7,10:20,90:")]
Capacity = Annotated[int | None, option(metavar="ROWS", help="A fixed size for the log.")]
Reread = Annotated[bool, option("--reread", help="Also read each kernel's inputs around it.")]
FaultSpec = Annotated[
    str | None,
    option("--fault", metavar="SPEC", help="Flip a bit: site=7,iteration=2/0,step=9,bit=22"),
]
XlaOptions = Annotated[
    list[str] | None, option("--xla", metavar="NAME=VALUE", help="An XLA compiler option.")
]
Functions = Annotated[
    list[str] | None,
    option("--function", metavar="REGEX", help="Only functions whose name matches."),
]
Json = Annotated[bool, option("--json", help="Print JSON.")]


def seed_of(inputs: str | None, seed: int | None) -> int:
    if inputs is not None and seed is not None:
        raise InputError("give --inputs or --seed, not both")
    return seed or 0


def fault_of(spec: str | None) -> Fault | None:

    try:
        pairs = [item.split("=") for item in spec.split(",")] if spec else []
        fields: dict[str, Any] = {
            name.strip(): tuple(map(int, text.split("/"))) if "iteration" in name else int(text)
            for name, text in pairs
        }
        return Fault(**fields) if fields else None
    except InputError:
        raise
    except (ValueError, TypeError):
        raise InputError(
            f"bad fault {spec!r}: write site=7 and any of iteration=2/0, device, step, element, bit"
        ) from None


def compiler_options(given: list[str] | None) -> dict[str, Any]:
    chosen: dict[str, Any] = {}
    for item in given or ():
        name, equals, text = item.lstrip("-").partition("=")
        value = {"true": True, "false": False}.get(text.lower() if equals else "true", text)
        chosen[name] = int(text) if re.fullmatch(r"-?[0-9]{1,18}", text) else value
    return chosen


def read_module(path: str) -> ir.Module:
    """Read a module, and give the CPU as many devices as it has partitions."""

    found = read.read(Path(path))
    compat.request_cpu_devices(min(module.partitions(found), limits.CPU_DEVICES))
    return found


def read_subject(path: str) -> ir.Module | Path:
    """A verdict also takes a bundle, which has its own inputs."""
    return Path(path) if bundle_files.is_bundle(path) else read_module(path)


def distinct(*, reads: list[str | None], writes: list[str | None]) -> None:
    """Refuse to write over an input, or to write two things to one place."""
    taken = {os.path.realpath(path) for path in reads if path and path != "-"}
    for path in filter(None, writes):
        if os.path.realpath(path) in taken:
            raise InputError(f"{path} is named twice, and would be overwritten: choose another")
        taken.add(os.path.realpath(path))
