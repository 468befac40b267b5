"""Starts a recording in each Python under `hlosum record`, which puts this folder on its path.

It waits for the script to import JAX, because scripts set XLA's flags before they do.
"""

import importlib.machinery
import importlib.util
import os
import sys
from typing import Any

_SETTINGS, _FIRST_PID = os.environ.get("HLOSUM_RECORD"), os.getpid()


class _AfterJax:
    """hlosum's modules import JAX too, and must not be caught half-way."""

    def __init__(self) -> None:
        self._depth, self._done = 0, False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if self._done or not (name == "jax" or name.partition(".")[0] == "hlosum"):
            return None
        others = (each for each in sys.meta_path if each is not self and hasattr(each, "find_spec"))
        spec: Any = next(filter(None, (finder.find_spec(name, path) for finder in others)), None)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            load = spec.loader.exec_module

            def load_and_record(module: Any) -> None:
                self._depth += 1
                try:
                    load(module)
                finally:
                    self._depth -= 1
                if not (self._depth or self._done) and "jax" in sys.modules:
                    self._done = True
                    _start()

            spec.loader.exec_module = load_and_record
        return spec


def _start() -> None:
    """A Python that cannot be recorded runs all the same, and leaves a note in the folder."""
    worker = os.getpid() != _FIRST_PID or "--multiprocessing-fork" in getattr(sys, "orig_argv", ())
    try:
        from hlosum.cli.command import start_from_environment

        start_from_environment(str(_SETTINGS), worker=worker)
    except Exception as error:
        import json

        why = " ".join(f"hlosum cannot be loaded in it ({error})".split())
        try:
            os.write(2, f"hlosum: {sys.executable} runs unrecorded: {why}\n".encode())
            folder = json.loads(str(_SETTINGS))["folder"]
            with open(os.path.join(folder, f"process-pid{os.getpid()}.unrecorded"), "w") as note:
                note.write(f"{sys.executable}\n{why}\n")
        except (OSError, ValueError):
            pass


def _run_the_one_that_this_hides() -> None:
    rest = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", rest)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if _SETTINGS:
    sys.meta_path.insert(0, _AfterJax())
_run_the_one_that_this_hides()
