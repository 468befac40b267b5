import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh

import hlosum
from tests.conftest import devices
from tests.exports.page.drivers import in_firefox_too
from tests.exports.page.runs import FAULTY, first, training
from tests.exports.programs import spread

pytestmark = pytest.mark.slow


@in_firefox_too
def test_a_click_across_steps_stays_on_the_device(user):
    bad = training(bit=20, count=4)
    user.open(bad, against=training(count=4))
    for plot, step in (("#steps-range", 2), ("#steps-error", 7)):
        user.click_at(plot, step)
        record = first(bad, "dot", step=step, device=2)
        assert "device 2" in user.selected
        assert user.details[0]["checksum"] == f"{record.checksum:016x}"


def test_every_view_keeps_to_the_chosen_device(user):
    user.open(training(bit=20, count=4), against=training(count=4))
    user.choose("#device", 1)
    assert "device 1" in user.selected and user.details[0]["error"] == "same"
    assert {row["device"][0] for row in user.table()} == {"1"}
    assert "device 1" in user.text("#program-error h3")
    own = len(user.plot("#program-error").marked("differs strip"))
    user.click("#toolbar button", "culprit")
    assert user.value("#device") == "2"
    assert len(user.plot("#program-error").marked("differs strip")) > own


@pytest.mark.parametrize("level", ["op", "kernel"])
def test_the_dataflow_leads_through_collectives_to_the_faulty_device(user, level):
    trace = spread(level)
    user.open(trace)
    origin = user.selected
    assert "device 2" in origin and f"first {origin.split(',')[0]} at" in user.text("body")
    user.choose("#device", 0)
    user.click("#viewport")
    user.press("End")
    assert user.selected.startswith(f"#{trace.parts[0].columns.site[-1]} ")
    for _ in range(8):
        if user.selected != origin:
            user.click('#graph [data-at="-1:0"]')
    assert user.selected == origin
    for _ in range(8):
        if user.nodes(-1):
            user.click('#graph [data-at="-1:0"]')
    assert "argument" in user.selected
    user.click("#toolbar button", "culprit")
    assert len([node for node in user.nodes(1) if "reduce" in node or "psum" in node]) == 4


@pytest.mark.parametrize("count", [1, 4])
def test_the_records_that_only_followed_are_in_the_table(user, count):
    user.open(report := hlosum.diff(training(count=count), training(bit=20, count=count)))
    assert f"{report.following} records of this step only followed" in user.texts(".chips li")
    user.choose("#show", "differs")
    user.click("#only")
    assert [row["step"] for row in user.table()] == [[str(FAULTY)]] * (report.following + 1)


@pytest.mark.parametrize("level", ["op", "kernel"])
def test_the_nans_that_only_followed_are_in_the_table(user, level):
    user.open(spread(level))
    assert f"{user.filters['With NaN'] - 1} records only followed" in user.texts(".chips li")


def test_each_device_has_the_operand_that_its_branch_chose(user):
    def own(x):
        return jnp.exp(jax.lax.cond(x[0] > 0, lambda a, _: a, lambda _, b: b, jnp.sin(x), x * x))

    mesh = Mesh(np.array(devices(2)), ("i",))
    mapped = jax.shard_map(own, mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i"))
    user.open(hlosum.trace(mapped)(np.float32([1, -1]))[1])
    for device, chosen, other in ((0, "sine", "multiply"), (1, "multiply", "sine")):
        user.search(f"exponential device {device}")
        user.click("#spacer .row")
        behind = " ".join(user.nodes(-1) + user.nodes(-2))
        assert chosen in behind and other not in behind
