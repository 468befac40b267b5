"""One suite for every platform. docs/contributing.md describes `--platform` and the markers."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
from hypothesis import settings

from tests.standin import settings as standin

ROOT = Path(__file__).parent.parent

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


class Ran(NamedTuple):
    status: int
    out: str
    err: str


def pytest_addoption(parser):
    parser.addoption(
        "--platform",
        choices=["cpu", "cuda"],
        default="cuda" if shutil.which("nvidia-smi") or standin.is_active() else "cpu",
        help="where programs run; cuda is the GPU, or else the stand-in",
    )
    parser.addoption(
        "--passed", type=Path, metavar="FILE", help="leave out what passed in this output of -rp"
    )


def pytest_configure(config):
    os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
    if config.option.platform == "cpu":
        os.environ["JAX_PLATFORMS"] = "cpu"
    elif shutil.which("nvidia-smi"):
        os.environ.update(standin.ON_CUDA, XLA_PYTHON_CLIENT_PREALLOCATE="false")
    else:
        os.environ.setdefault("STANDIN_DEVICES", "8")
        standin.activate()


def pytest_report_header(config):
    return f"platform: {config.option.platform}{', on the stand-in' * standin.is_active()}"


def pytest_collection_modifyitems(config, items):
    on_cuda = config.option.platform == "cuda"
    elsewhere = {"cpu" if on_cuda else "gpu", "hardware" if standin.is_active() else "standin"}
    misfits = {item for item in items if any(map(item.get_closest_marker, elsewhere))}
    if config.option.passed:
        lines = set(config.option.passed.read_text().splitlines())
        misfits |= {item for item in items if f"PASSED {item.nodeid}" in lines}
    config.hook.pytest_deselected(items=list(misfits))
    items[:] = [item for item in items if item not in misfits]


@pytest.fixture(autouse=True)
def on_the_chosen_platform(request, monkeypatch):
    """Fails a test that was meant for CUDA, and ran programs only on the CPU."""
    if request.config.option.platform == "cpu":
        yield
        return
    from hlosum.running.program import Program

    used, execute = set(), Program.execute

    def noted(self, *args, **kwargs):
        used.add(self.devices[0].platform)
        return execute(self, *args, **kwargs)

    monkeypatch.setattr(Program, "execute", noted)
    yield
    assert used != {"cpu"}, "the test fell back to the CPU: mark it `cpu` if it has to"


def devices(count):
    """The first devices of the chosen platform. A machine with too few skips the test."""
    import jax

    if jax.device_count() < count:
        pytest.skip(f"needs {count} devices")
    return jax.devices()[:count]


def search_path(*folders):
    """A PYTHONPATH that keeps the stand-in."""
    return os.pathsep.join(filter(None, [*map(str, folders), os.environ.get("PYTHONPATH")]))


@pytest.fixture
def cli(capsys):
    """Run an `hlosum` command in this process."""
    import jax

    from hlosum.cli.main import run

    jax.devices()  # or `compile` would keep the later tests off the GPU

    return lambda *arguments: Ran(run(list(map(str, arguments))), *capsys.readouterr())


@pytest.fixture
def python():
    """Run Python in a fresh process that imports this checkout: python("-m", "hlosum", ...)."""

    def run(*arguments, env=None, **keywords):
        return subprocess.run(
            [sys.executable, *map(str, arguments)],
            env=os.environ | {"PYTHONPATH": search_path(ROOT)} | (env or {}),
            **{"capture_output": True, "text": True, "timeout": 300} | keywords,
        )

    return run
