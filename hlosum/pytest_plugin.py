"""The `hlosum_assert` fixture: a verdict as a test's assertion. See docs/testing.md.

pytest loads this module for every project beside which hlosum is installed, so JAX and NumPy are
imported only when an assertion runs.
"""

from typing import Any

import pytest

_UPDATE = "--hlosum-update"
_WRITTEN = "hlosum_golden"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("hlosum").addoption(
        _UPDATE, action="store_true", help="write the golden traces that are missing or differ"
    )


def pytest_terminal_summary(terminalreporter: Any) -> None:
    # A test's properties are what an xdist worker sends back.
    written = {
        value
        for reports in terminalreporter.stats.values()
        for report in reports
        for key, value in getattr(report, "user_properties", ())
        if key == _WRITTEN
    }
    if written:
        terminalreporter.section("golden traces written")
        terminalreporter.line("\n".join(sorted(written)))


@pytest.fixture
def hlosum_assert(request: pytest.FixtureRequest) -> Any:
    """Asserts that a function or a module is `deterministic`, `finite`, `accurate` and so on."""
    # pytest reads every name of a plugin, which would load a lazy module too.
    from hlosum.cli.assertions import Assertions

    return Assertions(request.node, _UPDATE, _WRITTEN)
