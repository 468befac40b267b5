"""One state, which every view shows and the address holds."""

import pytest

from tests.exports import programs
from tests.exports.page.drivers import in_firefox_too
from tests.exports.page.runs import FAULTY, training

pytestmark = pytest.mark.slow


def seen(user):
    controls = ("#step", "#device", "#show", "#search", "#measure", "#side")
    plots = [user.plot(name).labels for name in ("#program-error", "#steps-range")]
    return [user.selected, user.details, user.table(10), plots, *map(user.value, controls)]


@in_firefox_too
def test_a_reload_a_link_and_back_restore_everything(user):
    user.open(training(count=4), against=training(bit=20, count=4))
    history = [seen(user)]
    for act in (
        lambda: user.click_at("#steps-error", 6),
        lambda: user.choose("#device", 1),
        lambda: user.choose("#show", "differs"),
        lambda: user.search("float32 &#%+"),
        lambda: user.click("[data-sort=max]"),
        lambda: user.drag("#steps-range", 3, 7),
        lambda: user.drag("#program-error", 1, 4),
        lambda: user.choose("#measure", "zeros"),
    ):
        act()
        if (now := seen(user)) != history[-1]:
            history.append(now)
    assert len(history) == 8  # the search left nothing to sort
    address = user.address
    user.reload()
    assert seen(user) == history[-1]
    for expected in [*history[-2:3:-1], *history[4::-1]]:
        user.back()
        assert seen(user) == expected
    user.visit(address)
    assert seen(user) == history[-1]


def test_typing_a_search_is_one_step_back(user):
    user.open(training())
    everything = user.count
    user.click("#search")
    user.press(*"dot_g")
    assert user.count < everything
    user.back()
    assert (user.value("#search"), user.count) == ("", everything)


def test_a_row_of_another_step_takes_the_plots_there(user):
    user.open(training(), against=training(bit=20))
    assert f"step {FAULTY}" in user.text("#program-error h3")
    user.search("step 2")
    user.click("#spacer .row", "dot_general")
    assert user.value("#step") == "2" and "step 2" in user.text("#program-error h3")
    assert user.plot("#program-error").marked("differs strip") == []


def test_the_selected_row_stays_in_view(user):
    user.open(training(), against=training(bit=20))
    selected, checksum = user.selected, user.details[0]["checksum"]
    for act in (
        lambda: user.click("[data-sort=min]"),
        lambda: user.search("argument"),
        lambda: user.search(""),
        lambda: user.drag("#program-range", 8, 12),
        lambda: user.click("#program-range .zoom-out"),
    ):
        act()
        assert user.selected == selected and checksum in user.text("#selected")


@pytest.mark.parametrize(
    "address",
    [
        "record=99999&step=-1&device=7&zoom=9-2&steps=0-99&function=4&sort=__proto__&show=float",
        "record=1e1&measure=constructor&side=%3Cimg%20src%3Dx%3E&only=%",
    ],
)
def test_an_address_that_makes_no_sense_gives_the_start(user, address):
    user.open(training(), against=training(bit=20))
    start = seen(user)
    user.visit(f"{user.address}#{address}")
    assert seen(user) == start


@in_firefox_too
def test_names_and_addresses_stay_text(user):
    a, b = (programs.renamed(trace) for trace in (programs.clean(), programs.faulty()))
    user.open(programs.joined(a, a), against=programs.joined(a, b))
    user.tip("#program-range .plot")
    for part in ("h1", "h2", ".source", "#details", "#graph", "#spacer", "#tip"):
        assert "<img src=x onerror=alert" in user.text(part)
    assert "{{7*7}}" in user.text(".layers")
    assert "\u202e" not in user.text("body")
    user.visit(f"{user.address}#search=<img src=x onerror=alert(1)>")
    assert user.value("#search") == "<img src=x onerror=alert(1)>" and user.count > 0
    assert user.texts("img") == []
