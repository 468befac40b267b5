import io
import json
import re

import jax
import pytest

import hlosum
from hlosum.exports import terminal
from hlosum.traces.rows import Rows
from hlosum.traces.trace import Trace
from tests.exports import programs
from tests.exports.programs import saved


def strict_json(text):
    return json.loads(text, parse_constant=pytest.fail)


def shown(cli, path, *arguments):
    status, out, err = cli("show", path, "--json", *arguments)
    assert (status, err) == (0, "")
    return strict_json(out)["records"]


def dicts(records):
    return [record.to_dict() for record in records]


@pytest.fixture
def recording(tmp_path, monkeypatch):
    """Three functions, loops, two devices and NaNs, in a folder; and chunks that end mid-part."""
    monkeypatch.setattr(Rows, "CHUNK", 7)
    trace = programs.joined(programs.clean(), programs.sharded(), programs.with_nan())
    return saved(trace, tmp_path).parent, list(trace.records)


@pytest.mark.cpu
def test_the_summary_comes_first(cli, tmp_path):
    trace = programs.with_nan()
    status, out, _ = cli("show", saved(trace, tmp_path))
    summary, table = out.split("\n\n")
    assert status == 0
    assert f"decay at op level: {len(trace.records)} records" in summary
    assert re.search(r"on +cpu, jax", summary)
    assert re.search(
        rf"NaN .* first #\d+ log at programs.py:\d+, trip {programs.NAN_TRIP}", summary
    )
    assert re.findall(r"\b[0-9a-f]{16}\b", table) == [f"{r.checksum:016x}" for r in trace.records]


def test_what_was_skipped_or_lost_is_said(cli, tmp_path):
    path = saved(programs.clean(exclude="cos", capacity=5), tmp_path)
    out = cli("show", path).out
    assert re.search(r"incomplete +\d+ rows did not fit", out)
    assert re.search(r"skipped +1 site: left out by a filter", out)
    summary = strict_json(cli("show", path, "--json").out)
    assert not summary["complete"] and summary["skipped"][0]["op"] == "stablehlo.cosine"


def test_json_holds_each_record(cli, recording):
    path, records = recording
    assert shown(cli, path) == dicts(records)


def test_a_row_says_its_function_step_and_device(cli, recording):
    path, _ = recording
    out = cli("show", path, "--step", 1, "--include", "op:log", "--device", 1).out
    assert re.search(r"\n +log +1 +1 +\d+ +log +float32\[4\] +[0-9a-f]{16} ", out)


@pytest.mark.parametrize(
    ("arguments", "keeps"),
    [
        (["--include", "op:log"], lambda r: "log" in r.op),
        (["--exclude", "while"], lambda r: "while" not in r.name + r.op),
        (["--sites", "2:4"], lambda r: 2 <= r.site <= 4),
        (["--step", 0, "--step", 2], lambda r: r.step != 1),
        (["--device", 1], lambda r: r.device != 0),
        (["--non-finite"], lambda r: r.nan_count or r.inf_count),
    ],
)
def test_filters(cli, recording, arguments, keeps):
    path, records = recording
    expected = list(filter(keeps, records))
    assert 0 < len(expected) < len(records)
    assert shown(cli, path, *arguments) == dicts(expected)
    assert shown(cli, path, *arguments, "--limit", 3) == dicts(expected[:3])


@pytest.mark.parametrize(
    ("arguments", "key"),
    [
        (["op"], lambda r: r.op),
        (["nan"], lambda r: -r.nan_count),
        (["zeros", "--reverse"], lambda r: r.zero_count),
        (["min"], lambda r: (r.min is None, r.min or 0)),
        (["magnitude"], lambda r: 1 if r.min is None else -max(abs(r.min), abs(r.max))),
    ],
)
def test_sorts_are_stable_across_steps(cli, recording, arguments, key):
    path, records = recording
    expected = dicts(sorted(records, key=key))
    assert shown(cli, path, "--sort", *arguments) == expected
    assert shown(cli, path, "--sort", *arguments, "--limit", 4) == expected[:4]


def test_a_limit_says_what_it_left_out(cli, recording):
    path, records = recording
    assert f"... {len(records) - 2} more" in cli("show", path, "--limit", 2).out
    assert "no record matches" in cli("show", path, "--step", 9, "--sort", "max").out


@pytest.mark.parametrize(
    "arguments",
    [["--sort", "x"], ["--reverse"], ["--limit", -1], ["--annotate", "--json"], ["--include", "("]],
)
def test_bad_usage(cli, recording, arguments):
    status, out, err = cli("show", recording[0], *arguments)
    assert (status, out, err.count("\n")) == (2, "", 1)


@pytest.mark.parametrize("arguments", [[], ["--annotate"], ["--json"]])
def test_names_cannot_act_on_the_terminal(cli, tmp_path, arguments):
    trace = programs.joined(programs.renamed(programs.with_nan()), programs.clean())
    out = cli("show", saved(trace, tmp_path), *arguments).out
    assert "[red]{{7*7}}%s" in out
    assert out.replace("\n", "").isprintable()


def test_a_terminal_gets_colour(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("TERM", "xterm")
    for no_color in ("", "1"):
        monkeypatch.setenv("NO_COLOR", no_color)
        terminal.show(programs.with_nan(), out=(out := Terminal()))
        assert bool(re.search(r"\x1b\[31m +4 .* log ", out.getvalue())) != bool(no_color)


def test_annotate_puts_the_telling_trip_beside_each_op(cli, tmp_path):
    trace = programs.with_nan()
    born = next(record for record in trace.records if record.nan_count)
    out = cli("show", saved(trace, tmp_path), "--annotate").out
    line = rf"\n    %{born.site} = log %{born.operands[0]} : float32\[8\] +// {born.checksum:016x} "
    assert re.search(rf"{re.escape(born.text)}{line}.*nan=2  trip 4 \(6 records\)", out)
    assert re.search(r"\n  while {\n    %\d+ = carry", out)
    assert out.endswith(f"return %{trace.tables[0].results[0]}\n}}\n")


def test_annotate_nests_loops_and_says_why_a_site_has_no_record(cli, tmp_path):
    out = cli("show", saved(programs.clean(exclude="cos", capacity=5), tmp_path), "--annotate").out
    assert re.search(r"\n      %\d+ = cosine .* // left out by a filter", out)
    assert re.findall(r"\n( *)}(?=\n)", out) == ["    ", "  ", ""]


@pytest.mark.parametrize("arguments", [[], ["--annotate"], ["--json"], ["--sort", "op"]])
def test_an_empty_trace(cli, tmp_path, arguments):
    status, out, _ = cli("show", saved(Trace([], {}), tmp_path), *arguments)
    assert status == 0 and ("nothing" in out or strict_json(out)["records"] == [])


def test_show_and_export_load_no_jax(python, tmp_path):
    path = str(saved(programs.with_nan(), tmp_path))
    code = f"""
import sys
from hlosum.cli.main import run
assert run(["show", {path!r}]) == 0 and "jinja2" not in sys.modules
assert run(["export", {path!r}, "-o", {path + ".html"!r}]) == 0
assert not {{"jax", "jaxlib", "pandas"}} & set(sys.modules)
"""
    assert python("-c", code).returncode == 0


@pytest.mark.parametrize("level", ["op", "kernel"])
def test_the_first_nan_is_the_first_on_any_device(cli, tmp_path, level):
    function, x = programs.spreading()
    with hlosum.record(tmp_path / "run", level=level):
        jax.jit(function)(x)
    for path in (tmp_path / "run", saved(programs.spread(level), tmp_path)):
        first = strict_json(cli("show", path, "--json").out)["non_finite"]["nan"]["first"]
        assert (first["site"], first["device"]) == (hlosum.find_nan(path).first.site, 2)
