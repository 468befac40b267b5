"""How long loading and diffing two traces takes.

    python -m benchmarks.diffing [--records 1000000]

The traces are made up: a chain of ops, either all different sites or ten sites in a long loop.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

import hlosum
from hlosum.formats import limits, log, reference
from hlosum.formats.sites import ARGUMENT, Kind, Origin, Site, SiteTable
from hlosum.traces.part import Part

_BODY = 10


def _op(i: int, operand: int, **fields: int) -> Site:
    origin = Origin("stablehlo.add", f"layer{i // 100}/add", "model.py", i % 500 + 1)
    return Site(Kind.VALUE, origin, (64,), "float32", (operand, 0), **fields)


def program(records: int, *, looped: bool) -> tuple[SiteTable, np.ndarray]:
    """A table, and the site of each row."""
    sites = [Site(Kind.VALUE, Origin(ARGUMENT, "x"), (64,), "float32")]
    if looped:
        loop = Origin("stablehlo.while")
        sites += [Site(Kind.ENTER, loop), Site(Kind.NEXT, loop, loop=1)]
        sites += [Site(Kind.CARRY, loop, (64,), "float32", (0, 3 + _BODY), 1)]
        sites += [_op(i, 3 + i, loop=1) for i in range(_BODY)]
        sites += [Site(Kind.EXIT, loop, (64,), "float32", (3,))]
        trips = np.tile([*range(4, 4 + _BODY), 2], records // _BODY)
        rows = np.concatenate([[0, 1], trips, [len(sites) - 1]])
    else:
        sites += [_op(i, i) for i in range(records - 1)]
        rows = np.arange(records)
    return SiteTable("f", "op", tuple(sites), (len(sites) - 1,), len(rows), True, "same"), rows


def save(path: Path, table: SiteTable, rows: np.ndarray, *, differing: bool) -> None:
    words = np.zeros((log.HEAD + len(rows), log.CURRENT.words), np.uint32)
    words[log.HEAD :] = reference.measure(np.ones(64, np.float32))
    words[0, log.CURSOR], words[log.HEAD :, log.TAG] = len(rows), rows + 1
    words[log.HEAD :, log.CHECKSUM] = np.arange(len(rows))
    words[log.HEAD :, log.SKETCH :] = np.float32(1).view(np.uint32)
    words[log.HEAD + 1 :, [log.CHECKSUM, log.SKETCH]] += np.uint32(differing)
    hlosum.Trace([Part(table, partial(np.asarray, words))], {}).save(path)


def seconds(*arguments: object) -> float:
    """The best of three fresh processes."""
    times = []
    for _ in range(3):
        start = time.perf_counter()
        ran = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True)
        times.append(time.perf_counter() - start)
        if ran.returncode > 1:
            raise SystemExit(ran.stderr.decode())
    return min(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=1_000_000)
    records = parser.parse_args().records
    print(f"{'import jax':52}{seconds('-c', 'import jax'):6.2f} s")
    with tempfile.TemporaryDirectory() as folder:
        a, b = Path(folder, "a.hsum"), Path(folder, "b.hsum")
        for size, looped in ((100, False), (records, True), (min(records, limits.SITES), False)):
            table, rows = program(size, looped=looped)
            save(a, table, rows, differing=False)
            for differing in (False, True):
                save(b, table, rows, differing=differing)
                shape = "in a loop" if looped else "of as many sites"
                name = f"{size:,} records {shape}, {'differing' if differing else 'equal'}"
                print(f"{name:52}{seconds('-m', 'hlosum', 'diff', a, b):6.2f} s", flush=True)


if __name__ == "__main__":
    main()
