import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import hlosum
from hlosum.running import subjects

X = np.random.default_rng(0).uniform(1, 5, 64).astype(np.float32)


def noisy(every=1, until=np.inf):
    calls = itertools.count(1)

    def noise(x):
        return x + np.float32(0 if (call := next(calls)) % every or call > until else call)

    def function(x):
        h = jnp.tanh(x)
        h = jax.pure_callback(noise, jax.ShapeDtypeStruct(x.shape, x.dtype), h)  # culprit
        return jnp.sort(jnp.exp(-h)), jnp.cos(x)

    return function


@pytest.mark.core
@pytest.mark.parametrize("level", ["kernel", "op"])
def test_a_callback_with_state_is_named_and_nothing_after_it(level):
    report = hlosum.check_determinism(noisy(every=3), X, runs=10, level=level)
    (cause,) = report.causes
    assert (report.verdict, cause.times) == ("different", 3)
    assert cause.record.text.endswith("# culprit")
    assert "callback" in cause.remedy


def test_a_callback_in_a_loop_is_named_with_its_trip():
    calls = itertools.count()

    def tick(i):
        return np.float32(next(calls) if i == 4 else 0)

    def function(x):
        def step(h, i):
            return h + jax.experimental.io_callback(tick, jax.typeof(x[0]), i, ordered=True), h

        return lax.scan(step, x, jnp.arange(7))

    report = hlosum.check_determinism(function, X, runs=3)
    assert [cause.record.iteration for cause in report.causes] == [(4,)]


def test_a_deterministic_function_keeps_its_arguments():
    step = jax.jit(
        lambda state, key, n, *, scale: state * scale + jax.random.normal(key, state.shape) * n,
        static_argnums=2,
        donate_argnums=0,
    )
    state = jnp.asarray(X)
    report = hlosum.check_determinism(step, state, jax.random.key(0), 3, scale=2.0, runs=3)
    assert (report.verdict, report.observer_effect) == ("same", False)
    np.testing.assert_array_equal(state, X)


def test_variation_that_hides_from_the_observed_runs_is_still_a_difference():
    report = hlosum.check_determinism(noisy(every=2, until=3), X, runs=3)
    assert (report.verdict, report.first) == ("different", None)


def test_one_run_compares_nothing():
    with pytest.raises(hlosum.InputError, match="at least 2"):
        hlosum.check_determinism(jnp.sin, X, runs=1)


@pytest.mark.gpu
@pytest.mark.hardware
def test_a_scatter_add_with_collisions_is_named():
    def histogram(values, bins):
        return jnp.tanh(jnp.zeros(4).at[bins].add(values))

    random = np.random.default_rng(0)
    values, bins = random.normal(size=2**22).astype("f4"), random.integers(4, size=2**22)
    (cause,) = hlosum.check_determinism(histogram, values, bins).causes
    assert "xla_gpu_deterministic_ops" in cause.remedy


def test_a_log_that_overflows_is_grown():
    def drain(x):
        return lax.while_loop(lambda h: h >= 0, lambda h: h - 1 + 0 * jnp.sqrt(h - 1), x)

    assert hlosum.find_nan(drain, np.float32(3000)).first.iteration == (3000,)


def mass(energy, momentum):
    return jnp.sqrt(energy * energy - momentum * momentum)  # culprit


def test_a_nan_that_observing_hides_is_found_at_kernel_level(monkeypatch):
    if not np.isnan(jax.jit(mass)(X, X)).any():
        pytest.skip("this processor has no fused multiply-add")
    observed = subjects.Subject.observed

    def rounding_each_op(self, options):
        return observed(self, type(options)(options.level, strict=options.level == "op"))

    monkeypatch.setattr(subjects.Subject, "observed", rounding_each_op)
    report = hlosum.find_nan(mass, X, X)
    assert (report.verdict, report.observer_effect) == ("found", True)
    assert report.first.text.endswith("# culprit")
    assert "sqrt" in [origin.op for origin in report.first.fused]
    report = hlosum.compare(mass, X, X, b="eager")
    assert (report.verdict, report.observer_effect) == ("different", True)
    assert report.first.text.endswith("# culprit")


def test_a_module_stands_in_for_a_function():
    text = jax.jit(jnp.log).lower(X).as_text(debug_info=True)
    assert hlosum.find_nan(text, [X]).verdict == "clean"
    assert hlosum.find_nan(text, -X).first.op == "stablehlo.log"
    assert hlosum.check_determinism(text, runs=2, seed=3).verdict == "same"
