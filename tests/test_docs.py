"""Runs each page's `sh` and `python` blocks in order, in a folder that has only `samples/`.

A command that ends in `# exits with N` must. `console` blocks need a download, a GPU or an
installation, and are not run. A `python` block that starts with `# NAME.py` is saved, not run.
"""

import os
import re
import shlex
import subprocess
import sys

import pytest
import typer

import hlosum
from hlosum.cli.main import app
from tests.conftest import ROOT, search_path
from tests.standin import settings as standin

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
QUICK = ("README", "find-a-nan", "pipeline", "checksum")
BLOCK = re.compile(r"^```(sh|python)\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.stem, marks=() if page.stem in QUICK else pytest.mark.slow)
        for page in PAGES
        if BLOCK.search(page.read_text())
    ],
)
def test_the_examples_run(page, tmp_path, monkeypatch):
    if "\nimport torch\n" in page.read_text():
        pytest.importorskip("torch")
    if page.stem == "audit" and standin.is_active():
        pytest.skip("the stand-in has no float64 products")
    (tmp_path / "samples").symlink_to(ROOT / "samples")
    monkeypatch.chdir(tmp_path)
    names, interpreter = {}, shlex.quote(sys.executable)
    aliases = f'hlosum() {{ {interpreter} -m hlosum "$@"; }}; '
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    env = os.environ | {
        "PYTHONPATH": search_path(ROOT),
        "PATH": path,
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    env["PYTEST_PLUGINS"] = "hlosum.pytest_plugin"
    for number, (language, code) in enumerate(BLOCK.findall(page.read_text())):
        if language == "python":
            saved = re.match(r"# (\w+\.py)\n", code)
            (file := tmp_path / (saved[1] if saved else f"example{number}.py")).write_text(code)
            if not saved:
                exec(compile(code, file, "exec"), names)
            continue
        for line in code.splitlines():
            expected = re.search(r"# exits with (\d)", line)
            ran = subprocess.run(["bash", "-c", aliases + line], env=env, capture_output=True)
            assert ran.returncode == (int(expected[1]) if expected else 0), (line, ran.stderr)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    prose = BLOCK.sub("", page.read_text())
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / (path or page.name)
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]


def test_the_references_leave_nothing_out():
    api, cli = ((ROOT / f"docs/{name}.md").read_text() for name in ("api", "cli"))
    assert [name for name in hlosum.__all__ if not re.search(rf"`(hlosum\.)?{name}\b", api)] == []
    commands = typer.main.get_command(app).commands
    words = {max(p.opts, key=len) for command in commands.values() for p in command.params}
    words = {word for word in words if word.startswith("--")} | {f"hlosum {c}" for c in commands}
    assert [
        word for word in words if word not in cli + (ROOT / "docs/reports.md").read_text()
    ] == []
