import json
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import hlosum
from hlosum import Fault
from tests.analysis.recordings import recording

X = np.random.default_rng(0).normal(size=(8, 64)).astype(np.float32)


def traced(function, *args, **options):
    return hlosum.trace(function, **options)(*(args or (X,)))[1]


def looped(x):
    def step(h, row):
        return jnp.tanh(h + row), jnp.cos(row)

    h, rows = lax.scan(step, x[0], x)
    return jnp.exp(h), rows


@cache
def clean():
    return traced(looped)


def site(trace, op):
    return next(record.site for record in trace.records if op in record.op)


@cache
def faulty(bit=20, **options):
    return traced(looped, fault=Fault(site(clean(), "tanh"), (5,), bit=bit), **options)


@pytest.mark.core
def test_a_fault_is_traced_to_its_site_and_trip(tmp_path):
    clean().save(tmp_path / "a.hsum")
    report = hlosum.diff(tmp_path / "a.hsum", faulty())
    assert (report.verdict, report.first.op) == ("different", "stablehlo.tanh")
    assert report.first.iteration == (5,)
    assert [cause.inputs_matched for cause in report.causes] == [True]
    assert report.following == report.coverage.differing - 1 > 0
    assert json.loads(report.to_json())["first"] == report.first.to_dict()
    assert "return jnp.tanh(h + row)" in str(report)


def test_equal_runs_are_the_same():
    report = hlosum.diff(clean(), traced(looped))
    assert (report.verdict, report.first) == ("same", None)
    assert report.coverage.records == len(clean().records)


def test_independent_causes_are_listed():
    other = traced(looped, fault=Fault(site(clean(), "cosine"), (7,), bit=3))
    causes = hlosum.diff(faulty(), other).causes
    assert [c.record.op for c in causes] == ["stablehlo.tanh", "stablehlo.cosine"]


def test_different_arguments_are_reported_as_such():
    report = hlosum.diff(clean(), traced(looped, X + 1))
    assert [(cause.kind, cause.record.name) for cause in report.causes] == [("argument", "x")]


def test_other_trips_and_branches_only_follow():
    def countdown(x):
        n = lax.while_loop(lambda s: s[0] < x.sum(), lambda s: (s[0] + 1, s[1] * 2), (0.0, 1.0))[1]
        return lax.cond(x[0] > 2, lambda: n, lambda: 3.0)

    report = hlosum.diff(*(traced(countdown, np.float32([n])) for n in (1, 4)))
    assert [cause.kind for cause in report.causes] == ["argument"]


def test_differences_pass_through_what_was_not_observed():
    a, b = traced(looped, exclude="op:tanh"), faulty()
    report = hlosum.diff(a, b)
    assert len(report.causes) == 1
    assert not report.causes[0].certain
    assert "stablehlo.tanh" in [origin.op for origin in report.causes[0].suspects]
    assert "exclude op:tanh" in str(report)


def test_what_was_not_compared_is_never_the_same():
    lossy = traced(looped, capacity=10)
    assert hlosum.diff(lossy, lossy).verdict == "inconclusive"
    assert hlosum.diff(lossy, clean()).verdict == "inconclusive"
    assert hlosum.diff(clean(), traced(lambda x: x.sum())).verdict == "inconclusive"


def test_lost_records_that_differ_are_a_difference():
    late = Fault(site(clean(), "exponential"))
    a, b = (traced(looped, capacity=10, fault=f) for f in (Fault(late.site, bit=1), late))
    report = hlosum.diff(a, b)
    assert (report.verdict, report.first) == ("different", None)


def test_a_tolerance_passes_rounding_and_catches_a_bug():
    report = hlosum.diff(clean(), faulty(bit=0), rtol=1e-4)
    assert (report.verdict, report.first_difference.record.op) == ("same", "stablehlo.tanh")
    assert hlosum.diff(clean(), faulty(), rtol=1e-4).first.op == "stablehlo.tanh"


def test_the_first_bit_difference_and_the_first_jump_are_both_shown():
    report = hlosum.diff(clean(), traced(looped, np.nextafter(X, 9), fault=Fault(
        site(clean(), "tanh"), (5,), bit=22
    )))  # fmt: skip
    assert report.first.op == "argument"
    assert (report.jump.record.op, report.jump.record.iteration) == ("stablehlo.tanh", (5,))


@pytest.mark.parametrize("size", [1e-5, 1e-3, 1e-1])
def test_the_error_is_estimated(size):
    noisy = X * (1 + size * np.random.default_rng(1).normal(size=X.shape)).astype(np.float32)
    error = hlosum.diff(clean(), traced(looped, noisy)).causes[0].error
    assert 1 / 3 < error / (np.linalg.norm(noisy - X) / np.linalg.norm(X)) < 3


def test_another_dtype_is_compared_by_value():
    half = traced(looped, X.astype(jnp.bfloat16))
    assert hlosum.diff(clean(), half).verdict == "different"
    report = hlosum.diff(clean(), half, rtol=0.1)
    assert report.verdict == "same"
    assert report.coverage.by_statistics > 0


def test_another_batch_size_proves_nothing():
    report = hlosum.diff(traced(jnp.tanh), traced(jnp.tanh, X[:4]))
    assert report.verdict == "inconclusive"


def test_memory_that_changes_between_kernels_is_told_from_a_bad_kernel():
    def twice(x):
        h = x @ x.T
        return jnp.sort(h), h @ x

    a, b = (traced(twice, level="kernel", reread=True) for _ in range(2))
    made = next(r.site for r in a.records if r.op != "argument" and not r.reread)
    later = [r.site for r in a.records if r.site > made and r.reread == "before"]
    part = b.parts[0]
    part.words = part.words.copy()
    part.rows[part.rows[:, 0] > later[0], 2] ^= part.rows[part.rows[:, 0] > later[0], 2] | 1
    report = hlosum.diff(a, b)
    assert (report.causes[0].kind, report.first.site) == ("memory", later[0])
    assert "op" not in [cause.kind for cause in report.causes]


class TestRecordings:
    def test_the_first_bad_step_is_found(self):
        a = recording(*((step, clean()) for step in range(6)))
        b = recording(*((step, faulty() if step >= 4 else clean()) for step in range(2, 8)))
        report = hlosum.diff(a, b)
        assert (report.first.step, report.first.op) == (4, "stablehlo.tanh")
        assert "Compared steps 2-4 of looped." in report.notes
        assert "Only b has steps 6-7 of looped" in str(report)
        assert not any("columns" in vars(part) for part in a.parts)

    def test_a_difference_that_comes_in_points_to_an_earlier_step(self):
        a = recording((0, clean()), (10, clean()))
        report = hlosum.diff(a, recording((0, clean()), (10, traced(looped, -X))))
        assert "unrecorded step" in str(report)

    def test_no_common_step_or_no_end_is_inconclusive(self):
        a = recording((0, clean()), (1, clean()))
        assert hlosum.diff(a, a).verdict == "same"
        other = traced(looped, -X)
        assert hlosum.diff(a, recording((2, other), (3, other))).verdict == "inconclusive"
        assert hlosum.diff(a, recording((0, clean()), finished=False)).verdict == "inconclusive"

    def test_a_deliberate_inf_does_not_hide_a_later_nan(self):
        step = hlosum.trace(jax.jit(lambda best, x: (best, jnp.log(x))))
        traces = [step(np.float32(np.inf), np.float32(x))[1] for x in (2, 1, -1, np.nan)]
        report = hlosum.find_nan(recording(*enumerate(traces)))
        assert (report.first.step, report.first.op) == (2, "stablehlo.log")

    def test_steps_with_equal_inputs_are_reruns(self):
        other = traced(looped, -X)
        assert hlosum.check_determinism(recording((0, clean()))).verdict == "inconclusive"
        assert hlosum.check_determinism(recording((0, other), (1, other))).verdict == "same"
        partly = hlosum.check_determinism(recording((0, other), (1, other), (2, clean())))
        assert partly.verdict == "inconclusive" and "step 2" in str(partly)


@pytest.mark.core
def test_what_follows_a_loop_that_made_other_trips_is_no_cause():
    def repeated(n, x):
        return jnp.exp(jax.lax.fori_loop(0, n, lambda _, h: h @ h, x))

    traced, x = hlosum.trace(repeated, level="kernel"), jnp.ones((512, 512)) / 600
    report = hlosum.diff(traced(0, x)[1], traced(2, x)[1])
    assert [cause.record.name for cause in report.causes] == ["n"]
