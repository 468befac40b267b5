"""The questions about one model. Plain JAX gives the truth."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

import hlosum
from benchmarks.exam import planting
from benchmarks.exam.marks import Marks, Truth, command
from benchmarks.exam.models import Program
from hlosum.cli.assertions import Assertions

KINDS = (*planting.EDITS, "input", "flip")
_FILTER = {"exclude": "op:broadcast|reshape|transpose|convert|constant|select|compare"}
_ROOM = 10
"""How many times above or below the true error a tolerance is."""


def arrays(results: Any) -> list[np.ndarray]:
    return [np.asarray(x).astype(np.float64) for x in jax.tree.leaves(results)]


def is_finite(results: list[np.ndarray]) -> bool:
    return all(np.isfinite(x).all() for x in results)


def tolerances(a: list[np.ndarray], b: list[np.ndarray]) -> Iterator[tuple[float | None, bool]]:
    """Each `rtol` worth asking with, and whether the results are beyond it."""
    if all(np.array_equal(x, y, equal_nan=True) for x, y in zip(a, b, strict=True)):
        yield 1e-3, False
        return
    yield None, True
    if not is_finite(b):
        yield 1e-2, True
        return
    errors, worst = [], []
    for x, y in zip(a, b, strict=True):
        rms = min(np.sqrt(np.mean(x**2)), np.sqrt(np.mean(y**2)))
        with np.errstate(all="ignore"):
            errors.append(np.linalg.norm(x - y) / max(np.linalg.norm(x), np.linalg.norm(y)))
            worst.append(np.abs(x - y).max() / rms)
    if (tight := np.nanmax(errors) / _ROOM) > 1e-6:
        yield tight, True
    if (loose := max(np.nanmax(worst) * _ROOM, 1e-4)) < 100:
        yield loose, False


class Run:
    """One side, observed in every way."""

    def __init__(
        self, function: Any, args: Any, folder: Path, name: str, first: Any = None
    ) -> None:
        jitted = jax.jit(function)
        self.function, self.args, self.plain = function, args, arrays(jitted(*args))
        self.trace = hlosum.trace(function, plain=True)(*args)[1]
        self.filtered = hlosum.trace(function, **_FILTER)(*args)[1]
        self.file, self.recording = folder / f"{name}.hsum", folder / name
        self.trace.save(self.file)
        with hlosum.record(self.recording):
            for each in (first or args, args):
                jitted(*each)


class Paper:
    def __init__(self, program: Program, marks: Marks) -> None:
        self._program, self._marks = program, marks
        self._scratch = tempfile.TemporaryDirectory()
        self._folder, self._runs = Path(self._scratch.name), 0
        self._good = self._run(planting.rebuilt(program), program[1])

    def _run(self, function: Any, args: Any) -> Run:
        self._runs += 1
        return Run(function, args, self._folder, f"run{self._runs}", self._program[1])

    def healthy(self) -> None:
        good, mark, fine = self._good, self._marks.mark, Truth(False)
        again = self._run(planting.rebuilt(self._program), good.args)
        for rtol in (None, 1e-5):
            self._saved_diffs(again, rtol, fine)
        self._nans(again, fine)
        mark("live compare", hlosum.compare(good.function, *good.args, b=again.function), fine)
        mark("against a trace", hlosum.compare(good.function, *good.args, b=again.file), fine)
        mark("determinism", hlosum.check_determinism(good.function, *good.args, runs=3), fine)
        mark("recorded reruns", command("check", good.recording), fine)
        hlosum.capture(good.function, *good.args, to=(bundle := self._folder / "bundle"))
        mark("replay", command("replay", bundle), fine)
        other = {"xla_backend_optimization_level": 0}
        results = arrays(jax.jit(good.function, compiler_options=other)(*good.args))
        trace = hlosum.trace(good.function, plain=True, compiler_options=other)(*good.args)[1]
        for rtol, beyond in tolerances(good.plain, results):
            if not beyond:
                mark("other options", hlosum.diff(good.trace, trace, rtol=rtol), fine)
                mark(
                    "replay, other options",
                    hlosum.replay(bundle, compiler_options=other, rtol=rtol),
                    fine,
                )

    def faulty(self, kind: str, random: np.random.Generator) -> None:
        if kind == "flip":
            return self._flip(random)
        good, planted = self._good, planting.plant(self._program, kind, random)
        bad = self._run(planted.function, planted.args)
        asked = list(tolerances(good.plain, bad.plain))
        for rtol, beyond in asked:
            self._saved_diffs(bad, rtol, Truth(beyond, planted.line))
        rtol, beyond = asked[random.integers(len(asked))]
        live = hlosum.compare(good.function, *good.args, b=(bad.function, bad.args), rtol=rtol)
        self._marks.mark(f"live compare, rtol {rtol}", live, Truth(beyond, planted.line))
        # Another edit may lead to a NaN, but is not where it is made.
        if kind == "nan" or is_finite(bad.plain):
            self._nans(bad, Truth(not is_finite(bad.plain), planted.line), live=kind == "nan")
        return None

    def _saved_diffs(self, other: Run, rtol: float | None, truth: Truth) -> None:
        good, flags = self._good, ["--rtol", rtol] if rtol else []
        for question, answer in {
            "diff": hlosum.diff(good.trace, other.trace, rtol=rtol),
            "diff of files, reversed": command("diff", other.file, good.file, *flags),
            "filtered diff": hlosum.diff(good.filtered, other.filtered, rtol=rtol),
            "one side filtered": hlosum.diff(good.filtered, other.trace, rtol=rtol),
            "diff of recordings": command("diff", good.recording, other.recording, *flags),
        }.items():
            self._marks.mark(f"{question}, rtol {rtol}", answer, truth)

    def _nans(self, run: Run, truth: Truth, *, live: bool = True) -> None:
        mark = self._marks.mark
        mark("nan of a file", command("nan", run.file), truth)
        mark("nan, filtered", hlosum.find_nan(run.filtered), truth)
        mark("nan of a recording", hlosum.find_nan(run.recording), truth)
        if live:
            try:
                report = Assertions(None, "", "").finite(run.function, *run.args)
            except AssertionError:
                report = hlosum.find_nan(run.function, *run.args)
            mark("live nan, by the pytest assertion", report, truth)

    def _flip(self, random: np.random.Generator) -> None:
        """The fault is hlosum's own to plant, and the results that it leads to give the truth."""
        good, level = self._good, str(random.choice(["op", "kernel"]))
        results, clean = hlosum.trace(good.function, level=level)(*good.args)
        records = [
            r for r in clean.records
            if "float" in r.dtype and r.op != "argument" and r.file and np.prod(r.shape)
            and "while" not in r.op
        ]  # fmt: skip
        for _ in range(3):
            record = records[random.integers(len(records))]
            bits = 16 if record.dtype == "bfloat16" else 32
            flip = tuple(random.integers([np.prod(record.shape, dtype=int), bits]).tolist())
            fault = hlosum.Fault(record.site, record.iteration, record.device, *flip)
            try:
                spoilt, trace = hlosum.trace(good.function, level=level, fault=fault)(*good.args)
            except hlosum.InputError:  # only a window of this kernel's buffer is on record
                continue
            trace.save(file := self._folder / "flip.hsum")
            clean.save(self._folder / "clean.hsum")
            asked = dict([(None, True), *tolerances(arrays(results), arrays(spoilt))])
            for rtol, beyond in asked.items():
                truth, flags = (
                    Truth(beyond, (record.file, record.line), flip),
                    ["--rtol", rtol] if rtol else [],
                )
                self._marks.mark(
                    f"{level} {fault}, rtol {rtol}", hlosum.diff(clean, trace, rtol=rtol), truth
                )
                answer = command("diff", file, self._folder / "clean.hsum", *flags)
                self._marks.mark(f"{level} {fault}, files reversed, rtol {rtol}", answer, truth)
