"""Files of format version 1, which must open in every release. Never make them again.

The program here squares its argument twice, in a loop, on line 3 of model.py. The one in model/ is
that of tests/version2/make.py.
"""

from pathlib import Path

import numpy as np
import pytest

import hlosum
from tests.version2 import frozen

pytestmark = pytest.mark.core
HERE, X = Path(__file__).parent, np.float32([0, -3, 2**40])
TRACES = {
    "trace": lambda: hlosum.load(HERE / "run.hsum"),
    "log": lambda: hlosum.decode(HERE / "rewritten.mlir", HERE / "log.npy"),
    "rewritten": lambda: hlosum.run(HERE / "rewritten.mlir", [X])[1],
    "lowered": lambda: hlosum.run(HERE / "cpu.vhlo", [X])[1],
}


@pytest.mark.parametrize(
    "name", [*list(TRACES)[:3], pytest.param("lowered", marks=pytest.mark.cpu)]
)
def test_the_records_are_whole(name):
    trace = TRACES[name]()
    squares = [r for r in trace.records if (r.name, r.file, r.line) == ("square", "model.py", 3)]
    assert [(r.iteration, r.checksum, r.inf_count, r.zero_count, r.max) for r in squares] == [
        ((0,), 0xAAAB6DA604FE4D85, 0, 1, 2**80),
        ((1,), 0x469B9B0FF5197571, 1, 1, 81),
    ]
    assert trace.complete and len(trace.records) == 16
    assert hlosum.find_nan(trace).first == squares[1]


def test_the_bundle_replays():
    assert hlosum.replay(HERE / "run.hbundle").verdict == "same"


MODEL = HERE / "model"


class TestEachKind(frozen.EachKind):
    folder, first, last = MODEL, 0xA0BE25F8078CB4E8, 0x455F3393E36DB83D


def test_a_record_has_no_rms():
    assert {record.rms for record in hlosum.load(MODEL / "model.hsum").records} == {None}


def test_across_versions_equal_runs_are_inconclusive_and_say_how_to_go_on():
    report = hlosum.diff(MODEL / "model.hsum", HERE.parent / "version2" / "model.hsum")
    assert report.verdict == "inconclusive" and "record it again" in str(report)


def test_across_versions_a_range_that_moved_is_a_difference():
    report = hlosum.diff(MODEL / "nudged.hsum", HERE.parent / "version2" / "model.hsum")
    assert (report.verdict, report.first.op) == ("different", "argument")


def test_a_bundle_says_that_its_recorded_results_stood_in():
    report = hlosum.replay(
        MODEL / "op.hbundle", compiler_options={"xla_allow_excess_precision": False}
    )
    assert report.verdict == "same" and "stood in" in str(report)
