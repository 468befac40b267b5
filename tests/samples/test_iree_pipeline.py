import jax
import numpy as np
import pytest

import hlosum
from tests.conftest import ROOT
from tests.exports import programs

pytest.importorskip("iree.compiler")
pytest.importorskip("iree.runtime")
pytestmark = [pytest.mark.slow, pytest.mark.cpu]


def test_the_sample_finds_iree_and_xla_within_rounding(python):
    ran = python("-m", "samples.iree_pipeline", ROOT / "samples/mlir/mlp.mlir", "--rtol", 1e-3)
    assert (ran.returncode, ran.stdout[:5]) == (0, "same:"), ran.stdout + ran.stderr


def test_exact_arithmetic_in_loops_gives_xlas_records_and_a_fault_is_found():
    from samples.iree_pipeline import trace_under_iree

    def inner(i, c):
        return jax.lax.cond(i == 1, lambda c: c * 3, lambda c: c - 0.5, c)

    def f(x):
        return jax.lax.fori_loop(0, 2, lambda _, c: jax.lax.fori_loop(0, 3, inner, c), x)

    inputs = [np.round(programs.X * 8)]
    module = jax.jit(f).lower(*inputs).as_text(debug_info=True)
    under_xla, under_iree = hlosum.run(module, inputs)[1], trace_under_iree(module, inputs)
    assert under_iree.records == under_xla.records
    record = next(r for r in under_xla.records if "multiply" in r.op and r.iteration == (1, 1))
    faulty = hlosum.instrument(module, fault=hlosum.Fault(record.site, (1, 1), bit=3))
    assert hlosum.diff(under_xla, trace_under_iree(faulty, inputs)).first == record
