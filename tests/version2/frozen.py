"""What must hold of the files that `make` writes, in whichever version they were written."""

import pytest

import hlosum
from tests.conftest import devices
from tests.version2.make import X


class EachKind:
    """A subclass gives the `folder`, and the checksums of its `first` and its `last` record."""

    def assert_whole(self, trace):
        records = trace.records
        assert (len(records), records[0].checksum, records[-1].checksum) == (
            29,
            self.first,
            self.last,
        )
        assert trace.complete and (records[-1].file, records[-1].line) == ("model.py", 5)

    def test_a_trace_opens_and_is_saved_again(self, tmp_path):
        hlosum.load(self.folder / "model.hsum").save(tmp_path / "again.hsum")
        self.assert_whole(hlosum.load(tmp_path / "again.hsum"))

    @pytest.mark.parametrize(
        ("name", "rtol", "verdict"),
        [("nudged", 1e-2, "same"), ("nudged", 1e-5, "different"), ("moved", 1e-5, "same")],
    )
    def test_traces_diff(self, name, rtol, verdict):
        pair = self.folder / "model.hsum", self.folder / f"{name}.hsum"
        assert hlosum.diff(*pair).first.op == "argument"
        assert hlosum.diff(*pair, rtol=rtol).verdict == verdict

    def test_a_recording_has_its_nan(self):
        first = hlosum.find_nan(self.folder / "recording").first
        assert (first.step, first.line) == (1, 5)

    @pytest.mark.parametrize("source", ["model.hsum", "recording"])
    def test_it_shows_and_exports(self, cli, tmp_path, source):
        assert "model.py:5" in cli("show", self.folder / source).out
        for name in ("page.html", "table.csv"):
            assert cli("export", self.folder / source, "-o", tmp_path / name).status == 0

    @pytest.mark.cpu
    @pytest.mark.parametrize(
        ("name", "verdict"),
        [("op.hbundle", "same"), ("kernel.hbundle", "same"), ("reproducer", "found")],
    )
    def test_it_replays(self, name, verdict):
        assert hlosum.replay(self.folder / name).verdict == verdict

    @pytest.mark.parametrize(
        "name",
        [
            *("calls", "portable"),
            *(pytest.param(name, marks=pytest.mark.cpu) for name in ("native", "sharded")),
            pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.smoke]),
        ],
    )
    def test_a_rewritten_module_runs(self, name):
        devices(4 if name == "sharded" else 1)
        self.assert_whole(hlosum.run(self.folder / f"{name}.vhlo", [X])[1])
