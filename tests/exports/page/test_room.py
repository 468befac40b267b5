"""Traces that are too long for a page."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hlosum
from hlosum.exports.page import keeping
from tests.exports.page.drivers import in_firefox_too
from tests.exports.page.runs import FAULTY, STEPS, training

pytestmark = pytest.mark.slow


@in_firefox_too
def test_a_long_loop_keeps_its_nans_and_marks_its_gaps(user, monkeypatch):
    def countdown(x):
        return jax.lax.scan(lambda c, _: (c - 1, jnp.sqrt(c)), x, length=1000)[1].sum()

    monkeypatch.setattr(keeping, "ROWS", 1500)
    user.open(trace := hlosum.trace(countdown)(np.float32(899.5))[1])
    broken = [record for record in trace.records if record.nan_count]
    assert f"of {len(trace.records):,} rows" in user.text(".warning")
    assert user.count == len(trace.records) and "trip 900" in user.selected
    assert "trip 899" in " ".join(user.nodes(-1) + user.nodes(-2))
    user.choose("#show", "nan")
    assert user.count == len(broken) == len(user.table())

    plot = user.plot("#program-range")
    gaps, drawn = plot.marked("lacking"), [bar.at for bar in plot.bars("a")]
    assert len(gaps) > 100 and min(drawn) < 20 and max(drawn) > len(trace.records) - 50
    (gap, *_) = (at for at in gaps[20:] if min(abs(np.subtract(drawn, at))) > 60)
    assert user.tip_at("#program-range", gap) == "Not in this page"


def test_counts_cover_the_rows_that_the_page_lacks(user, monkeypatch):
    bad = training(bit=30)
    monkeypatch.setattr(keeping, "ROWS", 20)
    user.open(training(), against=bad)
    broken = sum(bool(record.nan_count or record.inf_count) for record in bad.records)
    user.choose("#show", "non-finite")
    assert user.count == broken > len(rows := user.table())
    assert user.text("#lacking") == f"This page holds {len(rows)} of them."
    user.search("dot_general")
    assert user.text("#lacking") == "Only the rows in this page were searched."


def test_the_culprits_step_keeps_every_device(user, monkeypatch):
    good = training(count=4)
    each = len(good.records) // STEPS
    monkeypatch.setattr(keeping, "ROWS", 4 * each)
    user.open(good, against=training(bit=20, count=4))
    user.click("#only")
    assert len(user.table()) == each and user.plot("#program-error").marked("lacking") == []
    plot = user.plot("#steps-range")
    assert [bar.at for bar in plot.bars("a pale")] == list(range(STEPS))
    gaps = plot.marked("lacking")
    assert gaps and FAULTY not in gaps
    user.click_at("#steps-range", gaps[0])
    assert f"lacks {user.selected}" not in user.text("#details")
    assert f"{each} rows not in this page" in user.text("#details")
    user.go_to_step(FAULTY)
    assert "culprit" in user.text("#details h3")
