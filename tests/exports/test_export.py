import csv
import html
import json
from urllib.parse import quote

import jax.numpy as jnp
import pytest

import hlosum
from hlosum.exports.edges import edges_of
from hlosum.exports.export import export
from hlosum.traces.flow import Flow
from hlosum.traces.trace import Trace
from tests.exports import browser, programs
from tests.exports.programs import saved

FORMATS = ["html", "perfetto", "model-explorer", "csv", "xla", "xla-binary"]


def table(subject, folder, **keywords):
    export(subject, folder / "out.csv", **keywords)
    with open(folder / "out.csv", newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_csv_holds_each_record(tmp_path):
    trace = programs.joined(programs.clean(), programs.sharded(), programs.with_nan())
    for row, record in zip(table(trace, tmp_path), trace.records, strict=True):
        fields = record.to_dict() | {"iteration": list(record.iteration) or None}
        texts = {name: "" if value is None else str(value) for name, value in fields.items()}
        assert row == {"function": row["function"], "mark": row["mark"]} | {
            name: texts[name] for name in row if name in texts
        }


def test_the_nan_origin_is_marked(tmp_path):
    marked = [row for row in table(programs.with_nan(), tmp_path) if row["mark"]]
    assert [(r["mark"], r["op"], r["iteration"]) for r in marked] == [
        ("culprit", "stablehlo.log", f"[{programs.NAN_TRIP}]")
    ]


def test_a_diff_marks_the_culprit_in_its_step(tmp_path):
    a = programs.joined(*[programs.clean()] * 4)
    b = programs.joined(programs.clean(), programs.faulty(), programs.clean())
    rows = table(a, tmp_path, against=b)
    (culprit,) = (row for row in rows if row["mark"] == "culprit")
    assert (culprit["site"], culprit["step"]) == (str(programs.fault().site), "1")
    assert culprit["checksum"] != culprit["other_checksum"]
    assert 0.01 < float(culprit["relative_error"]) < 0.2
    statuses = {step: {r["status"] for r in rows if r["step"] == step} for step in "0123"}
    assert statuses == {"0": {"same"}, "1": {"same", "differs"}, "2": {"same"}, "3": {"unmatched"}}


def test_within_a_tolerance_is_not_called_same(tmp_path):
    rows = table(hlosum.diff(programs.clean(), programs.faulty(), rtol=0.9), tmp_path)
    assert {r["status"] for r in rows if r["checksum"] != r["other_checksum"]} == {"close"}


def test_an_op_that_only_b_has_is_shown_in_b(tmp_path):
    a = hlosum.trace(lambda x: jnp.sin(jnp.exp(x)))(programs.X)[1]
    b = hlosum.trace(lambda x: jnp.sin(jnp.floor(jnp.exp(x))))(programs.X)[1]
    rows = table(a, tmp_path, against=b)
    assert [(r["op"].split(".")[-1], r["status"], r["mark"]) for r in rows[1:]] == [
        ("exponential", "same", ""),
        ("floor", "unmatched", "culprit"),
        ("sine", "differs", ""),
    ]


@pytest.mark.parametrize("text", [programs.HOSTILE, "+1", "-1", "@a", " =1", "\t=1"])
def test_no_cell_is_a_formula(tmp_path, text):
    trace = programs.renamed(programs.clean(), text)
    rows = table(trace, tmp_path)
    assert len(rows) == len(trace.records)
    for name in ("function", "op", "file", "name"):
        assert rows[0][name].isprintable() and rows[0][name][0] in "'\\"
        assert text[1:5] in rows[0][name]


@pytest.mark.parametrize(
    "options", [{}, {"exclude": "op:cos|mul"}, {"exclude": "op:while"}, {"level": "kernel"}]
)
def test_edges_agree_with_the_analysis(options):
    columns = programs.clean(**options).parts[0].columns
    flow, edges = Flow(columns), edges_of(columns)
    assert len(edges.user)
    for i in range(len(columns)):
        expected = flow.upstream(flow.node(i), lambda _: True)[0]
        assert set(edges.operand[edges.user == i]) == set(expected)


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_from_the_command_line(cli, tmp_path, format):
    hostile = programs.renamed(programs.with_nan())
    traces = [programs.joined(hostile, programs.sharded()), Trace([], {})]
    traces.append(programs.clean(exclude="cos", capacity=5))
    for i, trace in enumerate(traces):
        path, out = saved(trace, tmp_path), tmp_path / f"out{i}"
        assert cli("export", path, "--format", format, "-o", out) == (0, "", "")
        assert cli("export", path, "--format", format, "--against", path, "-o", f"{out}b")[0] == 0
        assert out.stat().st_size


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-o", "kept.bin"], "implies no format"),
        (["-o", "kept.bin", "--format", "pdf"], "unknown format 'pdf': choose from html"),
        (["-o", "a.hsum", "--format", "csv"], "would be overwritten"),
        (["-o", "kept.bin", "--format", "csv", "--against", "none.hsum"], "No such file"),
        (["-o", ".", "--format", "xla"], "not an empty folder"),
        (["-o", "kept.bin", "--format", "xla"], "not an empty folder"),
    ],
)
def test_bad_usage_loses_nothing(cli, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    saved(programs.clean(), tmp_path)
    (tmp_path / "kept.bin").write_text("kept")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    status, _, err = cli("export", "a.hsum", *arguments)
    assert status == 2 and message in err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def explorer_file(folder):
    export(programs.clean(), folder / "graph.json", "model-explorer", against=programs.faulty())
    return (folder / "graph.json").read_text()


def test_model_explorer_data_names_the_nodes_of_its_graph(tmp_path):
    document = json.loads(explorer_file(tmp_path))
    nodes = {node["id"]: node for node in document["graphs"][0]["nodes"]}
    assert set(document["results"]) <= set(nodes)
    assert {e["sourceNodeId"] for n in nodes.values() for e in n["incomingEdges"]} <= set(nodes)
    culprit = str(programs.fault().site)
    assert {"key": "mark", "value": "culprit"} in nodes[culprit]["attrs"]
    assert document["results"][culprit]["value"] == 2 and document["results"]["0"]["value"] == 0


@pytest.mark.slow
def test_model_explorer_itself_opens_it(tmp_path):
    app = browser.web_app("model_explorer", "web_app")
    adapter = {"id": "builtin_json", "name": "JSON", "fileExts": ["json"], "type": "adapter"}
    answers = {"/api/v1/read_text_file": {"content": explorer_file(tmp_path)}}
    answers["/api/v1/get_extensions"] = [adapter]
    query = {"models": [{"url": "/graph.json"}], "nodeData": ["/graph.json"]}
    with browser.chromium() as chromium:
        page = browser.serving(chromium, app, answers)
        page.goto(f"{browser.ORIGIN}/?data={quote(json.dumps(query))}")
        page.get_by_text("op node count").wait_for(timeout=60_000)
        page.get_by_text("Aggregated stats").wait_for()
        assert "differing records" in page.inner_text("body")


def test_notebooks_show_traces_and_reports_with_names_as_text():
    trace = programs.renamed(programs.with_nan())
    other = programs.renamed(programs.faulty())
    report = hlosum.diff(programs.renamed(programs.clean()), other)
    for page, record in (
        (trace._repr_html_(), trace.records[0]),
        (report._repr_html_(), report.first),
    ):
        assert f"{record.checksum:016x}" in page
        assert "<img" not in page and "<img src=x" in html.unescape(page)
    assert f"{len(trace.records) - 20} more" in trace._repr_html_()
