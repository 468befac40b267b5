"""What each command costs on a recording ten times as long: python -m benchmarks.growth [STEPS]

It exits with 1 if `show --limit 10` grows by more than a quarter, or any command faster than the
recording. Times are CPU times, with Python's start.
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile

JOB = """
import sys, jax, jax.numpy as jnp, hlosum
steps = int(sys.argv[1])
step = jax.jit(lambda w, i: ([jnp.tanh(x @ x) + i / 1e5 for x in w], i + 1))
def train(state, count):
    for _ in range(count):
        state = step(*state)
    return state
first = [jnp.eye(4)] * 4, jnp.int32(0)
half = train(first, steps // 2)
for name, state, count in ("a", first, steps), ("b", first, steps), ("resumed", half, steps // 2):
    with hlosum.record(name):
        train(state, count)
"""
FLAT = ("show a --limit 10", "show killed --limit 10")
LINEAR = (
    *("show a --limit 10 --json", "show a --limit 10 --sort max", "show a --limit 0", "nan a"),
    *("diff a b", "diff a resumed", "check a", "export a -o a.csv", "export a -o a.html"),
    "export a -o a.pftrace --format perfetto",
)


def cost(command: str, folder: str) -> tuple[float, float]:
    """Seconds, and the peak in MB."""
    arguments = [sys.executable, "-m", "hlosum", *command.split()]
    child = subprocess.Popen(arguments, cwd=folder, stdout=subprocess.DEVNULL)
    _, status, used = os.wait4(child.pid, 0)
    child.returncode = os.waitstatus_to_exitcode(status)
    if child.returncode not in (0, 3):
        raise SystemExit(f"hlosum {command} ended with {child.returncode}")
    return used.ru_utime + used.ru_stime, used.ru_maxrss / 1024


def record(steps: int, folder: str) -> None:
    subprocess.run([sys.executable, "-c", JOB, str(steps)], cwd=folder, check=True)
    subprocess.run(["cp", "-r", "a", "killed"], cwd=folder, check=True)
    os.truncate(path := f"{folder}/killed/process-0.hsum", os.path.getsize(path) - 5000)


def main() -> None:
    steps, within = int(sys.argv[1]) if sys.argv[1:] else 2000, True
    with tempfile.TemporaryDirectory() as short, tempfile.TemporaryDirectory() as long:
        record(steps, short)
        record(10 * steps, long)
        print(f"| hlosum | {steps:,} steps | {10 * steps:,} steps |\n|---|---|---|")
        for command in (*FLAT, *LINEAR):
            tries = 3 if command in FLAT else 1
            both = [min(cost(command, each) for _ in range(tries)) for each in (short, long)]
            print(f"| `{command}` |", *(f"{s:.2f} s, {mb:.0f} MB |" for s, mb in both), flush=True)
            most = 1.25 if command in FLAT else 10
            within &= all(y <= most * x for x, y in zip(*both, strict=True))
    sys.exit(not within)


if __name__ == "__main__":
    main()
