"""Which calls count as one function's steps."""

from functools import partial

import jax
import numpy as np
import pytest

import hlosum

X = np.float32([1, 2, 3])


class Scale:
    def __init__(self, by):
        self.by = by

    def apply(self, x):
        return x * self.by


class Shift:
    def apply(self, x):
        return x + 1


def scaled(x, by):
    return x * by


def closure(by):
    return lambda x: x * by


def filtered():
    eqx = pytest.importorskip("equinox", exc_type=ImportError)
    return eqx.filter_jit(lambda x: x * 2), eqx.filter_jit(lambda x: x * 3)


def counted(folder):
    steps = {}
    for part in hlosum.load(folder).parts:
        steps.setdefault(part.function, []).append(part.step)
    return list(steps.values())


TWO = {
    "lambdas on one line": lambda: (jax.jit(lambda x: x * 2), jax.jit(lambda x: x * 3)),
    "methods": lambda: (jax.jit(Scale(2).apply), jax.jit(Shift().apply)),
    "twin objects": lambda: (jax.jit(Scale(2).apply), jax.jit(Scale(2).apply)),
    "closures": lambda: (jax.jit(closure(2)), jax.jit(closure(3))),
    "partials": lambda: (jax.jit(partial(scaled, by=2)), jax.jit(partial(scaled, by=3))),
    "compiled": lambda: [jax.jit(closure(by)).lower(X).compile() for by in (2, 3)],
    "equinox": filtered,
}


@pytest.mark.core
@pytest.mark.parametrize("two", TWO.values(), ids=TWO)
def test_two_functions_of_one_name_count_their_own_steps(tmp_path, two):
    with hlosum.record(tmp_path, every=2):
        for function in [*two()] * 4:
            function(X)
    assert counted(tmp_path) == [[0, 2], [0, 2]]


HELD, BY_SHAPE = Scale(5), jax.jit(scaled, static_argnums=1)
ONE = {
    "jitted anew": lambda i: jax.jit(scaled)(X[: 1 + i % 2], 2.0),
    "made anew": lambda i: jax.jit(lambda x: x * 2)(X),
    "bound anew": lambda i: jax.jit(HELD.apply)(X),
    "other static arguments": lambda i: BY_SHAPE(X, i % 2),
    "compiled for each shape": lambda i: BY_SHAPE.lower(X[: i + 1], 7).compile()(X[: i + 1]),
}


@pytest.mark.parametrize("call", ONE.values(), ids=ONE)
def test_one_function_keeps_its_count(tmp_path, call):
    with hlosum.record(tmp_path, every=2):
        for i in range(3):
            call(i)
    assert counted(tmp_path) == [[0, 2]]
