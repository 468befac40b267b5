"""Both runs are shown, with true numbers, however they differ in length or in program."""

import math

import numpy as np
import pytest

import hlosum
from tests.exports.page.drivers import in_firefox_too
from tests.exports.page.runs import FAULTY, STEPS, first, training

pytestmark = pytest.mark.slow


@in_firefox_too
def test_a_diff_shows_both_runs(user):
    report = hlosum.diff(good := training(), bad := training(bit=30))
    user.open(report)
    records = report.first, report.causes[0].other
    for shown, record in zip(user.details, records, strict=True):
        assert shown["checksum"] == f"{record.checksum:016x}"
        assert [np.float32(shown["min"]), np.float32(shown["max"])] == [record.min, record.max]
    assert user.texts("#details th b") == user.texts("#selected .run b") == ["a", "b"]

    plot, at = user.plot("#program-range"), [r.site for r in good.records].index(report.first.site)
    (bar,) = (bar for bar in plot.bars("b") if bar.at == at)
    size = max(-records[1].min, records[1].max)
    assert size > 1e30 and max(-bar.low, bar.high) == pytest.approx(size, rel=0.1)
    assert all(max(-bar.low, bar.high) < 100 for bar in plot.bars("a"))

    broken = [record for record in bad.records if record.nan_count or record.inf_count]
    user.choose("#show", "non-finite")
    assert [row["checksum"][1] for row in user.table()] == [f"{r.checksum:016x}" for r in broken]
    assert user.filters["With NaN or inf in b"] == len(broken) > 0
    assert user.filters["With NaN or inf in a"] == 0


def test_a_check_shows_each_replica(user):
    trace = training(1, count=4)
    site = trace.records[-1].site
    faulty = training(1, count=4, fault=hlosum.Fault(site, device=2, bit=20))
    user.open(hlosum.check_replicas(faulty))
    checksums = [f"{r.checksum:016x}" for r in faulty.records if r.site == site]
    lines = user.texts("#details tr:has(td)")
    assert len(set(checksums)) == 2 and len(lines) == 4
    for device, (line, checksum) in enumerate(zip(lines, checksums, strict=True)):
        assert line.startswith(f"device {device}") and checksum in line
        assert ("same" in line) == (device != 2)
    user.choose("#show", "differs")
    assert [row["device"] for row in user.table()] == [["2"]]


@pytest.mark.parametrize("bit", [20, 30])
def test_errors_are_drawn_at_their_labels(user, bit):
    user.open(report := hlosum.diff(training(), training(bit=bit)))
    user.click("#only")
    texts = [row["error"][0] for row in user.table()]
    errors = {at: float(text) for at, text in enumerate(texts) if text[0].isdigit()}
    assert next(iter(errors.values())) == pytest.approx(report.causes[0].error, rel=0.01)
    drawn = {bar.at: bar.high for bar in user.plot("#program-error").bars("differs")}
    assert drawn == pytest.approx(errors, rel=0.05)
    bar = user.plot("#steps-error").bars("differs")[0]
    assert (bar.at, bar.high) == (FAULTY, pytest.approx(max(errors.values()), rel=0.05))


@in_firefox_too
def test_nans_and_infs_have_a_line_of_their_own(user):
    bad = training(bit=30)
    user.open(training(), against=bad)
    with_nan = sorted({record.step for record in bad.records if record.nan_count})
    with_inf = sorted({r.step for r in bad.records if r.inf_count and not r.nan_count})
    plot = user.plot("#steps-error")
    assert plot.marked("nan top") == with_nan != []
    assert plot.marked("inf top") == with_inf != []
    assert plot.marked("differs strip") == list(range(FAULTY, STEPS))
    assert all(math.isfinite(bar.high) for bar in plot.bars("differs"))
    user.choose("#show", "nan-b")
    assert {row["error"][0] for row in user.table()} == {"NaNs differ"}


@pytest.mark.parametrize("longer", "ab")
def test_steps_that_one_run_lacks_are_not_called_same(user, longer):
    runs = [training(), training(STEPS // 2)][:: 1 if longer == "a" else -1]
    user.open(runs[0], against=runs[1])
    half = len(training().records) // 2
    assert user.text("#coverage .partial").split("\n")[0] == longer
    assert f"{half} of {2 * half} records compared, in 4 of 8 steps" in user.text("#verdict")
    plot = user.plot("#steps-error")
    assert plot.marked("same strip") == [0, 1, 2, 3]
    assert plot.marked("uncompared strip") == [4, 5, 6, 7]
    user.click_at("#steps-error", 6)
    assert user.details["ab".index(longer)]["checksum"]
    assert f"only in {longer}" in user.text("#details")
    assert user.plot("#program-error").marked("same strip") == []


@in_firefox_too
def test_a_site_is_followed_through_a_function_that_was_compiled_again(user):
    bad = training(bit=20, short=2)
    assert len(bad.tables) == 3
    user.open(bad, against=training(short=2))
    assert [bar.at for bar in user.plot("#steps-range").bars("own a")] == list(range(STEPS))
    for step in (2, 0, FAULTY):
        user.click_at("#steps-range", step)
        assert user.details[0]["checksum"] == f"{first(bad, 'dot', step=step).checksum:016x}"
