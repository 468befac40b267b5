"""What two saved traces can tell: verdicts under a tolerance, and single flipped bits.

    python -m benchmarks.estimates [--pairs 2000]

The records come from the device's own kernel, and the truth from the arrays.
"""

import argparse
import sys
from collections import Counter

import jax.numpy as jnp
import numpy as np

import hlosum
from benchmarks import changes, timing


def verdicts(pairs: int, random: np.random.Generator) -> int:
    traced, wrong = hlosum.trace(jnp.negative), 0
    timing.table("Change", "Verdicts", "Wrong", "Inconclusive", "Estimate within 2 times")
    for change in changes.CHANGES:
        tally = Counter[str]()
        for _ in range(pairs):
            a, b, error = changes.pair(change, random)
            ours, theirs = traced(a)[1], traced(b)[1]
            for rtol, right in ((error / 10, "different"), (error * 10, "same")):
                report = hlosum.diff(ours, theirs, rtol=rtol)
                tally["right" if report.verdict == right else report.verdict] += 1
            tally["near"] += 0.5 <= report.first_difference.error / error <= 2
        wrong += (own := tally["same"] + tally["different"])
        counts = map(str, (2 * pairs, own, tally["inconclusive"]))
        timing.row(change, *counts, f"{tally['near'] / pairs:.1%}")
    return wrong


def flips(count: int, random: np.random.Generator) -> int:
    traced, wrong = hlosum.trace(lambda x: x), 0
    timing.table("Value", "Flips", "Decoded", "Given wrongly")
    for name, size in (
        ("float32", 2**20),
        ("float32", 999),
        ("bfloat16", 2**16),
        ("float16", 999),
        ("int8", 2**16),
    ):
        x, tally = (
            (random.normal(size=size) * (30 if name == "int8" else 1)).astype(name),
            Counter[str](),
        )
        clean = traced(x)[1]
        for _ in range(count):
            flip = tuple(random.integers([size, 8 * x.itemsize]).tolist())
            cause = hlosum.diff(clean, traced(changes.flipped(x, *flip))[1]).causes[0]
            tally["none" if cause.bit is None else str((cause.element, cause.bit) == flip)] += 1
        wrong += tally["False"]
        timing.row(
            f"{name}[{size}]", str(count), f"{tally['True'] / count:.1%}", str(tally["False"])
        )
    return wrong


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=2000, help="for each kind of change")
    pairs, random = parser.parse_args().pairs, np.random.default_rng(0)
    misjudged = verdicts(pairs, random) / (2 * pairs * len(changes.CHANGES))
    return int(flips(pairs // 2, random) > 0 or misjudged > 1e-4)


if __name__ == "__main__":
    sys.exit(main())
