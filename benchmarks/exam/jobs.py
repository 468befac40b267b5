"""Questions about state that is updated in place, and about scripts that were recorded."""

import importlib
import itertools
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import hlosum
from benchmarks.exam.marks import Marks, Truth, command
from benchmarks.exam.models import normal
from benchmarks.exam.questions import arrays, is_finite

Stateful = tuple[Callable[..., Any], tuple[Any, ...], Callable[[], Any]]
"""A step, its arguments, and what reads its state."""


FAULTS = {"nan": jax.scipy.special.logit, "extra": jnp.tanh}


def faulty(gradient: jax.Array, fault: str) -> jax.Array:
    """The fault reaches only the state, and not the loss that the step returns."""
    return gradient if fault == "none" else FAULTS[fault](gradient)


FAULT_LINE = __file__, faulty.__code__.co_firstlineno + 2


def with_refs(dtype: Any, fault: str) -> Stateful:
    weights = jax.new_ref(normal(dtype, 4, 3))

    def step(x: jax.Array) -> jax.Array:
        loss, gradient = jax.value_and_grad(lambda w: jnp.square(x @ w).mean())(weights[...])
        weights[...] -= 0.5 * faulty(gradient, fault)
        return loss

    return jax.jit(step), (normal(dtype, 5, 4),), lambda: weights[...]


def with_nnx(dtype: Any, fault: str) -> Stateful:
    nnx = importlib.import_module("flax.nnx")
    model = nnx.Linear(4, 3, param_dtype=dtype, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.sgd(0.5, 0.9), wrt=nnx.Param)

    @nnx.jit
    def step(model: Any, optimizer: Any, x: jax.Array) -> jax.Array:
        loss, grads = nnx.value_and_grad(lambda model: jnp.square(model(x) - 2).mean())(model)
        optimizer.update(model, jax.tree.map(lambda each: faulty(each, fault), grads))
        return loss

    return step, (model, optimizer, normal(dtype, 5, 4)), lambda: nnx.state((model, optimizer))


def with_keras(dtype: Any, fault: str) -> Stateful:
    os.environ["KERAS_BACKEND"] = "jax"
    keras = importlib.import_module("keras")
    keras.utils.set_random_seed(0)
    layer, optimizer = keras.layers.Dense(3, dtype=dtype.name), keras.optimizers.SGD(0.5, 0.9)
    layer.build((4,))
    optimizer.build(layer.trainable_variables)

    def step(layer: Any, optimizer: Any, x: jax.Array) -> jax.Array:
        def loss_of(weights: Any) -> jax.Array:
            return jnp.square(layer.stateless_call(weights, [], x)[0] - 2).mean()

        loss, grads = jax.value_and_grad(loss_of)(
            [each.value for each in layer.trainable_variables]
        )
        optimizer.apply([faulty(each, fault) for each in grads], layer.trainable_variables)
        return loss

    return step, (layer, optimizer, normal(dtype, 5, 4)), lambda: [x.value for x in layer.variables]


def in_place(build: Callable[[Any, str], Stateful]) -> Callable[[Marks, Any], None]:
    def after_a_step(dtype: Any, fault: str) -> list[np.ndarray]:
        step, args, state = build(dtype, fault)
        step(*args)
        return arrays(state())

    def ask(marks: Marks, dtype: Any) -> None:
        try:
            (good, given, _), expected = build(dtype, "none"), after_a_step(dtype, "none")
        except (ImportError, AttributeError) as error:
            print(f"{marks.case} was left out, since it does not load with this jax: {error}")
            return
        for fault in ("none", "nan", "extra"):
            (step, args, _), state = build(dtype, fault), after_a_step(dtype, fault)
            differs = not all(map(np.array_equal, state, expected))
            marks.mark(
                f"{fault}, nan",
                hlosum.find_nan(step, *args),
                Truth(not is_finite(state), FAULT_LINE),
            )
            marks.mark(
                f"{fault}, reruns", hlosum.check_determinism(step, *args, runs=2), Truth(False)
            )
            for rtol in (None, 1e-3):
                report = hlosum.compare(good, *given, b=hlosum.Side(step, args), rtol=rtol)
                marks.mark(f"{fault}, compare, rtol {rtol}", report, Truth(differs, FAULT_LINE))

    return ask


def recorded_script(marks: Marks, dtype: Any) -> None:
    """samples/train.py prints a digest of its weights. It has one dtype, so one pass is enough."""
    if dtype != jnp.float32:
        return
    with tempfile.TemporaryDirectory() as scratch:

        def record(name: str, *options: str) -> tuple[Path, str]:
            script = [sys.executable, "-m", "samples.train", "--steps", "6", "--devices", "4"]
            record = [
                "record",
                "--function",
                "train_step",
                "-o",
                str(Path(scratch, name)),
                *options,
            ]
            ran = subprocess.run(
                [sys.executable, "-m", "hlosum", *record, "--", *script],
                capture_output=True,
                text=True,
                check=True,
            )
            return Path(scratch, name), ran.stdout

        (good, digest), (again, same) = record("good"), record("again")
        marks.mark("two recordings", command("diff", good, again), Truth(digest != same))
        for verdict in ("nan", "check"):
            marks.mark(verdict, command(verdict, good), Truth(False))
        part = hlosum.load(good).parts[0]
        updates = [i for i in part.table.results if part.table.sites[i].size > 16]
        for number, (site, device) in enumerate(itertools.product(updates[:1], (0, 2))):
            bad, _ = record(
                f"bad{number}", "--fault", f"site={site},step=3,device={device},element=5,bit=22"
            )
            origin = part.table.sites[site].origin
            truth = Truth(True, (origin.file, origin.line), (5, 22))
            marks.mark("a flip on one device", command("diff", good, bad), truth)
            marks.mark("its replicas", command("check", bad), truth)


JOBS = {
    "refs": in_place(with_refs),
    "nnx": in_place(with_nnx),
    "keras_in_place": in_place(with_keras),
    "script": recorded_script,
}
