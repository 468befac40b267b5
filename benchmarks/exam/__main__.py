"""Sit the exam: python -m benchmarks.exam [--rounds 2] [--seed 0] [MODEL ...]

Each round plants one fault of each kind in each model, in float32 and in bfloat16.
"""

import argparse
import itertools
import os
import sys

os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")

import jax.numpy as jnp
import numpy as np

from benchmarks.exam import jobs, ports
from benchmarks.exam.marks import Marks
from benchmarks.exam.models import MODELS, PUBLISHED
from benchmarks.exam.questions import KINDS, Paper

everything = MODELS | PUBLISHED
parser = argparse.ArgumentParser(prog="python -m benchmarks.exam", description=__doc__)
parser.add_argument(
    "models", nargs="*", metavar="MODEL", help=", ".join([*everything, *jobs.JOBS, "ports"])
)
parser.add_argument("--rounds", type=int, default=1)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--kinds", nargs="*", default=["none", *KINDS], choices=["none", *KINDS])
parser.add_argument("--dtypes", nargs="*", default=["float32", "bfloat16"])
given, marks = parser.parse_args(), Marks()
for name, dtype in itertools.product(given.models or [*MODELS, *jobs.JOBS], given.dtypes):
    marks.case = f"{name} in {dtype}"
    if name == "ports":  # on the published weights, which are float32
        for pair in ports.PAIRS.values() if dtype == "float32" else ():
            ports.sit(marks, pair(tiny=False))
        continue
    if name in jobs.JOBS:
        jobs.JOBS[name](marks, jnp.dtype(dtype))
        continue
    paper = Paper(everything[name](jnp.dtype(dtype)), marks)
    for number, kind in itertools.product(range(given.rounds), given.kinds):
        marks.case = f"{name} in {dtype}, {kind} {number}"
        if kind != "none":
            paper.faulty(kind, np.random.default_rng([given.seed, *marks.case.encode()]))
        elif not number:
            paper.healthy()
    print(f"after {name} in {dtype}: {dict(marks.counts)}", flush=True)
print(dict(marks.counts))
sys.exit(not marks.passes())
