"""Builds the stand-in into a cache folder, once for each version of its source and CUDA toolkit.

lib/      the driver, under the name of each library that it stands in for
cuda/     a toolkit for XLA, whose ptxas and nvlink hand PTX on unchanged
kernels/  each kernel that has run: its PTX, its C and its shared library
ptx2c/, startup/  copies, so that editing the source does not disturb a running command
"""

import fcntl
import hashlib
import importlib.util
import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

SOURCE = Path(__file__).resolve().parent
DRIVER = "libcuda.so.1"
ALIASES = ("libcudart.so.13", "libcudnn.so.9", "libnvidia-ml.so.1", "libnccl.so.2")


class BuildError(Exception):
    """Something that the build needs is missing, or a compiler failed."""


def find_in_toolkit(name: str, package: str) -> Path:
    """A file of NVIDIA's CUDA 13 wheels, such as `bin/ptxas`."""
    wheels = importlib.util.find_spec("nvidia")
    for folder in (wheels and wheels.submodule_search_locations) or ():
        if (path := Path(folder, "cu13", name)).exists():
            return path
    raise BuildError(f"{sys.executable} has no {name}: pip install '{package}'")


def built() -> Path:
    """The folder of an up-to-date build. Of several processes, one builds and the rest wait."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        raise BuildError("it runs on x86-64 Linux only")
    if not importlib.util.find_spec("jax_cuda13_plugin"):
        raise BuildError(f"{sys.executable} has no CUDA plugin: pip install 'hlosum[cuda-compile]'")
    toolkit = find_in_toolkit("bin/ptxas", "hlosum[cuda-compile]").parent.parent
    folder = _cache() / _fingerprint(toolkit)
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with folder.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not folder.exists():
                print(f"standin: building into {folder}", file=sys.stderr)
                partial = folder.with_suffix(".partial")
                shutil.rmtree(partial, ignore_errors=True)
                _build(partial, toolkit)
                partial.rename(folder)
    return folder


def _cache() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "hlosum-standin")
    return Path(os.environ.get("STANDIN_CACHE") or default).resolve()


def _fingerprint(toolkit: Path) -> str:
    # Kernels are compiled with -march=native, and a home folder may serve several machines.
    features = re.findall(r"(?m)^flags.*", Path("/proc/cpuinfo").read_text())[:1]
    digest = hashlib.sha256(f"{toolkit} {features}".encode())
    patterns = ("build.py", "ptxas.sh", "driver/*", "ptx2c/*", "startup/*")
    sources = sorted(path for each in patterns for path in SOURCE.glob(each) if path.is_file())
    for path in [*sources, find_in_toolkit("include/cuda.h", "nvidia-cuda-runtime")]:
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def _build(folder: Path, toolkit: Path) -> None:
    for name in ("lib", "cuda/bin", "kernels"):
        (folder / name).mkdir(parents=True)
    for name in ("ptx2c", "startup"):
        (folder / name).mkdir()
        for path in filter(Path.is_file, (SOURCE / name).iterdir()):
            shutil.copyfile(path, folder / name / path.name)
    for name in ("ptxas", "nvlink"):
        shutil.copyfile(SOURCE / "ptxas.sh", folder / "cuda/bin" / name).chmod(0o755)
    (folder / "cuda/real").symlink_to(toolkit / "bin")
    (folder / "cuda/nvvm").symlink_to(toolkit / "nvvm")
    _build_libraries(folder / "lib", f"-I{toolkit / 'include'}")


def _build_libraries(folder: Path, include: str) -> None:
    stubs, driver = folder / "stubs.o", folder / DRIVER
    _compile("gcc", "-fPIC", "-c", "-o", stubs, "-xc", "-", text=_stubs(include))
    # As one translation unit, the headers are parsed once.
    unit = "".join(f'#include "{path}"\n' for path in sorted(SOURCE.glob("driver/*.cc")))
    options = ["-std=c++17", "-O1", "-Wall", "-fPIC", "-shared", include]
    linking = [f"-Wl,-Bsymbolic,-soname,{DRIVER}", "-o", driver, stubs, "-ldl", "-pthread"]
    _compile("g++", *options, "-xc++", "-", "-xnone", *linking, text=unit)
    stubs.unlink()
    # An alias is an empty library that depends on the driver, where dlsym goes on looking.
    for name in ALIASES:
        linking = [f"-Wl,--no-as-needed,-soname,{name},-rpath,$ORIGIN", "-o", folder / name]
        _compile("gcc", "-shared", *linking, driver)


def _stubs(include: str) -> str:
    """A weak definition, which reports itself, of each function in the installed headers."""
    headers = "#include <cuda.h>\n#include <cuda_runtime_api.h>\n"
    declarations = _compile("gcc", "-E", include, "-xc", "-", text=headers)
    names = sorted(set(re.findall(r"\b(?:CUresult|cudaError_t)\s+(cu\w+)\s*\(", declarations)))
    return "int standin_missing(const char *);\n" + "".join(
        f'__attribute__((weak)) int {name}(void) {{ return standin_missing("{name}"); }}\n'
        for name in names
    )


def _compile(compiler: str, *arguments: object, text: str = "") -> str:
    if not shutil.which(compiler):
        raise BuildError(f"there is no {compiler} on PATH: install GCC 12 or later")
    command = [compiler, *map(str, arguments)]
    done = subprocess.run(command, input=text, stdout=subprocess.PIPE, text=True)
    if done.returncode:
        raise BuildError(f"this failed: {shutil.which(compiler)} {' '.join(command[1:])}")
    return done.stdout
