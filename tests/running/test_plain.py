"""Traces that keep records of the unobserved program's results."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hlosum
from hlosum.formats import array_files, reference
from hlosum.running.plain import with_plain

X = np.random.default_rng(0).standard_normal((3, 256), np.float32)


def fused(a: Any, b: Any, c: Any) -> Any:
    return a * b + c, a.astype(jnp.bfloat16)


def rows(*arrays: Any) -> list[Any]:
    return [reference.measure(array).tolist() for array in arrays]


def kept(trace: hlosum.Trace) -> Any:
    return None if trace.parts[0].plain is None else trace.parts[0].plain.tolist()


@pytest.mark.core
def test_trace_keeps_the_results_of_jit_and_not_the_observed_ones(tmp_path: Path) -> None:
    _, trace = hlosum.trace(fused, plain=True, fault=hlosum.Fault(3, bit=30))(*X)
    trace.save(tmp_path / "a.hsum")
    assert kept(trace) == kept(hlosum.load(tmp_path / "a.hsum")) == rows(*jax.jit(fused)(*X))
    assert kept(hlosum.trace(fused)(*X)[1]) is None
    assert kept(hlosum.trace(fused, plain=True, level="kernel")(*X)[1]) is None


def test_the_plain_run_is_on_copies_of_state_and_a_token_has_zeros() -> None:
    total = jax.new_ref(jnp.zeros(2))

    def step(x: Any) -> Any:
        jax.debug.callback(lambda: None, ordered=True)
        total[...] += x
        return x * 2

    traced = hlosum.trace(step, plain=True, donate_argnums=0)
    for expected in (1, 2):
        out, trace = traced(jnp.ones(2))
        token, *results = kept(trace)
        assert total[...].tolist() == [expected] * 2
        assert not any(token) and results == rows(out, total[...])


def test_run_keeps_them_unless_told_not_to_or_given_a_rewritten_module() -> None:
    module = jax.jit(fused).lower(*X).as_text()
    assert kept(hlosum.run(module, list(X))[1]) == rows(*jax.jit(fused)(*X))
    assert kept(hlosum.run(module, list(X), plain=False)[1]) is None
    assert kept(hlosum.run(hlosum.instrument(module), list(X))[1]) is None


def test_decode_is_given_them_as_arrays_or_as_a_file(tmp_path: Path) -> None:
    rewritten, results = hlosum.instrument(jax.jit(fused).lower(*X)), jax.jit(fused)(*X)
    the_log = hlosum.run(rewritten, list(X))[1].parts[0].words
    array_files.save(tmp_path / "ours.npz", results)
    np.savez(tmp_path / "numpy.npz", *results)
    for plain in (results, tmp_path / "ours.npz", tmp_path / "numpy.npz"):
        assert kept(hlosum.decode(rewritten, the_log, plain=plain)) == rows(*results)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (X[0], "a list of the program's results"),
        ([X[0], X[0]], "has 1 results, but plain has 2"),
        ([X[0, :3]], r"must be float32\[256\], not float32\[3\]"),
        ([X[0].astype(float)], "not float64"),
        ([[[1], [2, 3]]], "cannot be read"),
    ],
)
def test_results_that_do_not_fit_are_refused(arrays: Any, message: str) -> None:
    _, trace = hlosum.trace(jnp.negative)(X[0])
    with pytest.raises(hlosum.InputError, match=message):
        with_plain(trace, arrays)
    assert kept(trace) is None
