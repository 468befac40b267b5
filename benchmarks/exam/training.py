"""Training runs of the libraries' models, half of them healthy, for `find_spike`.

    python -m benchmarks.exam.training [--runs 100] [--seed 0] [--keep DIR]

Of each four, two are recorded and two are watched. A run differs from the others in its model,
optimiser, schedule, precision, batch size and label noise. `--keep` saves the runs, and asks about
those that are there already.
"""

import argparse
import json
import sys
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import hlosum
from benchmarks import audit_models as models
from hlosum.analysis.notes import Remark

STEPS, NEAR, RIGHT, FALSE_ALARMS = 400, 10, 0.9, 1
OPTIMISERS = {
    "adamw": (optax.adamw, 3e-3),
    "clipped adam": (lambda lr: optax.chain(optax.clip_by_global_norm(1), optax.adam(lr)), 1e-2),
    "sgd": (partial(optax.sgd, momentum=0.9), 0.05),
    "lion": (optax.lion, 5e-4),
    "rmsprop": (optax.rmsprop, 2e-3),
}
SCHEDULES = {
    "constant": lambda top: optax.constant_schedule(top),
    "warm-up, cosine": lambda top: optax.warmup_cosine_decay_schedule(0, top, 80, STEPS, top / 50),
    "restarts": lambda top: optax.sgdr_schedule(
        [{"init_value": top, "peak_value": top, "warmup_steps": 0, "decay_steps": 130}] * 4
    ),
    "stairs": lambda top: optax.exponential_decay(top, 120, 0.2, staircase=True),
    "one cycle": lambda top: optax.cosine_onecycle_schedule(STEPS, top),
}
FAULTS = (
    "scaled batch",
    "growth",
    "outlier",
    "logits",
    "rate",
    "growth",
    "weights",
    "shifted batch",
)


class Setting(NamedTuple):
    model: str
    optimiser: str
    schedule: str
    precision: str
    batch: int
    noise: float
    fault: str
    start: int
    strength: float
    seed: int


def settings(runs: int, seed: int) -> list[Setting]:
    random, found = np.random.default_rng(seed), []
    for i in range(runs):
        fault = FAULTS[(i // 2 + i // 16) % len(FAULTS)] if i % 2 else ""
        names = [name for name in models.MODELS if fault != "logits" or "attention" in name]
        choices = names, [*OPTIMISERS], [*SCHEDULES], ["f32", "f32", "mixed"], [4, 16, 64], [0, 0.2]
        chosen = [random.choice(each).item() for each in choices]
        found.append(Setting(*chosen, fault, int(random.integers(100, 260)), random.random(), i))
    return found


def targets(setting: Setting) -> list[int]:
    """The positions of the weights that the fault acts on."""
    leaves = jax.tree.leaves_with_path(models.MODELS[setting.model]().weights)
    matrices = [i for i, (_, leaf) in enumerate(leaves) if leaf.ndim > 1 and "bias" not in str(_)]
    if setting.fault == "logits":
        return [i for i in matrices if any(word in str(leaves[i][0]) for word in ("query", "'key"))]
    chosen = matrices[setting.seed % len(matrices)]
    return [chosen] * (setting.fault in ("growth", "weights"))


def job(setting: Setting) -> np.ndarray:
    """Returns the losses."""
    model, (make, top) = models.MODELS[setting.model](), OPTIMISERS[setting.optimiser]
    fault, start, strength, chosen = (
        setting.fault,
        setting.start,
        setting.strength,
        targets(setting),
    )
    usual, dtype = SCHEDULES[setting.schedule](top), models.PRECISIONS[setting.precision][1]

    def slipped(count: jax.Array) -> jax.Array:
        return jnp.where(
            (count >= start) & (count < start + 9), top * 100 * 4**strength, usual(count)
        )

    optimiser = make(slipped if fault == "rate" else usual)

    @partial(jax.jit, donate_argnums=(0, 1))
    def train_step(weights: Any, state: Any, count: Any, x: Any, labels: Any) -> Any:
        loss, gradients = jax.value_and_grad(partial(models.loss, model, dtype))(weights, x, labels)
        updates, state = optimiser.update(gradients, state, weights)
        leaves, tree = jax.tree.flatten(optax.apply_updates(weights, updates))
        factor = jnp.where(count >= start, 1.02 + 0.03 * strength, 1)
        if fault == "weights":
            factor = jnp.where(count == start, 10 * 10**strength, 1)
        leaves = [leaf * factor if i in chosen else leaf for i, leaf in enumerate(leaves)]
        return tree.unflatten(leaves), state, count + 1, loss

    random, losses = np.random.default_rng(setting.seed), []
    centres = random.standard_normal((models.CLASSES, 1, models.WIDTH), np.float32) / 4
    weights = jax.tree.map(jnp.array, model.weights)
    state, count = optimiser.init(weights), jnp.int32(0)
    for step in range(STEPS):
        labels = random.integers(models.CLASSES, size=setting.batch, dtype=np.int32)
        x = centres[labels] + random.standard_normal(
            (len(labels), models.LENGTH, models.WIDTH), "f"
        )
        wrong = random.random(len(labels)) < setting.noise
        labels[wrong] = random.integers(models.CLASSES, size=wrong.sum())
        if step == start and fault == "outlier":
            x[-1, 3, 3] = 1e3 * 1e3**strength
        elif step == start and fault.endswith("batch"):
            x = x * np.float32(10 * 100**strength) if "scaled" in fault else x + np.float32(128)
        weights, state, count, loss = train_step(weights, state, count, x, labels)
        losses.append(loss)
    return np.array(losses)


def is_placed(setting: Setting, report: hlosum.Report) -> bool:
    first, table = report.first, report.a.tables[0]
    if setting.fault == "rate":  # a scalar of the optimiser; or, if that is fused, the update
        is_scalar = first.shape == () and first.op != "result" and "jvp(" not in first.name
        return is_scalar or any(note.kind is Remark.WITH_OTHERS for note in report.remarks)
    if not (chosen := targets(setting)):
        return first.name == "x"
    if first.op == "argument":
        return first.result in chosen
    return first.site in [table.results[i] for i in chosen]


def mark(setting: Setting, folder: Path) -> str:
    if not folder.exists():
        observe = hlosum.watch if setting.seed // 2 % 2 else hlosum.record
        with observe(folder, functions="train_step"):
            losses = job(setting)
        (folder / "losses.json").write_text(json.dumps(losses.tolist()))
    losses, start = np.array(json.loads((folder / "losses.json").read_text())), setting.start
    if setting.fault == "rate" and losses[start : start + 20].max() < 3 * losses[:start].max():
        return "harmless"
    report = hlosum.find_spike(folder)
    if not setting.fault:
        outcome = {"clean": "clean", "found": "false alarm"}.get(report.verdict, "inconclusive")
    elif not report.first:
        outcome = "false all-clear" if report.verdict == "clean" else "unplaced"
    else:
        right = abs(report.first.step - start) <= NEAR and is_placed(setting, report)
        outcome = "right" if right else "wrong"
    if outcome not in ("clean", "right"):
        print(f"{outcome}: {setting} {targets(setting)}\n{report}\n", flush=True)
    return outcome


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.exam.training", description=__doc__)
    parser.add_argument("--runs", type=int, default=104)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, metavar="DIR")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        root = (given.keep or Path(scratch)) / f"seed-{given.seed}"
        chosen = settings(given.runs, given.seed)
        counts = Counter(mark(each, root / str(each.seed)) for each in chosen)
    print(dict(counts))
    faulty = sum(bool(each.fault) for each in chosen) - counts["harmless"]
    return int(counts["right"] < RIGHT * faulty or counts["false alarm"] > FALSE_ALARMS)


if __name__ == "__main__":
    sys.exit(main())
