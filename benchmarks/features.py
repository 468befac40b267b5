"""What each feature costs a user, by each way in: python -m benchmarks.features [--only REGEX]

Each figure is the CPU time of a fresh process, with its imports and compilations. The program is
the mixture of experts, on which nothing was tuned: small, with large arrays, and with ten times the
layers. A peer is what one would do without hlosum, and names no line unless it says so.
"""

from __future__ import annotations

import argparse
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from benchmarks import timing

SIZES = {"small": ("small", 2), "large arrays": ("large", 2), "10 times the layers": ("small", 20)}
_START = """
import jax, numpy as np, hlosum
from benchmarks.workloads import experts
f, args = experts({size!r}, layers={layers})
bad = args[0], np.array(args[1]), args[2]
bad[1][0, 0] = np.inf
"""
_DEBUG_NANS = """
jax.config.update("jax_debug_nans", True)
try: jax.block_until_ready(jax.jit(f)(*bad))
except FloatingPointError: pass
"""
_RERUNS = "g = jax.jit(f); [jax.device_get(g(*args)) for _ in range(20)]"
_WIDE = """
jax.device_get(jax.jit(f)(*args)); jax.config.update("jax_enable_x64", True)
wide = jax.tree.map(lambda x: np.asarray(x, "f8"), args[:2])
jax.device_get(jax.jit(f)(*wide, args[2]))
"""
_EAGER = "jax.device_get((jax.jit(f)(*args), f(*args)))"


class Feature(NamedTuple):
    python: str = ""
    command: str = ""
    pytest: str = ""
    peer: str = ""


FEATURES = {
    "plain jit": Feature("jax.block_until_ready(jax.jit(f)(*args))"),
    "trace": Feature(
        "hlosum.trace(f)(*args)[1].save('p.hsum')", "run m.mlir --inputs good.npz -o a.hsum"
    ),
    "find a NaN": Feature(
        "assert hlosum.find_nan(f, *bad).first", "nan m.mlir --inputs bad.npz",
        "finite(f, *args)", _DEBUG_NANS,
    ),
    "determinism": Feature(
        "hlosum.check_determinism(f, *args)", "check m.mlir --inputs good.npz",
        "deterministic(f, *args)", _RERUNS,
    ),
    "compare with eager": Feature("hlosum.compare(f, *args, rtol=1e-3)", peer=_EAGER),
    "audit": Feature(
        "hlosum.audit(f, *args)", "audit m.mlir --inputs good.npz", "accurate(f, *args)", _WIDE
    ),
    "capture": Feature(
        "hlosum.capture(f, *args, to='p.hbundle')", "capture m.mlir --inputs good.npz -o a.hbundle"
    ),
    "replay, or a golden trace": Feature(
        "hlosum.replay('a.hbundle')", "replay a.hbundle", "matches_golden(f, *args)"
    ),
    "show": Feature(command="show a.hsum"),
    "diff": Feature(command="diff a.hsum a.hsum"),
    "export a page": Feature(command="export a.hsum --against a.hsum -o a.html"),
}  # fmt: skip


def seconds(folder: str, *arguments: str) -> float:
    root = str(Path(__file__).parent.parent)
    child = subprocess.Popen(
        [sys.executable, *arguments], cwd=folder, env=os.environ | {"PYTHONPATH": root},
        stdout=subprocess.DEVNULL,
    )  # fmt: skip
    _, status, used = os.wait4(child.pid, 0)
    child.returncode = os.waitstatus_to_exitcode(status)
    if child.returncode != ("bad.npz" in arguments):
        raise SystemExit(f"{arguments} ended with {child.returncode}")
    return used.ru_utime + used.ru_stime


def prepare(folder: Path, size: str, layers: int) -> str:
    """Returns the Python that makes the program."""
    start, names = _START.format(size=size, layers=layers), dict[str, object]()
    exec(start, names)
    text = jax.jit(names["f"]).lower(*names["args"]).as_text(debug_info=True)
    (folder / "m.mlir").write_text(text)
    for name, arguments in ("good", names["args"]), ("bad", names["bad"]):
        np.savez(folder / f"{name}.npz", *jax.tree.leaves(arguments))
    return start


def costs(feature: Feature, folder: str, start: str) -> list[str]:
    found = dict.fromkeys(Feature._fields, 0.0)
    if feature.command:
        found["command"] = seconds(folder, "-m", "hlosum", *feature.command.split())
    for way in ("python", "peer"):
        if code := getattr(feature, way):
            found[way] = seconds(folder, "-c", start + code)
    if feature.pytest:
        test = f"{start}def test_it(hlosum_assert):\n    hlosum_assert.{feature.pytest}\n"
        Path(folder, "test_it.py").write_text(test)
        pytest = "-m", "pytest", "--disable-plugin-autoload", "-p", "hlosum.pytest_plugin"
        if "golden" in feature.pytest:
            seconds(folder, *pytest, "--hlosum-update")
        found["pytest"] = seconds(folder, *pytest)
    return [f"{each:.1f}" if each else "" for each in found.values()]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.features", description=__doc__)
    parser.add_argument("--only", default="", metavar="REGEX", help="sizes whose title matches")
    only = parser.parse_args().only
    for title, (size, layers) in SIZES.items():
        if re.search(only, title):
            timing.table(f"{title.capitalize()}, s", "Python", "command", "pytest", "peer")
            with tempfile.TemporaryDirectory() as folder:
                start = prepare(Path(folder), size, layers)
                for name, feature in FEATURES.items():
                    timing.row(name, *costs(feature, folder, start))


if __name__ == "__main__":
    main()
