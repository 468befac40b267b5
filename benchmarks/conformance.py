"""Run StableHLO's own test programs instrumented: python -m benchmarks.conformance FOLDER

FOLDER is `stablehlo/testdata` of openxla/stablehlo, or part of it. Each program's constants become
arguments, so that XLA cannot fold it away, and what it would check becomes results. A program
passes if it meets its expectations wherever the plain run does, and if the record of every result
is `hlosum.checksum` of that result.
"""

from __future__ import annotations

import argparse
import itertools
import multiprocessing
import random
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend.mlir import ir
from rich.progress import track

import hlosum
from hlosum.dialects.loading.read import read
from hlosum.dialects.mlir import builder
from hlosum.dialects.mlir import module as mlir
from hlosum.errors import one_line
from hlosum.formats import dtypes
from hlosum.formats.options import LEVELS, Options
from hlosum.running.modules import Runner

_PLAIN_DIES = "XLA cannot run it plain here: the process died"


def value_of(constant: ir.Operation) -> Any:
    """A constant's elements. MLIR hands over only NumPy's own real types, so XLA reads the rest."""
    kind = constant.result.type
    shape, dtype = builder.describe(kind) or ((), dtypes.ALL[0])
    if dtype.numpy.isbuiltin == 1 and dtype.parts == 1:
        attribute = constant.attributes["value"]
        if not attribute.is_splat:
            return np.array(attribute).astype(dtype.numpy).reshape(shape)
    definition = str(constant).partition(" = ")[2]
    text = f"func.func @main() -> {kind} {{ %0 = {definition}\n return %0 : {kind} }}"
    return Runner(read(text), []).plain()[0]


def lifted(path: Path) -> tuple[ir.Module, list[Any], list[tuple[str, dict[str, Any]]]]:
    """The program, its inputs, and its checks. Results 2i and 2i+1 are check i's operands."""
    module = read(path)
    mlir.run_passes(module, "inline{default-pipeline=},symbol-dce")
    main = mlir.entry(module)
    block, inputs, checks, results = mlir.body(main), [], [], []
    with module.context, main.location:
        for op in mlir.operations(block):
            if op.name == "stablehlo.constant" and not _must_stay_constant(op):
                inputs.append(value_of(op))
                op.result.replace_all_uses_with(block.add_argument(op.result.type, op.location))
                op.erase()
        for op in mlir.operations(block):
            if mlir.call_target(op).startswith("check."):
                limits = {k: v.value for k, v in mlir.attributes(op).items() if "_ulp_" in k}
                checks.append((mlir.call_target(op), limits))
                results += op.operands
                op.erase()
        end = mlir.terminator(block)
        mlir.set_operands(end, [*results, *end.operands])
        for name in {"arg_attrs", "res_attrs"} & set(mlir.attributes(main)):
            del main.attributes[name]
        mlir.retype(main)
    return module, inputs, checks


def _must_stay_constant(op: ir.Operation) -> bool:
    """XLA wants to see the starting value of a window's reduction."""
    users = {use.owner.operation.name for use in op.result.uses}
    return not op.result.type.shape and "stablehlo.reduce_window" in users


def meets(check: str, limits: dict[str, Any], got: Any, wanted: Any) -> bool:
    if got.dtype.kind == "c":
        return all(meets(check, limits, part(got), part(wanted)) for part in (np.real, np.imag))
    dtype = dtypes.of(got.dtype)
    if not dtype.is_float:
        return bool((got == wanted).all())
    a, b = got.astype(np.float64), wanted.astype(np.float64)
    same = (a == b) | (np.isnan(a) & np.isnan(b))
    if check == "check.expect_almost_eq":
        same |= np.abs(a - b) <= 1e-3
    elif check == "check.expect_close":
        codes = (x.view(f"u{x.itemsize}") & (dtype.mask ^ dtype.sign) for x in (got, wanted))
        steps = [
            np.where(x < 0, -1, 1) * c.astype(np.int64) for x, c in zip((a, b), codes, strict=True)
        ]
        near = np.abs(steps[0] - steps[1]) <= limits.get("max_ulp_difference", 3)
        same |= near & np.isfinite(a) & np.isfinite(b)
    return bool(same.all())


@np.errstate(all="ignore")
def outcome(path: Path, levels: Sequence[str], portable: bool) -> str:
    """The first failure at any of the levels, or else how it passed."""
    try:
        module, inputs, checks = lifted(path)
        runner = Runner(module, inputs)
        plain = runner.plain()
    except (hlosum.HlosumError, jax.errors.JaxRuntimeError) as error:
        return f"XLA cannot run it plain here: {one_line(error, 120)}"
    result = "passed"
    for level in levels:
        try:
            result = _observed(runner, plain, checks, level, portable)
        except (hlosum.HlosumError, jax.errors.JaxRuntimeError) as error:
            result = f"FAILED: {one_line(error, 200)}"
        if result.startswith("FAILED"):
            return f"{result} ({level} level)"
    return result


def _observed(
    runner: Runner, plain: list[Any], checks: list[Any], level: str, portable: bool
) -> str:
    outputs, trace = runner.traced(Options(level=level), portable=portable)
    logged = {record.site: record.checksum for record in trace.records}
    for site, output in zip(trace.tables[0].results, outputs, strict=True):
        if logged.get(site) != hlosum.checksum(output):
            return "FAILED: a result's record is not its checksum"
    met = [
        [meets(*check, *values[2 * i : 2 * i + 2]) for i, check in enumerate(checks)]
        for values in (plain, outputs)
    ]
    if any(before and not after for before, after in zip(*met, strict=True)):
        return "FAILED: only the plain run meets the expectation"
    if level == "kernel" and list(map(hlosum.checksum, plain)) != list(
        map(hlosum.checksum, outputs)
    ):
        return "FAILED: the bits changed"
    return "passed" if all(met[0]) else "passed; the plain run misses the expectation too"


def outcomes(paths: Sequence[Path], levels: Sequence[str], portable: bool) -> Iterator[str]:
    """A failure may leave XLA in a bad state, so the next program gets a fresh process."""
    left = iter(paths)
    for first in left:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
            for path in itertools.chain([first], left):
                try:
                    result = worker.submit(outcome, path, levels, portable).result()
                except BrokenProcessPool:
                    alone = next(outcomes([path], (), portable)) if levels else _PLAIN_DIES
                    result = "FAILED: the process died" if alone == "passed" else alone
                yield result
                if not result.startswith("passed"):
                    break


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--level", action="append", choices=LEVELS, help="default: both")
    parser.add_argument("--portable", action="store_true", help="at op level")
    parser.add_argument("--sample", type=int, metavar="N", help="only N of the programs")
    parser.add_argument("--seed", type=int, default=0, help="which picks them")
    given = parser.parse_args()
    levels = given.level or (["op"] if given.portable else LEVELS)
    counts: Counter[str] = Counter()
    paths = sorted(given.folder.glob("*.mlir"))
    if given.sample is not None:
        paths = sorted(random.Random(given.seed).sample(paths, min(given.sample, len(paths))))
    each = zip(paths, outcomes(paths, levels, given.portable), strict=True)
    for path, result in track(each, "Running", len(paths), disable=not sys.stdout.isatty()):
        counts[result.partition(":")[0]] += 1
        if result != "passed":
            print(f"{path.name}: {result}", flush=True)
    print(
        f"{len(paths)} programs",
        *(f"{n:5} {result}" for result, n in counts.most_common()),
        sep="\n",
    )
    return int(not paths or any(result.startswith("FAILED") for result in counts))


if __name__ == "__main__":
    sys.exit(main())
