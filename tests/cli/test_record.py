import json
import signal
import sys

import pytest

import hlosum
from hlosum.analysis.executions import executions
from hlosum.traces.trace import skim
from tests.cli import ranks
from tests.conftest import ROOT

TRAIN = ROOT / "samples/train.py"
COUNTING = """
import os, resource, signal, sys, time
os.environ["JAX_NUM_CPU_DEVICES"] = "3"
import jax, numpy as np
assert len(jax.devices("cpu")) == 3
step, x = jax.jit(lambda xs: [x * 3 for x in xs]), [np.ones(4, np.float32)] * 100
"""


@pytest.fixture
def record(python, tmp_path):
    def run(folder, *options, script, env=None):
        command = "record", "-o", tmp_path / folder, *options, "--", sys.executable, *script
        return python("-m", "hlosum", *command, env=env)

    return run


@pytest.mark.core
def test_the_script_keeps_its_flags_its_arguments_and_its_status(record, tmp_path):
    script = COUNTING + "step(x); print(sys.argv[1:]); sys.exit(7)"
    ran = record("run", script=["-c", script, "--every", "-o"])
    assert (ran.returncode, ran.stdout, ran.stderr) == (7, "['--every', '-o']\n", "")
    trace = hlosum.load(tmp_path / "run")
    assert trace.complete and len(trace.records) == 200


def test_a_killed_job_keeps_its_finished_steps(record, cli, tmp_path):
    script = COUNTING + "for _ in range(300): step(x)\nos.kill(os.getpid(), signal.SIGKILL)"
    assert record("run", script=["-c", script]).returncode == -signal.SIGKILL
    trace = hlosum.load(tmp_path / "run")
    assert [part.step for part in trace.parts] == list(range(len(trace.parts)))
    assert len(trace.records) == 200 * len(trace.parts) >= 200 * (300 - 17)
    assert not trace.complete
    assert f"{len(trace.parts)} steps from 0" in cli("show", tmp_path / "run", "--limit", 1).out


FILLING = """
resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[1]),) * 2)
for _ in range(12):
    x = step(x)
print(x[0])
"""


@pytest.mark.slow
@pytest.mark.parametrize(("room", "kept"), [(0, 0), (20, 0), (100_000, 3)])
def test_the_job_survives_a_full_disk(record, tmp_path, room, kept):
    ran = record("run", script=["-c", COUNTING + FILLING, room])
    assert (ran.returncode, ran.stdout) == (0, "[531441. 531441. 531441. 531441.]\n")
    assert ran.stderr.startswith("hlosum: recording stopped") and ran.stderr.count("\n") == 1
    trace = hlosum.load(tmp_path / "run")
    assert [part.step for part in trace.parts] == list(range(kept)) and not trace.complete


FAMILY = """
import multiprocessing, os, subprocess, sys
import jax, numpy as np

def load(i):
    return np.asarray(jax.jit(lambda x: x * 2)(np.float32(i)))

def train_step(w, x):
    return w + x

if __name__ == "__main__":
    with multiprocessing.get_context("fork").Pool(2) as pool:
        batches = pool.map(load, range(4), 1)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        batches += pool.map(load, [4])
    w = np.zeros(3, "f")
    for x in batches:
        w = jax.jit(train_step)(w, x)
    evaluate = "import jax; print(jax.jit(abs)(-1.0))"
    print(w, subprocess.check_output([sys.executable, "-c", evaluate]))
"""


@pytest.mark.slow
@pytest.mark.cpu
def test_workers_and_subprocesses_make_one_recording(record, tmp_path):
    (script := tmp_path / "job.py").write_text(FAMILY)
    for folder in "ab":
        ran = record(folder, script=[script])
        assert (ran.returncode, ran.stdout, ran.stderr) == (0, "[20. 20. 20.] b'1.0\\n'\n", "")
    trace = hlosum.load(tmp_path / "a")
    assert [part.table.name for part in trace.parts] == [
        *["<lambda>"] * 5,
        *["train_step"] * 5,
        "abs",
    ]
    assert trace.complete and hlosum.diff(trace, tmp_path / "b").verdict == "same"


UNUSUAL = """
import os, subprocess, sys, warnings
from hlosum import record
import jax
step = jax.jit(lambda x: x * 2)
step(1.0)
with record(sys.argv[1]):
    step(2.0)
step(3.0)
hidden = "import sys; sys.modules['hlosum'] = None; import jax"
subprocess.run([sys.executable, "-c", hidden], check=True)
with warnings.catch_warnings(action="ignore"):
    if not os.fork():
        os._exit(int(step(4.0)))
assert os.waitstatus_to_exitcode(os.wait()[1]) == 8
try:
    os.wait()
except ChildProcessError:
    print("no other child")
"""


@pytest.mark.cpu
def test_what_cannot_be_recorded_runs_all_the_same(record, tmp_path):
    ran = record("outer", script=["-c", UNUSUAL, tmp_path / "inner"])
    assert (ran.returncode, ran.stdout) == (0, "no other child\n"), ran.stderr
    outer, inner = (hlosum.load(tmp_path / name) for name in ("outer", "inner"))
    assert (len(outer.parts), len(inner.parts), inner.complete) == (2, 1, True)
    reasons = [missed.detail for missed in outer.missed]
    assert len(reasons) == 3
    for reason, words in zip(reasons, ["inner", "forked after", "cannot be loaded"], strict=True):
        assert words in reason


@pytest.mark.parametrize(
    ("command", "status", "why"),
    [
        ("PYTHONPATH=. {} -c pass; exit 5", 5, "PYTHONPATH"),
        ("yes | head -c 0; kill -TERM $$", -signal.SIGTERM, "before any jitted call"),
        ("{} -c 'import jax'; exit 0", 0, "no jitted function was called"),
    ],
)
def test_an_empty_recording_is_explained(python, tmp_path, command, status, why):
    shell = "sh", "-c", command.format(sys.executable)
    ran = python("-m", "hlosum", "record", "-o", tmp_path, "--", *shell)
    assert ran.returncode == status and ran.stderr.count("\n") == 1
    assert ran.stderr.startswith("hlosum: nothing was recorded: ") and why in ran.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_memory_is_flat(record, tmp_path):
    script = (
        COUNTING
        + """
for i in range(2000):
    step(x)
    if i in (200, 1999):
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
"""
    )
    early, late = map(int, record("run", script=["-c", script]).stdout.split())
    assert late - early < (tmp_path / "run/process-0.hsum").stat().st_size / 10


def test_a_command_that_does_not_exist(cli, tmp_path):
    status, _, error = cli("record", "-o", tmp_path, "--", "no-such-program")
    assert (status, error) == (2, "hlosum: cannot run no-such-program: No such file or directory\n")


def updated_weight(trace):
    """A kernel that writes one of the step's results."""
    table = trace.tables[0]
    return next(site for site in table.results if table.sites[site].shape == (16, 64))


@pytest.mark.slow
def test_a_fault_in_step_137_of_a_training_run(record, python, tmp_path):
    assert record("a", script=[TRAIN]).stdout == python(TRAIN).stdout != ""
    site = next(r.site for r in hlosum.load(tmp_path / "a").records if "tanh" in r.name)
    record("b", "--fault", f"site={site},step=137,bit=20", script=[TRAIN])
    ran = python("-m", "hlosum", "diff", tmp_path / "a", tmp_path / "b", "--json")
    first = json.loads(ran.stdout)["first"]
    assert (ran.returncode, first["step"], first["site"]) == (1, 137, site)


@pytest.mark.slow
def test_a_fault_on_one_of_eight_devices(record, tmp_path):
    script, env = [TRAIN, "--steps", 4, "--devices", 8], {"JAX_PLATFORMS": "cpu"}
    record("a", script=script, env=env)
    site = updated_weight(hlosum.load(tmp_path / "a"))
    record("b", "--fault", f"site={site},step=2,device=5,bit=20", script=script, env=env)
    assert hlosum.check_replicas(tmp_path / "a").verdict == "same"
    for report in (
        hlosum.diff(tmp_path / "a", tmp_path / "b"),
        hlosum.check_replicas(tmp_path / "b"),
    ):
        assert (report.first.step, report.first.site, report.first.device) == (2, site, 5)


@pytest.mark.slow
def test_a_fault_on_one_device_of_two_processes(tmp_path):
    clean = ranks.recorded(tmp_path / "a")
    assert clean.complete and list(map(len, executions(clean))) == [4, 1] * 3
    assert skim(tmp_path / "a").tally.ran == clean.tally.ran
    assert [(p.device, p.process) for p in clean.parts[:4]] == [(0, 0), (1, 0), (2, 1), (3, 1)]
    fault = f"site={updated_weight(clean)},step=1,device=2,bit=20"
    faulty = ranks.recorded(tmp_path / "b", "--fault", fault)
    for report in hlosum.diff(clean, faulty), hlosum.check_replicas(faulty):
        assert (report.first.step, report.first.device) == (1, 2)
    (tmp_path / "a/process-1.hsum").unlink()
    assert not hlosum.load(tmp_path / "a").complete
