import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hlosum
from tests.exports.page.drivers import in_firefox_too
from tests.exports.page.runs import FAULTY, training

pytestmark = pytest.mark.slow


@in_firefox_too
def test_the_keyboard_reaches_the_plots_the_dataflow_and_the_headings(user):
    user.open(training(), against=training(bit=20))
    culprit = user.selected
    user.tab_to("#program-error .plot")
    user.press("Home")
    assert user.selected.startswith("#0 argument")
    user.press("ArrowRight", "ArrowRight")
    assert user.selected == culprit

    user.tab_to("#steps-error .plot")
    user.press("ArrowLeft", "+")
    assert user.value("#step") == str(FAULTY - 1) and len(user.plot("#steps-range").labels) == 4
    user.press("Escape", "ArrowRight")
    assert user.plot("#steps-range").labels == [0, 2, 4, 6]

    user.tab_to("#graph [aria-current]")
    user.press("ArrowLeft")
    assert "argument" in user.selected and user.has_focus("#graph [aria-current]")
    user.press("ArrowRight")
    assert user.selected == culprit

    user.tab_to("[data-sort=max]")
    user.press("Enter", "Enter")
    assert user.text("[aria-sort=ascending]") == "max↑" and user.has_focus("[data-sort=max]")
    user.tab_to("#viewport")
    user.press("Home", "ArrowDown")
    assert user.details[0]["checksum"] == user.table(2)[1]["checksum"][0]


@in_firefox_too
def test_a_drag_zooms_the_steps_of_every_plot(user):
    user.open(training(), against=training(bit=20))
    user.drag("#steps-range", 2, 4)
    assert user.plot("#steps-error").labels == user.plot("#heat").labels == [2, 3, 4]
    user.click_at("#steps-error", 3)
    assert user.value("#step") == "3"
    user.click("#steps-error .zoom-out")
    assert user.plot("#steps-range").labels == [0, 2, 4, 6]


def test_and_3_more_opens(user):
    user.open(hlosum.trace(lambda *xs: jnp.concatenate(xs))(*np.eye(7, dtype="f4"))[1])
    assert len(user.nodes(-1)) == 4
    user.click("#graph button", "and 3 more")
    assert len(user.nodes(-1)) == 7 and user.texts(".more") == []


@in_firefox_too
def test_integers_keep_every_digit(user):
    values = np.int32([-(2**31) + 1, 123456789]), np.uint64([2**53 + 1, 2**64 - 1])
    values += (np.int64([-(2**63) + 1, 2**62 + 3]),)
    with jax.enable_x64():
        user.open(hlosum.trace(lambda *xs: [x + x for x in xs])(*values)[1])
    for value in values:
        user.click("#spacer .row", f"argument{value.dtype}")
        assert [user.details[0]["min"], user.details[0]["max"]] == list(map(str, value))
