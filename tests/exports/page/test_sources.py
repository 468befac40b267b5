"""Pages of traces from other formats, processes and platforms."""

from pathlib import Path

import pytest

import hlosum
from tests.cli.ranks import recorded
from tests.exports import programs
from tests.exports.page.agreement import agrees
from tests.exports.page.drivers import in_firefox_too
from tests.exports.page.runs import FAULTY, training

pytestmark = pytest.mark.slow
TESTS = Path(__file__).parents[2]


@pytest.mark.parametrize("name", ["run.hsum", "model/model.hsum", "model/recording"])
def test_version_1_is_whole(user, cli, name):
    user.open(path := TESTS / "version1" / name)
    agrees(user, cli, path)


def test_traces_with_little_to_show(user, tmp_path):
    user.open(hlosum.Trace([], {}))
    assert user.text("h2") == "No records"
    hlosum.export(programs.with_nan(), tmp_path / "dump", "xla")
    user.open(tmp_path / "dump")
    assert "nan" not in user.text("#head") and user.texts("#program-range") == []
    assert len(user.table()) == len(hlosum.load(tmp_path / "dump").records)


@pytest.fixture(scope="session")
def of_two_processes(tmp_path_factory):
    a, b = (tmp_path_factory.mktemp("ranks") / name for name in "ab")
    site = recorded(a).tables[0].results[0]
    recorded(b, "--fault", f"site={site},step=1,device=2,bit=20")
    return a, b


@pytest.mark.cpu
@in_firefox_too
def test_two_processes(user, cli, of_two_processes):
    a, b = of_two_processes
    user.open(a, against=b)
    assert "device 2" in user.selected and user.value("#step") == "1"
    assert len(user.texts("#details th button")) == 4
    agrees(user, cli, a, b)
    user.choose("#function", 1)
    assert "abs" in user.text("#program-range h3")


@pytest.mark.gpu
@pytest.mark.parametrize("count", [1, 4])
def test_cuda(user, cli, tmp_path, count):
    runs = training(count=count), training(bit=30, count=count)
    a, b = (programs.saved(run, tmp_path, f"{n}.hsum") for n, run in enumerate(runs))
    user.open(a, against=b)
    assert "cpu" not in user.text("header") and user.value("#step") == str(FAULTY)
    assert "culprit" in user.text("#details") and len(user.nodes(-1)) == 2
    agrees(user, cli, a, b)
