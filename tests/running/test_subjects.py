"""A subject's runs: state updated in place is a result, and a check does not stop them."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import hlosum
from hlosum.dialects.mlir import module as mlir
from hlosum.formats.options import Options
from hlosum.running import modules
from hlosum.running.subjects import Arrays, Call, Side, Subject


def subject_of(function: Any, *args: Any, eager: bool = False, **keywords: Any) -> Subject:
    return Call(function, args, keywords).subject(Side(eager=eager))


def every_run(function: Any, *args: Any, **keywords: Any) -> list[list[Any]]:
    """Plain twice, edited, at both levels, and eagerly."""
    subject = subject_of(function, *args, **keywords)
    runs = [subject.plain(), subject.plain(), subject.edited(mlir.clone(subject.module()[0]))]
    for level in ("op", "kernel"):
        arrays, trace = subject.observed(Options(level))()
        sites = [trace.tables[0].sites[i] for i in trace.tables[0].results if i >= 0]
        assert [site.shape for site in sites] == [array.shape for array in arrays]
        runs.append(arrays)
    runs.append(subject_of(function, *args, eager=True, **keywords).plain())
    return [as_lists(arrays) for arrays in runs]


def as_lists(arrays: Arrays | None) -> list[Any]:
    assert arrays is not None
    return [array.tolist() for array in arrays]


@pytest.mark.core
@pytest.mark.parametrize("device", [None, pytest.param("cpu", marks=pytest.mark.cpu)])
def test_refs_are_results_and_stay_as_they_were(device: str | None) -> None:
    closed, passed, unused = (jax.new_ref(jnp.ones(n)) for n in (1, 2, 3))

    def step(unused: Any, x: Any, passed: Any) -> Any:
        closed[...] += x
        passed[...] *= 3
        return closed[...].sum() + passed[...].sum()

    x = jnp.float32(4)
    assert every_run(step, unused, x, passed, device=device) == [[11, [3, 3], [5]]] * 6
    assert (closed[...].tolist(), passed[...].tolist()) == ([1], [1, 1])
    assert as_lists(subject_of(step, unused, x, passed).module()[1]) == [4, [1, 1], [1]]


def test_arguments_keep_their_names_beside_refs() -> None:
    closed = jax.new_ref(jnp.ones(2))

    def step(unused: Any, passed: Any, x: Any) -> None:
        jax.debug.callback(lambda: None, ordered=True)
        passed[...] += x * closed[...]

    _, trace = hlosum.trace(step)(1.0, jax.new_ref(jnp.ones(2)), jnp.ones(2))
    assert [r.name for r in trace.records if r.op == "argument"] == ["passed", "x", ""]


def test_a_donated_argument_outlives_every_run() -> None:
    x = jnp.ones(2)
    assert every_run(lambda x: x + 1, x, donate_argnums=0) == [[[2, 2]]] * 6
    assert x.tolist() == [1, 1]


def test_keys_and_gradients_of_integers_keep_their_places_among_the_results() -> None:
    def step(n: Any, x: Any) -> Any:
        return jax.grad(lambda n, x: n * x, (0, 1), allow_int=True)(n, x), jax.random.key(7)

    assert every_run(step, 3, 2.0) == [[False, 3, [0, 7]]] * 6


def test_constants_and_forwarded_arguments_keep_their_places_among_the_results() -> None:
    assert every_run(lambda x: (1.0, x, jnp.zeros(2), x), 2.0) == [[1, 2, [0, 0], 2]] * 6


def checked_by_equinox(y: Any) -> Any:
    return pytest.importorskip("equinox").error_if(y, jnp.isnan(y), "it went wrong")


def checked_bare(y: Any) -> Any:
    checkify.check(~jnp.isnan(y).any(), "it went wrong")
    return y


def checked_and_thrown(y: Any) -> Any:
    error, y = checkify.checkify(checked_bare)(y)
    error.throw()
    return y


@pytest.mark.core
@pytest.mark.parametrize("check", [checked_by_equinox, checked_bare, checked_and_thrown])
def test_a_run_goes_on_past_a_check_and_keeps_its_message(check: Any, caplog: Any) -> None:
    def step(x: Any) -> Any:
        return check(jnp.log(x)) + 1

    good, bad = subject_of(step, jnp.ones(2)), jnp.array([1.0, -1.0])
    assert (as_lists(good.plain()), good.raised) == ([[1, 1]], None)
    for level in (None, "op", "kernel"):
        subject = subject_of(step, bad)
        arrays = subject.observed(Options(level))()[0] if level else subject.plain()
        np.testing.assert_array_equal(arrays, [[1, np.nan]])
        assert "it went wrong" in (subject.raised or "")
    eager = subject_of(step, bad, eager=True)
    caplog.clear()
    assert hlosum.find_nan(step, bad).first.op == "stablehlo.log"
    assert not caplog.records
    assert (eager.plain(), eager.raised) == (None, subject.raised)


def test_error_if_lets_values_through_under_vmap_grad_and_scan() -> None:
    def loss(check: Any, x: Any) -> Any:
        def trip(carry: Any, _: None) -> Any:
            return check(jnp.sqrt(carry - 2)), None

        return jax.lax.scan(trip, x, length=2)[0]

    def gradients(check: Any) -> Any:
        return jax.vmap(jax.value_and_grad(lambda x: loss(check, x)))

    x = jnp.array([38.0, 3.0])
    subject = subject_of(gradients(checked_by_equinox), x)
    np.testing.assert_allclose(subject.plain(), gradients(lambda y: y)(x))
    assert subject.raised == "it went wrong"


def test_a_module_is_compiled_plain_once(monkeypatch: pytest.MonkeyPatch) -> None:
    compiles, compile_plain = [], modules.compile_plain
    monkeypatch.setattr(
        modules, "compile_plain", lambda *a: compiles.append(a) or compile_plain(*a)
    )
    text = jax.jit(jnp.negative).lower(1.0).as_text()
    subject = subject_of(text, [2.0], compiler_options={"xla_cpu_enable_fast_math": False})
    assert [as_lists(subject.plain()) for _ in range(3)] == [[-2]] * 3
    assert len(compiles) == 1
