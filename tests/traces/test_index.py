"""A recording's index: a summary that costs the same however long the recording is."""

import io
import shutil
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import hlosum
from hlosum.exports import terminal
from hlosum.exports.query import Query
from hlosum.traces import frames, storage
from hlosum.traces.function import Function
from hlosum.traces.missed import Missed, Why
from hlosum.traces.trace import skim


@pytest.fixture(scope="module")
def write(tmp_path_factory):
    traced = hlosum.trace(lambda x: lax.fori_loop(0, 3, lambda _, x: jnp.sqrt(x), x))
    good, bad = (traced(np.float32([sign, np.inf]))[1] for sign in (1, -1))

    def recording(steps):
        folder = tmp_path_factory.mktemp("recording")
        with open(folder / "process-0.hsum", "wb") as file:
            writer = storage.Writer(file, good.provenance, "run")
            for call in range(steps):
                part = (bad if call % 100 == 70 else good).parts[0]
                if call % 90 == 5:
                    writer.add(Missed("other", call, call, Why.RAISED, "KeyError"))
                else:
                    function = Function("step", number=call % 2)
                    writer.add(replace(part, step=call // 2, call=call, function=function))
            writer.end()
        return folder

    return recording


def shown(trace, show=terminal.show, **query):
    show(trace, Query(limit=10, **query), out := io.StringIO())
    return out.getvalue()


def test_a_recording_cut_at_any_byte_keeps_its_steps_and_an_exact_summary(write, tmp_path):
    whole = (write(300) / "process-0.hsum").read_bytes()
    sizes = [0, 3, 20, *np.random.default_rng(0).integers(len(whole), size=12), len(whole) - 1]
    kept = []
    for size in [*sorted(sizes), len(whole)]:
        (tmp_path / "process-0.hsum").write_bytes(whole[:size])
        trace = hlosum.load(tmp_path)
        assert trace.finished == (size == len(whole))
        for show in terminal.show, terminal.show_json:
            assert shown(skim(tmp_path), show) == shown(trace, show)
        kept.append(len(trace.parts) + len(trace.missed))
    assert kept == sorted(kept) and kept[-2:] == [300, 300] and len(set(kept)) > 10
    assert "step 5 and 3 more of other raised: KeyError" in shown(trace)


@pytest.mark.parametrize("killed", [False, True])
def test_show_reads_no_more_of_a_longer_recording(write, monkeypatch, killed):
    read, real = [], frames.read
    monkeypatch.setattr(frames, "read", lambda *a: (read.append(x) or x for x in real(*a)))
    for steps in 300, 3000:
        file = write(steps) / "process-0.hsum"
        if killed:
            file.write_bytes(file.read_bytes()[:-100])
        read.clear()
        assert "more: --limit 0" in shown(skim(file.parent)) and len(read) < 200


def test_a_filtered_listing_stops_at_its_limit(write):
    assert "at least" in shown(skim(write(300)), non_finite=True).splitlines()[-1]


def test_a_saved_recording_keeps_what_it_missed(write, tmp_path):
    trace = hlosum.load(write(100))
    trace.save(tmp_path / "a.hsum")
    saved = hlosum.load(tmp_path / "a.hsum")
    assert saved.missed == trace.missed != [] and not saved.complete
    assert [part.function for part in saved.parts] == [part.function for part in trace.parts]


def test_saved_traces_in_one_folder_are_separate_runs(write, tmp_path):
    hlosum.load(write(3)).save(tmp_path / "a.hsum")
    shutil.copy(tmp_path / "a.hsum", tmp_path / "b.hsum")
    with pytest.raises(hlosum.InputError, match="separate runs"):
        hlosum.load(tmp_path)
