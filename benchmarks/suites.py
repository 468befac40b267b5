"""Other people's test suites, plain and under `hlosum record`: python -m benchmarks.suites

It downloads each library's tests, runs a seeded share of them both ways, and exits with 1 if any
test ends differently. Flax's NNX tests need jax 0.11. This file is also the pytest plug-in.
"""

from __future__ import annotations

import argparse
import json
import os
import random
import resource
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple


class Suite(NamedTuple):
    version: str
    tests: tuple[str, ...]
    helpers: tuple[str, ...] = ()
    in_wheel: bool = True


SUITES = {
    "optax": Suite("0.2.9", ("optax",), ("chex", "toolz", "absl-py")),
    "chex": Suite("0.1.92", ("chex/_src",), ("toolz", "cloudpickle", "absl-py")),
    "flax": Suite(
        "0.12.12", ("tests/core", "tests/linen", "tests/nnx"), ("cloudpickle",), in_wheel=False
    ),
}
_SETTINGS = "HLOSUM_SUITE"
_outcomes: dict[str, str] = {}
_found = Counter[str]()


def pytest_collection_modifyitems(items: list[Any]) -> None:
    seed, share, _ = json.loads(os.environ[_SETTINGS])
    _found["tests"] = len(items)
    items[:] = [x for x in items if random.Random(f"{seed} {x.nodeid}").random() < share]


def pytest_collectreport(report: Any) -> None:
    _found["unimportable"] += report.failed


def pytest_runtest_logreport(report: Any) -> None:
    if report.when == "call" or not report.passed:
        # A failure counts as the same only if it is raised in the same place.
        crash = getattr(report.longrepr, "reprcrash", None)
        place = f" at {os.path.basename(crash.path)}:{crash.lineno}" if crash else ""
        if _outcomes.get(report.nodeid, "passed") == "passed":
            _outcomes[report.nodeid] = report.outcome + place


def pytest_sessionfinish() -> None:
    path = json.loads(os.environ[_SETTINGS])[2]
    Path(path).write_text(json.dumps({"outcomes": _outcomes, **_found}))


def fetched(name: str, cache: Path) -> Path:
    """A folder with the library, its tests and what else they import."""
    suite = SUITES[name]
    folder, pinned = cache / f"{name}-{suite.version}", f"{name}=={suite.version}"
    if not (folder / ".fetched").exists():
        if not suite.in_wheel:
            source = ["--no-binary", name, "--ignore-requires-python", "-d", cache, pinned]
            subprocess.run(["pip", "download", "-q", "--no-deps", *source], check=True)
            with tarfile.open(f"{folder}.tar.gz") as archive:
                archive.extractall(cache, filter="data")
        install = ["uv", "pip", "install", "-q", "-p", sys.executable, "--no-deps", "--target"]
        subprocess.run([*install, folder, *suite.helpers, *[pinned] * suite.in_wheel], check=True)
        (folder / ".fetched").touch()
    return folder


def run(name: str, folder: Path, seed: int, share: float, *front: Any) -> dict[str, Any]:
    shutil.copy(__file__, folder)  # as `suites`: the library may have a `benchmarks` of its own
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    with tempfile.NamedTemporaryFile() as results:
        path = os.pathsep.join([str(folder), str(Path(__file__).parent.parent)])
        added = {"PYTHONPATH": path, "PYTHONHASHSEED": "0"}
        added[_SETTINGS] = json.dumps([seed, share, results.name])
        options = ["-p", "suites", "-p", "no:cacheprovider", "--continue-on-collection-errors"]
        command = [*front, sys.executable, "-m", "pytest", "-q", *options, *SUITES[name].tests]
        with open(folder / ("recorded.log" if front else "plain.log"), "w") as log:
            ended = subprocess.run(
                command, cwd=folder, env=os.environ | added, stdout=log, stderr=log
            )
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        if not (text := results.read()):
            raise SystemExit(f"pytest ended with {ended.returncode}: see {log.name}")
        return json.loads(text) | {
            "status": ended.returncode,
            "cpu": sum(after[:2]) - sum(before[:2]),
        }


def compare(name: str, cache: Path, seed: int, share: float) -> bool:
    import hlosum
    from hlosum.analysis.executions import executions

    folder = fetched(name, cache)
    plain = run(name, folder, seed, share)
    with tempfile.TemporaryDirectory() as to:
        recorded = run(
            name, folder, seed, share, sys.executable, "-m", "hlosum", "record", "-o", to, "--"
        )
        trace = hlosum.load(to)
    ours, theirs = recorded["outcomes"], plain["outcomes"]
    changed = [test for test in theirs.keys() | ours.keys() if ours.get(test) != theirs.get(test)]
    kinds = Counter(outcome.split()[0] for outcome in theirs.values())
    calls = len(executions(trace))
    total = calls + len(trace.missed)
    print(
        f"{name} {SUITES[name].version}: {len(theirs):,} of {plain['tests']:,} tests, {dict(kinds)}"
    )
    print(f"  files that import neither way: {plain['unimportable']}")
    print(f"  outcomes changed: {len(changed)}; exits: {plain['status']}, {recorded['status']}")
    print(f"  calls recorded: {calls:,} of {total:,} ({calls / total:.1%})")
    print(f"  CPU time: {plain['cpu']:.0f} s plain, {recorded['cpu']:.0f} s recorded")
    for why, number in Counter(f"{m.why}: {m.detail[:120]}" for m in trace.missed).most_common(8):
        print(f"  {number:,} {why}")
    for test in sorted(changed):
        print(f"  CHANGED {test}: {theirs.get(test)}, then {ours.get(test)}")
    return not changed and all(plain[key] == recorded[key] for key in ("status", "unimportable"))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.suites", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(SUITES))
    parser.add_argument("--share", type=float, default=0.1, help="of the tests, from 0 to 1")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cache", type=Path, default=Path.home() / ".cache/hlosum/suites")
    given = parser.parse_args()
    if unknown := set(given.names) - set(SUITES):
        parser.error(f"unknown suite {unknown.pop()}: choose from {', '.join(SUITES)}")
    cache = given.cache.absolute()
    cache.mkdir(parents=True, exist_ok=True)
    same = [compare(name, cache, given.seed, given.share) for name in given.names or SUITES]
    sys.exit(not all(same))


if __name__ == "__main__":
    main()
