"""Compiling and running a module under other options, in a process that XLA is free to abort.

Run as a program, this file is that process: it reads pickles on its input, and answers each.
"""

from __future__ import annotations

import os
import pickle
import resource
import signal
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import jax

from hlosum.dialects import compat, effects
from hlosum.dialects.loading import entry
from hlosum.dialects.loading.read import read
from hlosum.dialects.mlir import module as mlir
from hlosum.errors import CompileError, HlosumError, one_line
from hlosum.running.copies import Copy
from hlosum.running.modules import Runner
from hlosum.running.program import compile_plain
from hlosum.running.subjects import Arrays, Subject

_PATIENCE, _SLOWER = 60, 30
"""A trial is given up after so many seconds, plus so many times the first one's."""


class _Job(NamedTuple):
    module: bytes
    inputs: Arrays | None
    """None if it calls Python, and so can only be compiled there."""
    platform: str
    devices: list[int]


class Trials:
    """Use it in a `with` block, which ends the process."""

    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._child: subprocess.Popen[bytes] | None = None
        self._seconds: int | None = None
        self.count = self.failed = 0

    def __enter__(self) -> Trials:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    def _start(self) -> subprocess.Popen[bytes]:
        devices, (module, inputs) = (
            compat.devices_of(self._subject.lowering),
            self._subject.module(),
        )
        platform = self._subject.platform
        settings = {
            "PYTHONPATH": os.pathsep.join(each or os.getcwd() for each in sys.path),
            "JAX_ENABLE_COMPILATION_CACHE": "false",
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        }
        if platform == "cpu":
            settings |= {
                "JAX_PLATFORMS": "cpu",
                "JAX_NUM_CPU_DEVICES": str(jax.device_count("cpu")),
            }
        child = subprocess.Popen(
            [sys.executable, "-m", __name__], env=os.environ | settings,
            stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL,
        )  # fmt: skip
        runnable = not effects.callbacks_of(self._subject.lowering)
        job = _Job(
            mlir.bytecode(module), inputs if runnable else None, platform, [d.id for d in devices]
        )
        with suppress(OSError):  # it is seen to be gone when it does not answer
            _send(tuple(job), child.stdin)
        return child

    def _stop(self) -> None:
        if child := self._child:
            self._child = None
            child.kill()
            with suppress(OSError):
                child.communicate()

    def results(self, options: Mapping[str, Any]) -> Arrays:
        """Raises `CompileError` if XLA refuses the options, aborts or hangs."""
        self.count += 1
        start, child = time.monotonic(), self._child or self._start()
        self._child = child
        try:
            _send((dict(options), self._seconds or 0), child.stdin)
            answer = pickle.load(child.stdout)  # type: ignore[arg-type]
        except (EOFError, OSError, pickle.UnpicklingError):
            self._stop()
            answer = f"its process ended with status {child.returncode}"
        if isinstance(answer, str):
            self.failed += 1
            raise CompileError(answer)
        self._seconds = self._seconds or _PATIENCE + int(_SLOWER * (time.monotonic() - start))
        if answer is not None:
            return answer
        return self.here(options)

    def here(self, options: Mapping[str, Any]) -> Arrays:
        """In this process, for options that are known to be safe."""
        return Copy(self._subject, self._subject.lowering.stablehlo(), options).results()


def _send(message: object, pipe: Any) -> None:
    pickle.dump(message, pipe, pickle.HIGHEST_PROTOCOL)
    pipe.flush()


def _answer(job: _Job, options: Mapping[str, Any]) -> Arrays | None:
    module = read(job.module)
    by_id = {device.id: device for device in jax.devices(job.platform)}
    devices = [by_id[number] for number in job.devices]
    if job.inputs is not None:
        return Runner(module, job.inputs, devices=devices).plain(options)
    kind = mlir.signature(mlir.entry(module))
    compat.load_lapack()
    avals = entry.avals(kind.inputs), entry.avals(kind.results)
    compile_plain(compat.lowering_of_module(module, "trial", *avals, devices), options)
    return None


def _serve() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    job = _Job(*pickle.load(sys.stdin.buffer))
    with suppress(EOFError):
        while True:
            options, seconds = pickle.load(sys.stdin.buffer)
            signal.alarm(seconds)
            try:
                answer: object = _answer(job, options)
            except (HlosumError, RuntimeError, ValueError) as error:
                answer = one_line(error, 200)
            signal.alarm(0)
            _send(answer, answers)


if __name__ == "__main__":
    _serve()
