import os

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import hlosum
from hlosum.traces import storage

pytestmark = pytest.mark.core


@pytest.fixture(scope="module")
def trace():
    def function(x):
        inner = lambda h, _: (lax.fori_loop(0, 2, lambda _, h: jnp.sqrt(h - 1), h), None)  # noqa: E731
        return lax.scan(inner, x, length=3)[0], jnp.uint32(2**32 - 1) + x.astype(jnp.uint32)

    return hlosum.trace(function)(np.float32([0, 9, 1e9]))[1]


def test_a_trace_comes_back_whole(trace, tmp_path):
    trace.save(tmp_path / "a.hsum")
    loaded = hlosum.load(tmp_path / "a.hsum")
    assert loaded.records == trace.records and loaded.complete
    assert [r.text for r in loaded.records] == [r.text for r in trace.records]
    assert loaded.provenance == trace.provenance
    stored, sites = loaded.tables[0].sites, trace.tables[0].sites
    assert (stored[5], stored[-1], tuple(stored)) == (sites[5], sites[-1], sites)
    assert {"jax", "device", "xla_flags"} <= set(loaded.provenance)


def test_records_are_a_sequence(trace):
    records = list(trace.records)
    assert trace.records[-1] == records[-1] and trace.records[9:2:-3] == records[9:2:-3]
    assert [r.iteration for r in records if "sqrt" in r.op] == [
        (i, j) for i in range(3) for j in (0, 1)
    ]
    assert (records[-1].max, type(records[-1].max)) == (2**32 - 1, int)
    with pytest.raises(IndexError):
        trace.records[len(records)]


def test_a_loaded_trace_can_be_saved_over_its_file(trace, tmp_path):
    trace.save(path := tmp_path / "a.hsum")
    hlosum.load(path).save(path)
    assert hlosum.load(path).records == trace.records


def test_a_failed_save_leaves_the_old_file(trace, tmp_path, monkeypatch):
    (path := tmp_path / "a.hsum").write_bytes(b"precious")
    monkeypatch.setattr(storage.Writer, "end", lambda *a, **k: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        trace.save(path)
    assert path.read_bytes() == b"precious" and os.listdir(tmp_path) == ["a.hsum"]


def test_a_newer_format_asks_for_an_upgrade(trace, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(storage, "VERSION", 3)
        trace.save(tmp_path / "a.hsum")
    with pytest.raises(hlosum.InputError, match=r"version 3.*upgrade hlosum"):
        hlosum.load(tmp_path / "a.hsum")
