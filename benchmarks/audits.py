"""Ask `audit` 200 questions, half of them healthy; or time it on GPT-2 with its real weights.

    python -m benchmarks.audits [--only REGEX] [--every N]
    python -m benchmarks.audits --gpt2

A healthy question is a training step in float32, bfloat16 or mixed precision, with no `rtol`. A
faulty one is a loss and its gradients with one faulty layer in the model, and every other one has
no `rtol` either.
"""

import argparse
import itertools
import re
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import hlosum
from benchmarks import audit_faults
from benchmarks.audit_faults import Fault

QUESTIONS, RIGHT, SECONDS, TOKENS = 100, 0.95, 120, 128
QUICK = {"xla_backend_optimization_level": 0}
Question = tuple[str, Callable[[], tuple[bool, hlosum.Report]]]


def healthy() -> Iterator[Question]:
    from benchmarks import audit_models as models

    def ask(*setting: Any) -> tuple[bool, hlosum.Report]:
        step, args = models.training_step(*setting)
        report = hlosum.audit(step, *args)
        return report.verdict == "clean", report

    settings = list(itertools.product(models.MODELS, models.PRECISIONS, models.OPTIMISERS))
    chosen = np.random.default_rng(0).permutation(len(settings))[:QUESTIONS]
    for seed in chosen.tolist():
        yield f"healthy {' '.join(settings[seed])}", partial(ask, *settings[seed], seed // 3)


def faulty() -> Iterator[Question]:
    from benchmarks import audit_models as models

    def ask(fault: Fault, name: str, seed: int, rtol: float | None) -> tuple[bool, hlosum.Report]:
        model = models.MODELS[name]()

        def step(weights: Any, x: jax.Array, labels: jax.Array, fixed: bool = False) -> Any:
            def loss(gain: jax.Array, weights: Any) -> jax.Array:
                features = fault.layer(x * gain, fixed)
                return models.loss(model, jnp.float32, weights, features, labels)

            return jax.value_and_grad(loss, (0, 1))(jnp.ones(models.WIDTH), weights)

        args = model.weights, *models.batch(seed)
        wrong, right = (
            np.concatenate(
                [
                    np.ravel(x)
                    for x in jax.tree.leaves(jax.jit(version, compiler_options=QUICK)(*args)[1])
                ]
            )
            for version in (step, partial(step, fixed=True))
        )
        if np.linalg.norm(wrong - right) <= fault.rtol * np.linalg.norm(right):
            raise ValueError(f"{fault.layer.__name__} does no harm in {name}: make it stronger")
        report = hlosum.audit(step, *args, rtol=rtol)
        first, kinds = report.first, [cause.kind for cause in report.causes[:1]]
        named = first and first.file == audit_faults.__file__ and first.line in fault.lines
        return bool(named) and kinds == [fault.kind], report

    names = itertools.cycle(np.random.default_rng(0).permutation(list(models.MODELS) * 7).tolist())
    for seed, fault in zip(range(QUESTIONS), itertools.cycle(audit_faults.FAULTS)):
        name, rtol = next(names), fault.rtol if (seed + seed // 20) % 2 else None
        yield (
            f"faulty {fault.layer.__name__} {name} rtol={rtol}",
            partial(ask, fault, name, seed, rtol),
        )


def exam(only: str, every: int) -> bool:
    asked, right = Counter[str](), Counter[str]()
    questions = [q for pair in zip(healthy(), faulty(), strict=True) for q in pair]
    for title, ask in [q for q in questions if re.search(only, q[0])][::every]:
        start = time.process_time()
        is_right, report = ask()
        asked[title.split()[0]] += 1
        right[title.split()[0]] += is_right
        print(f"{'right' if is_right else 'WRONG'} {time.process_time() - start:5.1f} s  {title}")
        print("" if is_right else f"{report}\n", end="", flush=True)
    print(f"healthy: {right['healthy']} of {asked['healthy']} clean (target: all)")
    print(
        f"faulty: {right['faulty']} of {asked['faulty']} with the right line and kind ({RIGHT:.0%})"
    )
    return right["healthy"] == asked["healthy"] and right["faulty"] >= RIGHT * asked["faulty"]


def one_gpt2_run(how: str) -> None:
    """In a process of its own, so that its peak memory is its own."""
    from samples.models import gpt2

    weights = gpt2.load(jnp.bfloat16)
    text = "A number that is rounded once is nearly right, and one rounded often need not be. " * 9
    tokens, forward = gpt2.encode(text)[:, :TOKENS], partial(gpt2.forward, gpt2.FULL)
    compiles = Counter[str]()
    jax.monitoring.register_event_duration_secs_listener(
        lambda name, *_, **__: compiles.update([name])
    )
    with open("/proc/self/clear_refs", "w") as file:  # forget the peak of loading
        file.write("5")
    start, used = time.monotonic(), time.process_time()
    if how == "plain":
        answer = np.asarray(jax.jit(forward)(weights, tokens)).shape
    else:
        answer = hlosum.audit(forward, weights, tokens, rtol=None if how == "audit" else float(how))
    print(answer, file=sys.stderr)
    with open("/proc/self/status") as file:
        peak = int(re.findall(r"VmHWM:\s*(\d+)", file.read())[0]) * 1024
    count = compiles["/jax/core/compile/backend_compile_duration"]
    wide = 8 * sum(each.size for each in weights.values())
    print(time.monotonic() - start, time.process_time() - used, peak, count, wide)


def on_gpt2() -> bool:
    passed, bound = True, 0.0
    for how in ("plain", "audit", "0.002"):
        command = [sys.executable, "-m", "benchmarks.audits", "--one-gpt2-run", how]
        ran = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True)
        seconds, used, peak, compiles, wide = map(float, ran.stdout.split())
        bound = bound or 4 * peak + wide
        title = how if how.isalpha() else f"audit, rtol={how}"
        print(
            f"{title}: {seconds:.0f} s ({used:.0f} s of CPU; target {SECONDS}), {compiles:.0f} "
            f"compiles, {peak / 2**30:.2f} GiB at the peak (target {bound / 2**30:.2f})"
        )
        passed &= seconds < SECONDS and peak <= bound
    return passed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.audits", description=__doc__)
    parser.add_argument("--only", default="", metavar="REGEX", help="questions whose title matches")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="only each Nth of those")
    parser.add_argument("--gpt2", action="store_true", help="needs a download of 550 MB")
    parser.add_argument("--one-gpt2-run", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.one_gpt2_run:
        one_gpt2_run(given.one_gpt2_run)
    else:
        sys.exit(not (on_gpt2() if given.gpt2 else exam(given.only, given.every)))
