"""Which call of one recording is which call of another."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hlosum
from hlosum.analysis.executions import described, paired

W = np.float32([1, 2, 3])


@pytest.fixture
def recorded(tmp_path):
    numbers = itertools.count()

    def run(job, **options):
        with hlosum.record(folder := tmp_path / str(next(numbers)), **options):
            job()
        return hlosum.load(folder)

    return run


def repeat(*functions):
    jitted = list(map(jax.jit, functions))
    return lambda: [function(W) for function in jitted * 2]


def lines(pairing):
    return {(a[0].function.line, b[0].function.line) for a, b in pairing.pairs}


decay = lambda w: w * 0.9  # noqa: E731
metric = lambda w: w.sum()  # noqa: E731
other_metric = lambda w: w.argmax()[None]  # noqa: E731


def test_functions_of_one_name_pair_by_what_they_are_in_any_order(recorded):
    a, b = recorded(repeat(metric, decay)), recorded(repeat(decay, other_metric))
    pairing = paired(a, b)
    assert lines(pairing) == {(decay.__code__.co_firstlineno,) * 2}
    assert [len(side) for side in pairing.alone] == [2, 2]
    assert "<lambda> (test_pairing.py:" in described(pairing.alone[0])
    assert hlosum.diff(a, b).verdict == "inconclusive"


def step(w, by=0.5):
    return w * by


def renamed(w):
    return w * 0.5


def rewritten(w):
    return w * 0.7


@pytest.mark.parametrize(
    ("other", "verdict"),
    [(renamed, "same"), (partial(step, by=0.6), "different"), (rewritten, "inconclusive")],
)
def test_a_function_pairs_if_its_name_or_its_module_is_kept(recorded, other, verdict):
    a, b = recorded(repeat(metric, step)), recorded(repeat(metric, other))
    assert hlosum.diff(a, b).verdict == verdict


@jax.jit
def init(seed):
    return {"w": jnp.ones(3) * seed, "momentum": jnp.zeros(3), "count": jnp.int32(0)}


@jax.jit
def load(i):
    return jnp.sin(W + i)


@jax.jit
def update(state, batch):
    momentum = 0.9 * state["momentum"] + batch * state["w"]
    return {"w": state["w"] - momentum / 8, "momentum": momentum, "count": state["count"] + 1}


@jax.jit
def evaluate(w, noise):
    return (w * w).sum() + noise


@jax.jit
def restore(state):
    return jax.tree.map(jnp.copy, state)


def train(start=0, stop=9, state=None, seed=1.0, order=float, noise=0.0):
    fresh = init(seed)
    state = fresh if state is None else restore(state)
    for i in range(start, stop):
        state = update(state, load(order(i)))
        if i % 3 == 2:
            evaluate(state["w"], noise)
    return state


def resumed(at=4, **changes):
    return partial(train, at, **{"state": train(0, at)} | changes)


@pytest.mark.core
@pytest.mark.parametrize("flip", [1, -1])
def test_a_resumed_run_lines_up_with_its_set_up_excused(recorded, flip):
    sides = [recorded(train), recorded(resumed(seed=0.0))][::flip]
    pairing = paired(*sides)
    assert pairing.resumed == (flip == 1, "update", 4) and pairing.alone == ([], [])
    assert len(pairing.pairs) == 5 + 5 + 2
    assert hlosum.diff(*sides).verdict == "same"


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"steps": "4:8"}, {}),
        ({"steps": "6:7"}, {}),
        ({"every": 2}, {"every": 2}),
        ({}, {"steps": "2:3"}),
        ({}, {"functions": "update"}),
    ],
)
def test_selections_of_either_run(recorded, ours, theirs):
    assert hlosum.diff(recorded(train, **ours), recorded(resumed(), **theirs)).verdict == "same"


@pytest.mark.parametrize("both", [False, True])
def test_a_warm_up_step_does_not_hide_a_resume(recorded, both):
    def warmed(job):
        return lambda: (update(init(5.0), W), job())

    a, b = recorded(warmed(train) if both else train), recorded(warmed(resumed()))
    assert paired(a, b).resumed == (1, "update", 4 + both) and hlosum.diff(a, b).verdict == "same"


def test_two_resumed_runs(recorded):
    assert hlosum.diff(recorded(resumed(2)), recorded(resumed(5))).verdict == "same"


def test_a_checkpoint_that_lost_some_state_is_blamed_at_the_right_step(recorded):
    state = train(0, 4) | {"momentum": jnp.zeros(3)}
    first = hlosum.diff(recorded(train), recorded(resumed(state=state))).first
    assert (first.op, first.step) == ("argument", 4) and "momentum" in first.name


def test_data_that_starts_over_after_a_resume_is_blamed(recorded):
    report = hlosum.diff(recorded(train), recorded(resumed(order=lambda i: i - 4.0)))
    assert (report.verdict, report.first.op, report.first.step) == ("different", "argument", 4)


def test_a_lesser_function_that_differs_after_a_resume(recorded):
    first = hlosum.diff(recorded(train), recorded(resumed(noise=1.0))).first
    assert (first.name, first.step) == ("noise", 1)


@pytest.mark.parametrize("stop", [4, 6])
def test_steps_past_the_end_of_the_original_are_not_vouched_for(recorded, stop):
    report = hlosum.diff(recorded(partial(train, 0, stop)), recorded(resumed()))
    assert report.verdict == "inconclusive"


def test_a_batch_that_turns_up_in_another_step_is_no_resume(recorded):
    a, b = recorded(train), recorded(partial(train, seed=2.0, order=lambda i: i + 3.0))
    assert paired(a, b).resumed is None and hlosum.diff(a, b).first.name == "seed"


def test_a_stateless_function_does_not_excuse_the_work_before_it(recorded):
    def job(first):
        metric_of = jax.jit(metric)
        load(float(first))
        return [metric_of(W + i) for i in range(first, 9)]

    assert hlosum.diff(recorded(partial(job, 0)), recorded(partial(job, 3))).verdict != "same"
