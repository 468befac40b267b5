"""Measure the targets, on JAX's default device: python -m benchmarks [SECTION ...]"""

import argparse
import ctypes
import importlib.util
import os
import platform
import subprocess
import sys
import time

import jax

from benchmarks import compiled, host, kernels, steps, targets, watching
from tests.standin import settings as standin


def estimates(only: str, budget: float) -> None:
    """It has a command of its own, with more options."""
    print(flush=True)
    subprocess.run([sys.executable, "-m", "benchmarks.estimates"], check=True)


SECTIONS = {
    "kernel": kernels.bandwidth,
    "steps": steps.step_times,
    "small": steps.small_step_times,
    "compile": steps.compile_costs,
    "xla": steps.against_xla,
    "sass": compiled.kernels,
    "launches": compiled.programs,
    "estimates": estimates,
    "calling": host.calling,
    "record": host.recording,
    "rewrite": host.rewriting,
    "start": host.starting,
    "watch": watching.cost,
    "endurance": watching.endurance,
    "spike": watching.spikes,
}
GROUPS = {
    "timings": ["kernel", "steps", "small", "compile", "xla"],
    "counts": ["sass", "launches", "estimates"],
    "host": ["calling", "record", "rewrite", "start"],
    "training": ["watch", "endurance", "spike"],
}

parser = argparse.ArgumentParser(
    prog="python -m benchmarks",
    description=__doc__,
    epilog=" ".join(f"{group}: {', '.join(names)}." for group, names in GROUPS.items()),
)
parser.add_argument(
    "sections", nargs="*", metavar="SECTION", help="or a group of them; default: timings counts"
)
parser.add_argument("--only", default="", metavar="REGEX", help="rows whose title matches")
parser.add_argument("--seconds", type=float, default=3, help="to spend timing each row")
given = parser.parse_args()
wanted = given.sections or ["timings", "counts"]
if unknown := set(wanted) - {*SECTIONS, *GROUPS}:
    parser.error(f"unknown section {unknown.pop()}: choose from {', '.join(GROUPS | SECTIONS)}")

# glibc would unmap a step's large buffers, and the next step's page faults would drown the ratios.
for parameter, value in ((-8, 1), (-4, 0), (-1, 2**31 - 1)):  # one arena, no mmap, no trimming
    ctypes.CDLL(None).mallopt(parameter, value)
device = "the stand-in, whose times mean nothing" if standin.is_active() else None
print(
    f"jax {jax.__version__}, Python {platform.python_version()},",
    f"{device or jax.devices()[0].device_kind}, {os.cpu_count()} cores",
)
for name in (each for word in wanted for each in GROUPS.get(word, [word])):
    if name in ("sass", "launches") and not importlib.util.find_spec("jax_cuda13_plugin"):
        print(f"\n{name}: skipped, since it needs pip install 'hlosum[dev]'")
        continue
    start = time.monotonic()
    SECTIONS[name](given.only, given.seconds)
    print(f"({name}: {time.monotonic() - start:.0f} s)", file=sys.stderr)
targets.report()
