import pytest

from tests.exports.page.drivers import Chromium, Firefox
from tests.exports.page.user import User


@pytest.fixture(scope="package")  # other tests start playwright too, and it does not nest
def chromium():
    with Chromium.running() as running:
        yield running


@pytest.fixture(scope="package")
def firefox():
    with Firefox.running() as running:
        yield running


@pytest.fixture
def driver(request):
    return request.getfixturevalue(getattr(request, "param", "chromium"))


@pytest.fixture
def user(driver, tmp_path):
    """A script error, a dialog or a request fails the test."""
    yield User(driver, tmp_path)
    assert driver.faults() == []
