import pytest

from tests.exports.page.drivers import Chromium, Firefox
from tests.exports.page.user import User


@pytest.fixture(scope="module")  # other modules start playwright too, and it does not nest
def chromium():
    with Chromium.running() as running:
        yield running


@pytest.fixture(scope="session")
def firefox():
    with Firefox.running() as running:
        yield running


@pytest.fixture(params=["chromium", "firefox"])
def driver(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def user(driver, tmp_path):
    """A script error, a dialog or a request fails the test."""
    yield User(driver, tmp_path)
    assert driver.faults() == []
