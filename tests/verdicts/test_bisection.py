import json
import math
import os
import signal

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import hlosum
from hlosum.errors import CompileError
from hlosum.running.subjects import Call
from hlosum.verdicts.auditing import changes, search
from hlosum.verdicts.auditing.trials import Trials

X = np.random.default_rng(0).uniform(1, 5, 64).astype(np.float32)


def mass(energy, momentum):
    return jnp.sqrt(energy * energy - momentum * momentum)


def smooth(signal):
    trimmed = lax.pad(jnp.tanh(signal), 0.0, [(0, 0, 1), (-2, 0, 0)])
    return jnp.exp(lax.reduce_window(trimmed, 0.0, lax.add, (1, 3), (1, 1), ((0, 0), (2, 0))))


@pytest.mark.cpu
def test_the_fix_cures_plain_jit_and_goes_into_the_reproducer(tmp_path):
    assert np.isnan(jax.jit(mass)(X, X.copy())).any()
    report = hlosum.bisect(mass, X, X.copy())
    assert (report.verdict, report.fix) == ("found", {"xla_disable_hlo_passes": "fusion"})
    assert (jax.jit(mass, compiler_options=report.fix)(X, X.copy()) == 0).all()
    manifest = json.loads((report.reproducer(tmp_path) / "reproducer.json").read_text())
    assert manifest["fix"] == report.fix


@pytest.mark.cpu
@pytest.mark.core
def test_a_real_miscompile_is_found_in_the_releases_that_have_it():
    signal = X[None, :32] - 3
    is_wrong = not np.allclose(jax.jit(smooth)(signal), smooth(signal), rtol=1e-4)
    assert is_wrong == (jax.__version_info__ < (0, 12))
    audited, report = hlosum.audit(smooth, signal), hlosum.bisect(smooth, signal)
    assert [cause.kind for cause in audited.causes] == ["miscompile"] * is_wrong
    assert report.fix == ({"xla_disable_hlo_passes": "algsimp"} if is_wrong else None)
    assert report.verdict == ("found" if is_wrong else "clean")


@pytest.mark.cpu
@pytest.mark.slow
def test_an_option_of_the_users_is_undone_and_the_others_are_kept():
    def finite_part(x):
        return jnp.where(jnp.isnan(logarithm := jnp.log(x - 3)), 0, logarithm)

    given = {"xla_cpu_enable_fast_math": True, "xla_cpu_fast_math_honor_nans": False}
    given |= {"xla_cpu_fast_math_honor_infs": False, "xla_allow_excess_precision": False}
    assert np.isnan(jax.jit(finite_part, compiler_options=given)(X)).any()
    fix = hlosum.bisect(finite_part, X, compiler_options=given).fix
    assert len(fix.items() - given.items()) == 1 and fix.keys() == given.keys()
    assert np.isfinite(jax.jit(finite_part, compiler_options=fix)(X)).all()


@pytest.mark.slow
def test_a_program_that_loses_its_own_digits_is_not_the_compilers_fault():
    report = hlosum.bisect(lambda x: jnp.log(1 + x), X * 1e-7)
    assert (report.verdict, report.fix) == ("inconclusive", None)


@pytest.mark.slow
def test_a_trial_that_aborts_costs_nothing_and_every_listed_option_exists():
    subject = Call(jnp.sin, (X,), {}).subject()
    with Trials(subject) as trials:
        options = changes.applied(changes.cautious(subject.platform), {})
        np.testing.assert_allclose(trials.results(options)[0], np.sin(X), atol=1e-5)
        os.kill(trials._child.pid, signal.SIGABRT)
        with pytest.raises(CompileError, match="ended with status"):
            trials.results({})
        with pytest.raises(CompileError, match="xla_nonsense"):
            trials.results({"xla_nonsense": True})
        assert (trials.results({})[0] == subject.plain()[0]).all()


@pytest.mark.parametrize("needed", [{0}, {700}, {1023}, {3, 900}, {5, 6, 7}])
def test_the_search_takes_trials_logarithmic_in_the_passes(needed):
    trials = []

    def cures(chosen):
        trials.append(chosen)
        return needed <= set(chosen)

    assert set(search.fewest(range(1024), cures)) == needed
    assert len(trials) <= len(needed) * (math.log2(1024) + 1)
