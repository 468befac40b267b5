import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hlosum


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("verdicts")
    lowered = jax.jit(lambda x: jnp.log(x) * 2).lower(np.ones(8, np.float32))
    (folder / "log.mlir").write_text(lowered.as_text(debug_info=True))
    np.savez(folder / "ones.npz", np.ones(8, np.float32))
    for name, options in {"a": {}, "b": {"seed": 1}, "lossy": {"capacity": 1}}.items():
        hlosum.run(folder / "log.mlir", **options)[1].save(folder / f"{name}.hsum")
    return folder


@pytest.mark.parametrize(
    ("command", "status", "verdict", "op"),
    [
        ("diff a.hsum a.hsum", 0, "same", None),
        ("diff a.hsum b.hsum", 1, "different", "argument"),
        ("diff a.hsum lossy.hsum", 3, "inconclusive", None),
        ("nan a.hsum", 1, "found", "stablehlo.log"),
        ("nan log.mlir", 1, "found", "stablehlo.log"),
        ("nan log.mlir --inputs ones.npz", 0, "clean", None),
        ("nan lossy.hsum", 3, "inconclusive", None),
        ("check log.mlir --runs 2", 0, "same", None),
        ("check a.hsum", 3, "inconclusive", None),
    ],
)
def test_the_status_is_the_verdict(cli, files, monkeypatch, command, status, verdict, op):
    monkeypatch.chdir(files)
    ran = cli(*command.split(), "--json")
    answer = json.loads(ran.out)
    assert (ran.status, answer["verdict"]) == (status, verdict)
    assert (answer["first"] and answer["first"]["op"]) == op


@pytest.mark.parametrize(
    "command",
    [
        "diff a.hsum log.mlir",
        "diff a.hsum b.hsum --rtol -1",
        "diff a.hsum b.hsum --html a.hsum",
        "nan a.hsum --seed 1",
        "nan missing.hsum",
        "check log.mlir --runs 1",
        "replay a.hsum",
        "replay .",
    ],
)
def test_bad_input_gets_one_line(cli, files, monkeypatch, command):
    monkeypatch.chdir(files)
    status, out, err = cli(*command.split())
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert "internal error" not in err


def test_capture_then_replay(cli, files, tmp_path):
    assert cli("capture", files / "log.mlir", "-o", tmp_path / "b", "--level", "kernel").status == 0
    assert cli("replay", tmp_path / "b").out.startswith("same")


def test_a_reproducer_and_a_page_are_written(cli, files, tmp_path):
    page = tmp_path / "nan.html"
    assert cli("nan", files / "log.mlir", "--reproducer", tmp_path, "--html", page).status == 1
    assert "stablehlo.log" in page.read_text()
    assert cli("replay", tmp_path).status == 1


@pytest.mark.skipif(sys.version_info < (3, 15), reason="imports are not lazy")
def test_saved_traces_need_no_jax(python, files):
    script = (
        "import sys; from hlosum.cli.main import run; "
        "assert run(['diff', 'a.hsum', 'b.hsum']) == run(['nan', 'a.hsum']) == 1; "
        "assert run(['check', 'a.hsum']) == 3; assert 'jax' not in sys.modules"
    )
    ran = python("-c", script, cwd=files)
    assert ran.returncode == 0, ran.stderr
