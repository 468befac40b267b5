"""The views of particular verdicts."""

from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hlosum
from tests.analysis.recordings import recording
from tests.exports.page.agreement import agrees
from tests.exports.page.drivers import in_firefox_too
from tests.exports.page.runs import FAULTY, first, training
from tests.verdicts import test_audit, test_ports
from tests.watching import test_watch

pytestmark = pytest.mark.slow


@in_firefox_too
def test_the_heat_map_has_each_measure_of_each_layer_and_step(user):
    def halves(x):
        with jax.named_scope("gate"):
            return jnp.maximum(x, 0).astype(jnp.float16)

    xs = [np.float32([-1, -1, -1, 10.0**step]) for step in range(6)]
    traced = hlosum.trace(halves, include="op:convert")
    user.open(recording(*((step, traced(x)[1]) for step, x in enumerate(xs))))
    row = user.texts(".layers div").index("gate")
    where = {"x": user.plot("#heat").x(3), "y": 15 * row + 7}
    expected = {"rms": "500", "largest": "1000", "zeros": "0.75", "of_limit": "0.01527"}
    for measure, value in expected.items():
        user.choose("#measure", measure)
        layer, step, text = user.tip("#heat .plot", **where).split("\n")
        assert (layer, step, text.split(": ")[1]) == ("gate", "step 3", value)
    greens = [user.colour(step, row)[1] for step in range(5)]
    assert greens == sorted(set(greens)) and user.colour(5, row)[:3] == [226, 40, 60]
    user.click("#heat .plot", **where)
    assert user.value("#step") == "3" and user.details[0]["max"] == "1000"


def test_the_heat_map_of_a_diff_shows_either_run(user):
    user.open(training(), against=training(bit=30))
    where = {
        "x": user.plot("#heat").x(FAULTY),
        "y": 15 * user.texts(".layers div").index("dense") + 7,
    }
    user.choose("#measure", "largest")
    for side, trace in (("a", training()), ("b", training(bit=30))):
        user.choose("#side", side)
        product = first(trace, "dot", step=FAULTY)
        shown = float(user.tip("#heat .plot", **where).split()[-1])
        assert shown == pytest.approx(max(-product.min, product.max), rel=1e-3)


@cache
def audited():
    return hlosum.audit(test_audit.variance, 1000 + test_audit.normal(64, 8))


def test_an_audit_has_its_error_along_the_program(user):
    user.open(report := audited())
    assert "its float64 reference" in user.text("#coverage")
    assert user.selected.startswith(f"#{report.first.site} ") and "culprit" in user.text("#details")
    plot = user.plot("#program-error")
    (lost,) = plot.bars("differs")
    assert lost.at == report.first.site and lost.high == pytest.approx(
        report.causes[0].error, rel=0.2
    )
    assert plot.bars("close") and all(bar.high < 1e-5 for bar in plot.bars("close"))


@cache
def ported():
    port, (stacked, x) = partial(test_ports.scanned, bug="late"), (test_ports.STACKED, test_ports.X)
    return hlosum.compare(port, stacked, x, b=(test_ports.unrolled, (list(stacked), x)), rtol=1e-4)


@in_firefox_too
def test_a_ports_frontier_has_both_sides_lines(user):
    user.open(report := ported())
    ours, theirs = user.texts("#frontier .mark")
    cause = report.causes[0]
    assert f"test_ports.py:{cause.record.line} scale = lax.rsqrt(variance" in ours
    assert f"test_ports.py:{cause.other.line} {cause.other.text}" in theirs
    user.click("#frontier .same")
    assert user.details[0]["error"] == "same" or float(user.details[0]["error"]) < 1e-4
    user.click("#frontier .mark", "scaled =")
    assert user.details[1]["checksum"] == f"{cause.other.checksum:016x}"


@pytest.fixture(scope="session")
def watched(tmp_path_factory):
    """A run with a NaN in step 50, and one with a spike. Their state is measured every 8 steps."""
    folders = [tmp_path_factory.mktemp("watched") / "run" for _ in range(2)]
    for folder, scale in zip(folders, (1.0, 100.0), strict=True):
        with hlosum.watch(folder, every=8):
            test_watch.train(jax.jit(test_watch.update), 60, bad=50, scale=scale)
    return folders


@pytest.mark.cpu
def test_a_watched_run_has_the_verdict_of_its_replay(user, cli, watched):
    user.open(watched[0])
    assert f"log at test_watch.py:{test_watch.LOG_LINE}, in step 50" in user.text("h2")
    assert "has no record in this page" in user.text("#verdict")
    assert user.value("#step") == "50" and user.details[0]["nan"] == "1"
    assert user.plot("#program-range").marked("nan") == [1]
    user.click_at("#program-range", 0)
    assert "argument" in user.selected
    agrees(user, cli, watched[0])
    user.open(hlosum.find_nan(watched[0]))
    assert "log" in user.selected and "culprit" in user.text("#details")


@pytest.mark.cpu
def test_a_spike_is_selected_in_the_heat_map(user, watched):
    user.open(watched[1])
    assert "spike-update-step-50" in user.text("#verdict")
    user.open(hlosum.find_spike(watched[1]))
    assert (user.value("#step"), user.text(".layers .selected")) == ("50", "x")
    bars = user.plot("#steps-range").bars("own")
    assert [bar.at for bar in bars if bar.high > 50] == [50]
