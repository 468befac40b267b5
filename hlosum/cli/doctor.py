"""`hlosum doctor`: what is installed, and whether each way of tracing works on each platform."""

__lazy_modules__ = ["hlosum.gpu_runtime", "importlib"]

import platform
import shutil
from collections.abc import Callable
from functools import partial
from importlib import metadata
from typing import Any

import typer

import hlosum
from hlosum.errors import DeviceError, HlosumError, one_line
from hlosum.gpu_runtime import platforms

_MODULE = """func.func @main(%x: tensor<100x30xf32>) -> tensor<100x30xf32> {
  %y = stablehlo.tanh %x : tensor<100x30xf32>
  return %y : tensor<100x30xf32>
}"""
_WAYS = {"op level": {}, "kernel level": {"level": "kernel"}, "portable": {"lower": "portable"}}

app = typer.Typer()


@app.command()
def doctor() -> None:
    """Check the installation and the devices. The status is 1 if a check fails."""

    versions = (f"{name} {metadata.version(name)}" for name in ("jax", "jaxlib", "llvmlite"))
    print(
        f"hlosum {hlosum.__version__}", f"Python {platform.python_version()}", *versions, sep=", "
    )

    devices = platforms.devices()
    found = dict.fromkeys([platforms.platform_of(devices[0]), "cpu"])
    print(f"default: {len(devices)} x {devices[0].device_kind}")
    passed = [
        _check(f"{name}: {way}", partial(_trace, name, options))
        for name in found
        for way, options in _WAYS.items()
        if name in platforms.NATIVE or way == "portable"
    ]
    if "cuda" not in found:
        advice = "JAX does not use this machine's GPU: pip install 'hlosum[cuda]'"
        print(f"note  {advice if shutil.which('nvidia-smi') else 'there is no GPU'}")
    raise typer.Exit(0 if all(passed) else 1)


def _check(title: str, check: Callable[[], None]) -> bool:
    try:
        check()
    except HlosumError as error:
        print(f"FAIL  {title}: {one_line(error)}")
        return False
    print(f"ok    {title}")
    return True


def _trace(name: str, options: dict[str, Any]) -> None:
    (output,), trace = hlosum.run(_MODULE, platform=name, **options)
    if trace.records[-1].checksum != hlosum.checksum(output):
        raise DeviceError("the device logged a checksum that is not the result's")
