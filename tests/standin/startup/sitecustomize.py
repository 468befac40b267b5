"""Shows the stand-in to JAX in each Python that has this folder on PYTHONPATH."""

import importlib.machinery
import importlib.util
import os
import sys
from types import ModuleType
from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))


class StandinFinder:
    """Steps in before jaxlib loads, and after the module that looks for /dev/nvidia*."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name == "jaxlib":
            _load_libraries()
        if name != "jax._src.hardware_utils":
            return None
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path)
        load = spec.loader.exec_module

        def load_and_patch(module: ModuleType) -> None:
            load(module)
            vars(module)["has_visible_nvidia_gpu"] = lambda: True

        spec.loader.exec_module = load_and_patch
        return spec


def _load_libraries() -> None:
    """The plugin prefers NVIDIA's wheels to LD_LIBRARY_PATH, but not to what is loaded already."""
    import ctypes

    folder = os.path.join(os.path.dirname(_HERE), "lib")
    for name in sorted(os.listdir(folder)):
        ctypes.CDLL(os.path.join(folder, name))


def _run_the_one_that_this_hides() -> None:
    # Only later folders: an earlier one, such as that of `hlosum record`, has already run.
    folders = [os.path.abspath(folder) for folder in sys.path]
    later = [folder for folder in folders[folders.index(_HERE) :] if folder != _HERE]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", later)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


# The one that this hides may hand control back here.
if not any(type(finder).__name__ == StandinFinder.__name__ for finder in sys.meta_path):
    sys.meta_path.insert(0, StandinFinder())
    _run_the_one_that_this_hides()
