"""A small edit is named on its own line, however often the code around it repeats."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import hlosum

RANDOM = np.random.default_rng(0)
ARGS = RANDOM.normal(size=(3, 8, 8)).astype("f4") / 3, RANDOM.normal(size=(4, 8)).astype("f4")


def model(edit="", loop=False):
    def layer(x, w, edited):
        h = x @ w
        if edited == "insert":
            h = h * 1.001  # insert
        if edited == "round":
            h = h.astype(jnp.bfloat16).astype(jnp.float32)  # round
        if edited == "harmless":
            h = h.T.T * 1.0
        h = jnp.sin(h) if edited == "replace" else jnp.tanh(h)  # replace
        if edited != "delete":
            h = h + x  # delete
        mean = h.mean(-1, keepdims=True)
        centred = mean - h if edited == "swap" else h - mean  # swap
        return centred * lax.rsqrt(1 + (1e-3 if edited == "constant" else 1e-5) + x**2)  # constant

    def loss(ws, x):
        if loop:
            return lax.scan(lambda x, w: (layer(x, w, edit), None), x, ws)[0].max()
        for i in range(3):
            with jax.named_scope("edited" if i == 1 else "other"):
                x = layer(x, ws[i], edit if i == 1 else "")
        return x.max()

    return hlosum.trace(jax.value_and_grad(loss), strict=True)(*ARGS)[1]


@pytest.fixture(scope="module")
def original():
    return model()


@pytest.mark.parametrize("edit", ["insert", "round", "replace", "delete", "swap", "constant"])
def test_an_edit_is_named(original, edit):
    edited = model(edit)
    for report in (hlosum.diff(original, edited), hlosum.diff(edited, original)):
        assert report.verdict == "different"
        named = [report.first.text, (report.causes[0].other and report.causes[0].other.text) or ""]
        assert any(text.endswith(f"# {edit}") for text in named), report
        assert "edited" in report.first.name, report
        assert report.coverage.unmatched < 0.1


def test_an_edit_that_changes_no_value_is_no_difference(original):
    report = hlosum.diff(original, model("harmless"))
    assert report.verdict == "same", report
    assert 0 < report.coverage.unmatched < 0.1


def test_two_spellings_of_one_line_agree():
    def slope(spelling):
        def function(x):
            y = jnp.tanh(x)
            return jnp.exp((1 + y) * (1 - y) if spelling else (1 + y * -y) * (1 - 0 * y))

        return hlosum.trace(function)(ARGS[1])[1]

    assert hlosum.diff(slope(0), slope(1), rtol=1e-4).verdict == "same"


@pytest.mark.core
def test_an_edit_in_a_loop_is_named_on_its_first_trip():
    first = hlosum.diff(model(loop=True), model("insert", loop=True)).first
    assert (first.text.endswith("# insert"), first.iteration) == (True, (0,))


def test_an_unused_argument_does_not_shift_the_others():
    def before(unused, x, y):
        return jnp.tanh(x) + y

    def after(unused, x, y):
        return jnp.tanh(x) + y + 0 * unused

    args = np.float32([1, 2, 3])
    assert hlosum.diff(*(hlosum.trace(f)(*args)[1] for f in (before, after))).verdict != "different"


@pytest.mark.parametrize("level", ["op", "kernel"])
def test_a_dropped_term_is_named_and_not_what_only_fed_it(level):
    def field(forced):
        def function(x, t):
            phase = jnp.sort(t)
            h = jnp.tanh(x) + phase if forced else jnp.tanh(x)  # edit
            return h @ x.T

        return hlosum.trace(function, level=level)(ARGS[1], ARGS[1])[1]

    first = hlosum.diff(field(True), field(False)).causes[0]
    assert any(
        op.text.endswith("# edit") for op in (first.record, *first.suspects[: level != "op"])
    )


def test_a_constant_that_a_filter_hides_is_still_told_apart():
    def scaled(by):
        return hlosum.trace(lambda x: jnp.tanh(x * by), exclude="op:constant|broadcast")(ARGS[1])[1]

    cause = hlosum.diff(scaled(2.0), scaled(3.0)).causes[0]
    assert (cause.kind, cause.record.op) == ("edit", "stablehlo.multiply")
