"""The plugin, as a project that uses it sees it."""

import os
import sys

import jax
import jax.numpy as jnp
import pytest

import hlosum
from hlosum.cli.assertions import Assertions

pytest_plugins = ["pytester"]

PLUGIN = ("-p", "hlosum.pytest_plugin")
UPDATE = "--hlosum-update"
MODEL = """
import jax.numpy as jnp
import numpy as np
import pytest

X = np.linspace(1, 2, 64, dtype=np.float32)

def model(x):
    y = jnp.sin(x)
    return y * 2
"""
ONE = "def test_model(hlosum_assert): hlosum_assert.matches_golden(model, X)"


@pytest.fixture
def project(pytester, monkeypatch):
    """Writes a test module and runs it. The plugin is named, whether or not it is installed."""
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    # pytester would unload what the inner run imported, and extension modules load only once.
    monkeypatch.setattr("_pytest.pytester.SysModulesSnapshot.restore", lambda self: None)

    def run(tests, *arguments, model=MODEL, folder="."):
        root = pytester.path / folder
        root.mkdir(exist_ok=True)
        (root / "test_it.py").write_text(f"{model}\n{tests}\n", encoding="utf-8")
        sys.modules.pop("test_it", None)
        options = "--import-mode=importlib", "--assert=plain", f"--rootdir={root}"
        return pytester.runpytest_inprocess(*PLUGIN, *options, root / "test_it.py", *arguments)

    return run


@pytest.fixture
def goldens(pytester):
    return lambda: sorted(path for path in pytester.path.glob("**/goldens/**/*") if path.is_file())


@pytest.fixture
def check(request):
    return Assertions(request.node, "--hlosum-update", "written")


def drifting(x):
    """Each run adds another number."""
    noise = jax.pure_callback(
        lambda: jnp.float32(int.from_bytes(os.urandom(3))), jax.ShapeDtypeStruct((), "float32")
    )
    return x + noise


def test_finite(check):
    assert check.finite(jnp.log, 1.0).verdict == "clean"
    with pytest.raises(AssertionError, match=r"(?s)^found: .*stablehlo.log.*jnp.log\(x - 2\)"):
        check.finite(lambda x: jnp.log(x - 2), 1.0)


def test_deterministic(check):
    assert check.deterministic(jnp.sin, 1.0, runs=2).verdict == "same"
    with pytest.raises(AssertionError, match=r"^different: "):
        check.deterministic(drifting, 1.0, runs=3)


def test_inconclusive_is_not_a_pass(check):
    _, trace = hlosum.trace(lambda x: jnp.sin(x) + 1, capacity=1)(1.0)
    for assertion in (check.finite, check.deterministic):
        with pytest.raises(AssertionError, match=r"^inconclusive: "):
            assertion(trace)


def test_a_missing_golden_fails_and_says_how_to_make_it(project, goldens):
    result = project(ONE)
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines([f"E *no golden trace goldens/test_it/test_model.hsum*{UPDATE}"])
    assert not goldens()


@pytest.mark.core
def test_an_edit_fails_at_its_line_until_the_golden_is_updated(project):
    result = project(ONE, UPDATE)
    result.stdout.fnmatch_lines(["*golden traces written*", "goldens/test_it/test_model.hsum"])
    project(ONE).assert_outcomes(passed=1)

    edited = MODEL.replace("sin", "cos")
    result = project(ONE, model=edited)
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["E *different: *cosine at *test_it.py:9", f"E *{UPDATE}"])
    result.stdout.no_fnmatch_line("*pytest_plugin.py*")

    project(ONE, UPDATE, model=edited).assert_outcomes(passed=1)
    project(ONE, model=edited).assert_outcomes(passed=1)


@pytest.mark.parametrize("result", ["y * 2 + 1", "y", "y * 2, y", "(y * 2)[:8]", "-(y * 2)"])
def test_another_result_does_not_pass(project, result):
    project(ONE, UPDATE)
    project(ONE, model=MODEL.replace("y * 2", result)).assert_outcomes(failed=1)


def test_a_golden_survives_a_move_and_names_no_folder(project, pytester, goldens):
    project(ONE, UPDATE, folder="here")
    [golden] = goldens()
    assert {record.file for record in hlosum.load(golden).records} <= {None, "test_it.py"}
    assert os.fsencode(pytester.path) not in golden.read_bytes()

    (pytester.path / "here").rename(pytester.path / "there")
    project(ONE, folder="there", model="\n\n" + MODEL).assert_outcomes(passed=1)


def test_an_update_replaces_only_what_differs(project, goldens):
    project(ONE, UPDATE)
    [golden] = goldens()
    content, inode = golden.read_bytes(), golden.stat().st_ino
    project(ONE, UPDATE).stdout.no_fnmatch_line("*golden traces written*")
    assert golden.stat().st_ino == inode

    golden.write_bytes(content[:-9])
    project(ONE).stdout.fnmatch_lines(["E *test_model.hsum is damaged*"])
    project(ONE, UPDATE).assert_outcomes(passed=1)
    assert golden.read_bytes() == content

    project(ONE.replace("X)", "X, level='kernel')"), UPDATE).assert_outcomes(passed=1)
    assert hlosum.load(golden).tables[0].level == "kernel"


@pytest.mark.parametrize(
    "call",
    ["model, X, capacity=1", "__import__('tests.test_pytest_plugin', fromlist='_').drifting, X"],
)
def test_a_run_that_could_never_match_leaves_the_golden_alone(project, goldens, call):
    project(ONE, UPDATE)
    before = goldens()[0].read_bytes()
    result = project(ONE.replace("model, X", call), UPDATE)
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["E *test_model.hsum was not written*"])
    assert [golden.read_bytes() for golden in goldens()] == [before]


def test_a_tolerance_passes_rounding_and_no_more(project):
    project(ONE, UPDATE)
    for arguments, outcome in [
        ("X * 1.000001", "failed"),
        ("X * 1.000001, rtol=1e-4", "passed"),
        ("X * 1.01, rtol=1e-4", "failed"),
    ]:
        project(ONE.replace("X)", f"{arguments})")).assert_outcomes(**{outcome: 1})


def test_each_assertion_has_its_own_safe_file(project, pytester, goldens):
    tests = """
import hlosum
NAMES = ["a", "A", "a/b", "a:b", "../../up", "é", "x" * 300, "x" * 301, ""]
traced = hlosum.trace(model)

@pytest.mark.parametrize("name", NAMES)
def test_ids(hlosum_assert, name):
    hlosum_assert.matches_golden(traced(X + NAMES.index(name))[1])

def test_several(hlosum_assert):
    for index, name in enumerate([None, None, "2", *NAMES]):
        hlosum_assert.matches_golden(traced(X + index)[1], golden=name)

class TestClass:
    def test_several(self, hlosum_assert):
        hlosum_assert.matches_golden(traced(-X)[1])
"""
    project(tests, UPDATE).assert_outcomes(passed=11)
    project(tests).assert_outcomes(passed=11)
    assert len({path.name.lower() for path in goldens()}) == 22
    assert {path.parent for path in goldens()} == {pytester.path / "goldens" / "test_it"}


def test_a_name_used_twice_is_compared_even_in_an_update(project):
    tests = """
def test_model(hlosum_assert):
    hlosum_assert.matches_golden(model, X, golden="one")
    hlosum_assert.matches_golden(model, X + 1, golden="one")
"""
    project(tests, UPDATE).stdout.fnmatch_lines(["E *different: *argument x*"])


@pytest.mark.slow
def test_xdist_workers_write_the_goldens_of_a_serial_run(project, pytester, python):
    tests = """
@pytest.mark.xdist_group("group")
@pytest.mark.parametrize("shift", range(4))
def test_model(hlosum_assert, shift): hlosum_assert.matches_golden(model, X + shift)
"""
    project(tests).assert_outcomes(failed=4)
    ran = python("-m", "pytest", *PLUGIN, "-p", "xdist.plugin", "-n2", "--dist=loadgroup", UPDATE)
    assert ran.stdout.count("goldens/test_it/test_model-") == 4, ran.stdout
    project(tests, "-W", "ignore").assert_outcomes(passed=4)


@pytest.mark.skipif(sys.version_info < (3, 15), reason="imports are not lazy")
def test_the_entry_point_loads_without_jax_or_numpy(pytester, python, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    installed = pytester.mkdir("hlosum-0.dist-info")
    (installed / "METADATA").write_text("Name: hlosum\nVersion: 0\n")
    (installed / "entry_points.txt").write_text("[pytest11]\nhlosum = hlosum.pytest_plugin\n")
    pytester.makepyfile(
        "import sys\ndef test_it(hlosum_assert): assert not {'jax', 'numpy'} & set(sys.modules)"
    )
    ran = python("-m", "pytest", "-p", "hlosum", UPDATE)
    assert "1 passed" in ran.stdout, ran.stdout + ran.stderr
