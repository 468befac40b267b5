import pytest

import hlosum
from tests.exports import programs
from tests.exports.page.drivers import in_firefox_too
from tests.exports.page.runs import STEPS, training

pytestmark = pytest.mark.slow


@in_firefox_too
def test_search_finds_what_the_page_prints(user):
    user.open(report := hlosum.diff(good := training(), training(bit=20)))
    culprit = report.first

    def having(*names):
        same = (all(getattr(r, x) == getattr(culprit, x) for x in names) for r in good.records)
        return sum(same)

    assert user.search("stablehlo.dot_general") == having("op")
    assert user.search(f"page/runs.py:{culprit.line}") == having("file", "line")
    assert user.search(culprit.name) == user.search(f"#{culprit.site}") == STEPS
    assert user.search(f"{report.causes[0].other.checksum:016x}") == 1
    assert user.search(f"0x{culprit.checksum:016X}"[:10]) == 1
    assert user.search(user.selected + f" step {culprit.step}") == 1
    assert user.search(f"runs.py:{str(culprit.line)[0]}") == 0
    for text in user.texts("#details dd"):
        assert user.search(text) > 0, text


def test_search_finds_trips(user):
    user.open(trace := programs.clean())
    assert user.search("trip 1/2") == sum(r.iteration == (1, 2) for r in trace.records) > 0
