"""The file itself, without a browser."""

import re

import hlosum
from hlosum.analysis.training import history
from hlosum.formats import limits
from tests.exports import programs


def page_of(subject, folder):
    hlosum.export(subject, folder / "report.html")
    return (folder / "report.html").read_text("utf-8")


def test_the_page_gives_the_verdict_and_needs_no_network(tmp_path):
    report = hlosum.diff(programs.clean(), programs.faulty())
    text = page_of(report, tmp_path)
    assert '<span class="badge">different</span>' in text
    assert f">programs.py:{report.first.line}</span><code>return jax.lax.fori_loop(" in text
    assert not re.search(r"https?:|\b(src|href)=|url\((?!#)|@import", text)


def test_an_incomplete_trace_says_so(tmp_path):
    text = page_of(programs.clean(exclude="cos", capacity=5), tmp_path)
    assert '<span class="badge">inconclusive</span>' in text and "Trace is incomplete" in text


def test_a_recording_too_long_for_a_heat_map_still_has_a_page(tmp_path, monkeypatch):
    monkeypatch.setattr(history, "_CELL_BYTES", limits.MEMORY)
    text = page_of(programs.joined(programs.clean(), programs.clean()), tmp_path)
    assert "There is no map of layers by steps: 2 steps of" in text
