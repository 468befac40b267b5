"""`find_spike` on recordings of a small network, and the statistics beneath it."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import hlosum
from hlosum.analysis.training import series


def loss(weights, x, y, temperature):
    h = jnp.tanh(x @ weights["in"] + weights["bias"])
    h = jnp.tanh(h @ weights["middle"] * temperature)
    return jnp.mean((h @ weights["out"] - y) ** 2)


def run(
    folder, steps=160, rate=1e-2, edit=lambda count, w: w, data=lambda i, x: x,
    temperature=lambda count: 1.0, start=1.0, **options,
):  # fmt: skip
    optimiser, rng = optax.adam(rate), np.random.default_rng(0)
    shapes = {"in": (6, 16), "middle": (16, 16), "out": (16, 2)}
    weights = {k: rng.normal(size=s).astype("f4") * start / s[0] ** 0.5 for k, s in shapes.items()}
    weights["bias"] = np.zeros(16, "f4")

    @jax.jit
    def step(weights, state, count, x, y):
        value, gradients = jax.value_and_grad(loss)(weights, x, y, temperature(count))
        updates, state = optimiser.update(gradients, state)
        return edit(count, optax.apply_updates(weights, updates)), state, value

    state = optimiser.init(weights)
    with hlosum.record(folder, functions="step", **options):
        for i in range(steps):
            x = rng.normal(size=(16, 6)).astype("f4")
            y = np.sin(x[:, :2]) + rng.normal(size=(16, 2)).astype("f4") / 10
            weights, state, _ = step(weights, state, np.int32(i), data(i, x), y)
    return hlosum.find_spike(folder)


def growing(count, weights):
    return weights | {"middle": weights["middle"] * jnp.where(count >= 80, 1.04, 1)}


@pytest.mark.parametrize("options", [{}, {"level": "op"}, {"every": 2}], ids=str)
def test_a_growing_layer_is_named_with_the_step_in_which_it_began(tmp_path, options):
    report = run(tmp_path, edit=growing, **options)
    assert report.first.name == "weights['middle']" and abs(report.first.step - 80) <= 6
    assert report.causes[0].kind == "growth"


def test_a_loss_that_climbs_steeply_is_traced_to_the_weights_that_grow(tmp_path):
    def steep(count, weights):
        return weights | {"out": weights["out"] * jnp.where(count >= 100, 1.06, 1)}

    cause = run(tmp_path, rate=optax.linear_schedule(1e-2, 0, 90), edit=steep).causes[0]
    assert "weights['out']" in cause.record.name + cause.why and abs(cause.record.step - 100) <= 6


@pytest.mark.parametrize("bad", [0, 5, 100, 159])
def test_a_bad_batch_is_found_in_any_step(tmp_path, bad):
    report = run(tmp_path, data=lambda i, x: x * np.float32(50 if i == bad else 1))
    assert (report.first.name, report.first.step) == ("x", bad)


def test_a_learning_rate_that_jumps_is_ahead_of_the_loss_that_follows(tmp_path):
    report = run(tmp_path, rate=lambda count: jnp.where(count == 100, 1.0, 1e-2))
    assert report.first.step == 100 and "jvp" not in report.first.name
    assert report.first.shape == () or "learning rate" in str(report)


def test_weights_that_jump_are_traced_to_the_line_that_wrote_them(tmp_path):
    def spoil(count, weights):
        return weights | {"out": weights["out"] * jnp.where(count == 90, 30, 1)}

    report = run(tmp_path, edit=spoil)
    assert (report.first.step, report.first.line) == (90, spoil.__code__.co_firstlineno + 1)


def test_an_activation_that_blows_up_behind_a_saturation(tmp_path):
    report = run(tmp_path, 240, temperature=lambda count: 1.1 ** jnp.maximum(count - 120, 0))
    assert abs(report.first.step - 120) <= 6 and report.first.op != "argument"


def test_weights_that_start_tiny_are_no_alarm(tmp_path):
    assert run(tmp_path, start=0.003).verdict == "clean"


RESTARTS = [{"init_value": 0.02, "peak_value": 0.02, "warmup_steps": 0, "decay_steps": 60}] * 3


@pytest.mark.parametrize(
    "rate",
    [optax.warmup_cosine_decay_schedule(0, 0.02, 60, 160), optax.sgdr_schedule(RESTARTS), 0.0],
    ids=["warm-up", "restarts", "frozen"],
)
def test_schedules_are_no_alarm(tmp_path, rate):
    assert run(tmp_path, rate=rate).verdict == "clean"


def test_one_batch_over_and_over_is_no_alarm(tmp_path):
    assert run(tmp_path, data=lambda i, x: np.full_like(x, 9)).verdict == "clean"


def test_shuffled_labels_are_placed_at_the_loss_and_metrics_that_rise_are_no_alarm(tmp_path):
    def objective(w, x, labels):
        logits = x @ w
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        return losses.mean(), ((logits.argmax(1) == labels).mean(), logits.max())

    @jax.jit
    def step(w, x, labels):
        figures, gradient = jax.value_and_grad(objective, has_aux=True)(w, x, labels)
        return w - 0.05 * gradient, figures

    rng = np.random.default_rng(0)
    centres, w = rng.normal(size=(10, 16)), rng.normal(size=(16, 10)) / 4
    with hlosum.record(tmp_path):
        for i in range(260):
            labels = rng.integers(10, size=64)
            x = centres[labels] + rng.normal(size=(64, 16))
            w, _ = step(w, x, rng.permutation(labels) if i == 250 else labels)
    first = hlosum.find_spike(tmp_path).first
    assert first.step == 250 and first.line - objective.__code__.co_firstlineno in (2, 3)


def test_too_few_steps_are_inconclusive(tmp_path):
    report = run(tmp_path, steps=10)
    assert report.verdict == "inconclusive" and "24 steps" in str(report)


def test_a_nan_is_not_clean(tmp_path):
    report = run(tmp_path, data=lambda i, x: x * np.float32(np.nan if i == 50 else 1))
    assert (report.first.name, report.first.step) == ("x", 50)


def test_the_median_is_numpys():
    values = np.random.default_rng(0).normal(size=(9, 40))
    values[values > 1] = np.nan
    np.testing.assert_allclose(series.median(values), np.nanmedian(values, axis=0))


@pytest.mark.parametrize("at", [5, 50, 93])
def test_a_bend_is_found_on_any_earlier_slope(at):
    times = np.arange(100.0)
    levels = np.stack([slope * times + 0.1 * np.maximum(times - at, 0) for slope in (-1, 0, 2)], 1)
    found = series.bend(times, levels)
    assert found.at.tolist() == [at] * 3
    np.testing.assert_allclose(found.gain, 0.1 * (99 - at), rtol=1e-6)
