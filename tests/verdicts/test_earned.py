"""The four rules: evidence for an all-clear, the plain program as judge, results under a
tolerance, and culprits confirmed by experiment."""

import dataclasses
import inspect

import equinox
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify

import hlosum
from hlosum.analysis.report import Asks
from hlosum.traces.missed import Missed, Why

X = np.random.default_rng(0).uniform(1, 2, (8, 64)).astype(np.float32)
UNFUSED, FUSED = {"xla_disable_hlo_passes": "fusion"}, {"xla_disable_hlo_passes": ""}


def traced(function, *args, **options):
    return hlosum.trace(function, **options)(*(args or (X,)))[1]


class TestEvidence:
    @pytest.mark.parametrize("asks", Asks)
    def test_a_report_is_inconclusive_until_shown_otherwise(self, asks):
        report = hlosum.Report(asks)
        assert (report.verdict, report.status) == ("inconclusive", 3)
        with pytest.raises(dataclasses.FrozenInstanceError):
            report.symptom = "anything"

    @pytest.mark.parametrize("why", Why)
    def test_a_missed_call_forbids_every_all_clear(self, why):
        whole = traced(jnp.tanh)
        parts = [dataclasses.replace(whole.parts[0], step=i, call=i) for i in range(2)]
        for missed, clear in (([], True), ([Missed("tanh", 2, 2, why, "why not")], False)):
            trace = hlosum.Trace(parts, whole.provenance, missed=missed)
            reports = (
                hlosum.diff(trace, trace),
                hlosum.find_nan(trace),
                hlosum.check_determinism(trace),
            )
            assert [report.status for report in reports] == [0 if clear else 3] * 3
            assert all(clear or "Step 2 of tanh" in str(report) for report in reports)

    @pytest.mark.parametrize("level", ["op", "kernel"])
    @pytest.mark.parametrize("only", [{"include": "op:tanh"}, {"exclude": "."}, {"sites": "0"}])
    def test_results_are_compared_whatever_the_filters(self, level, only):
        def model(x, gain):
            x = lax.cond(gain > 0, jnp.tanh, jnp.cos, x)
            return jax.jit(lambda x: x * gain)(x)

        run = hlosum.trace(model, level=level, **only)
        assert hlosum.diff(run(X, 2.0)[1], run(X, 3.0)[1]).verdict == "different"
        assert hlosum.diff(run(X, 2.0)[1], run(X, 2.0)[1]).verdict == "same"

    @pytest.mark.parametrize(
        "other", [lambda x: x[:3], lambda x: x[:0], lambda x: x[:4].T, lambda x: (x[:4], x[:4])]
    )
    def test_results_of_other_shapes_are_not_the_same(self, other):
        assert hlosum.compare(lambda x: x[:4], X, b=other, rtol=1).verdict == "different"
        assert hlosum.diff(traced(lambda x: x[:4]), traced(other), rtol=1).verdict != "same"

    @pytest.mark.parametrize("name", ["compare", "find_nan", "check_determinism", "capture"])
    def test_options_are_in_the_signature(self, name):
        assert {"level", "include", "strict"} <= set(
            inspect.signature(getattr(hlosum, name)).parameters
        )


def residue(x):
    inverse = 1 / x
    return (1 - x * inverse) * 2.0**24


@pytest.mark.cpu
class TestTheRealProgram:
    @pytest.fixture(autouse=True)
    def needs_a_fused_multiply_add(self):
        if (jax.jit(residue)(X) == jax.jit(residue, compiler_options=UNFUSED)(X)).all():
            pytest.skip("this processor has no fused multiply-add")

    @pytest.mark.parametrize(("plain", "verdict"), [(False, "inconclusive"), (True, "different")])
    def test_a_fusion_that_observing_hides_is_never_the_same(self, plain, verdict, tmp_path):
        traced(residue, plain=plain).save(tmp_path / "a.hsum")
        other = traced(residue, plain=plain, compiler_options=UNFUSED)
        assert hlosum.diff(tmp_path / "a.hsum", other, rtol=1e-4).verdict == verdict
        assert hlosum.compare(residue, X, a=UNFUSED, b=tmp_path / "a.hsum").verdict == verdict

    def test_nor_is_one_that_a_barrier_prevents(self):
        def barred(x):
            inverse = 1 / x
            return (1 - lax.optimization_barrier(x * inverse)) * 2.0**24

        assert hlosum.diff(traced(residue), traced(barred), rtol=1e-4).verdict != "same"

    def test_a_bundle_keeps_the_plain_results(self, tmp_path):
        hlosum.capture(residue, X, to=tmp_path / "b", compiler_options=UNFUSED)
        assert (
            hlosum.replay(tmp_path / "b", compiler_options=FUSED, rtol=1e-4).verdict == "different"
        )

    @pytest.mark.core
    def test_live_it_is_located_at_kernel_level(self):
        report = hlosum.compare(residue, X, b=UNFUSED, rtol=1e-4)
        assert (report.verdict, report.observer_effect) == ("different", True)
        assert "x * inverse" in report.first.text

    def test_set_ups_that_change_nothing_are_the_same_given_the_plain_results(self):
        a, b = (traced(jnp.negative, plain=True, compiler_options=o) for o in (None, UNFUSED))
        assert hlosum.diff(a, b).verdict == "same"


class TestTolerance:
    @pytest.mark.smoke
    def test_an_inner_error_that_no_result_shows_is_no_difference(self):
        def shifted(by):
            return lambda x: jax.nn.softmax(x + by)

        assert hlosum.compare(shifted(1.0), X, b=shifted(2.0), rtol=1e-4).verdict == "same"
        assert hlosum.diff(traced(shifted(1.0)), traced(shifted(2.0)), rtol=1e-4).verdict == "same"
        assert hlosum.compare(shifted(1.0), X, b=shifted(2.0)).verdict == "different"

    @pytest.mark.parametrize(("error", "verdict"), [(2e-3, "different"), (5e-4, "same")])
    def test_one_element_counts_from_ten_times_the_tolerance(self, error, verdict):
        x = np.ones(10**5, np.float32)
        y = np.where(np.arange(x.size) == 7, np.float32(1 + error), x)
        assert hlosum.compare(jnp.negative, x, b=(y,), rtol=1e-4).verdict == verdict

    def test_a_fill_value_does_not_drown_an_error(self):
        def masked(x):
            return jnp.where(jnp.tri(*x.shape, dtype=bool), x, -1e30)

        assert hlosum.compare(masked, X, b=(X * 1.01,), rtol=1e-4).verdict == "different"

    @pytest.mark.parametrize("rtol", [None, 1e-2])
    def test_across_batch_sizes_only_results_count(self, rtol):
        def time_major(x):
            return jnp.abs(x.T.reshape(-1)).reshape(64, -1).T

        assert hlosum.compare(time_major, X, b=(X[:2],), rtol=rtol).verdict == "same"

    def test_a_shape_that_no_argument_explains_is_inconclusive(self):
        report = hlosum.compare(lambda x: x[0], X, b=(lambda x: x[0, :63], (X[:2],)))
        assert report.verdict == "inconclusive"


def layers(slope=0.1, unused=1.0):
    def model(x):
        def layer(h, row):
            h = h + row * jnp.float32(slope)  # culprit
            return jnp.tanh(h), None

        offset = x * unused
        return lax.scan(layer, x[0], x)[0] + jnp.minimum(offset[0], 0)

    return model


class TestExperiments:
    @pytest.mark.core
    @pytest.mark.smoke
    @pytest.mark.parametrize("rtol", [None, 1e-4])
    def test_a_culprit_in_a_loop_is_confirmed_on_the_real_program(self, rtol):
        report = hlosum.compare(layers(), X, b=layers(0.2, unused=2.0), rtol=rtol)
        assert report.first.text.endswith("# culprit") and report.causes[0].certain
        assert report.notes[-1].startswith("Confirmed") and "results agree" in report.notes[-1]

    def test_a_value_that_changes_with_each_trip_is_repaired_on_each(self):
        def looped(squash):
            return lambda x: lax.scan(lambda h, row: (squash(h + row), h), x[0], x)

        report = hlosum.compare(looped(jnp.tanh), X, b=looped(jnp.sin), rtol=1e-4)
        assert report.first.op == "stablehlo.tanh" and report.notes[-1].startswith("Confirmed")

    def test_a_repair_that_does_not_cure_says_so(self):
        report = hlosum.compare(jnp.multiply, X, X, b=(2 * X, 3 * X))
        assert report.notes[-1].startswith("Tried") and "still differ" in report.notes[-1]

    def test_a_nan_is_confirmed_by_making_it_finite(self):
        report = hlosum.find_nan(lambda x: jnp.log(x - 1.5).sum(), X)
        assert report.notes[-1].startswith("Confirmed") and "is finite" in report.notes[-1]

    def test_what_was_only_estimated_is_not_certain(self):
        def cancelling(x):
            return jnp.exp(x) - jnp.exp(X)

        a, b = (
            traced(cancelling, X + np.float32(1e-5)),
            traced(cancelling, (X + 1e-5).astype(jnp.float16)),
        )
        report = hlosum.diff(a, b, rtol=0.1)
        assert report.verdict == "different" and not report.causes[0].certain

    @pytest.mark.parametrize("bit", [22, 30])
    def test_other_options_do_not_excuse_a_widening_convert(self, bit):
        def widened(x):
            return jnp.tanh(x).astype(jnp.float32) * 2

        x, flag = X.astype(jnp.bfloat16), {"xla_allow_excess_precision": False}
        good = traced(widened, x, strict=True)
        fault = hlosum.Fault(next(r.site for r in good.records if "convert" in r.op), bit=bit)
        bad = traced(widened, x, strict=True, fault=fault, compiler_options=flag)
        assert hlosum.diff(good, bad).first.site == fault.site


@pytest.mark.parametrize("plain", [False, True])
def test_rounding_that_filters_made_is_no_alarm(plain):
    a, b = (traced(residue, plain=plain, **only) for only in ({}, {"include": "op:divide"}))
    assert hlosum.diff(a, b).verdict in (("same",) if plain else ("same", "inconclusive"))


@pytest.mark.parametrize(("limit", "verdict"), [(1.5, "found"), (0.5, "inconclusive")])
@pytest.mark.parametrize("library", ["checkify", "equinox"])
def test_a_function_that_raised_is_never_clean(limit, verdict, library):
    def checked(x):
        logs = jnp.log(x - limit)  # culprit
        if library == "equinox":
            return equinox.error_if(x, ~(logs > 0), "not positive")
        checkify.check((logs > 0).all(), "not positive")
        return x

    report = hlosum.find_nan(checked, X)
    assert report.verdict == verdict and "not positive" in str(report)
    assert verdict != "found" or report.first.text.endswith("# culprit")
