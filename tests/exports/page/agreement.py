"""Checking a page against `hlosum show --json`."""

import json
from collections import Counter

import numpy as np
import pytest


def printed(cli, path, *options):
    return json.loads(cli("show", path, "--json", *options).out)


def where(record):
    trip = "/".join(map(str, record["iteration"]))
    device = "all" if record["device"] is None else str(record["device"])
    return str(record["step"]), str(record["site"]), trip, device


def listed(user, run):
    """The table's records of one run: where each is, and its values."""
    for row in user.table():
        row = {"step": ["0"], "trip": [""], "device": ["all"]} | row
        own = {name: lines[min(run, len(lines) - 1)] for name, lines in row.items()}
        if own["checksum"]:
            yield (own["step"], own["site"], own["trip"], own["device"]), own


def number(text):
    return np.nan if text == "\N{EN DASH}" else float(text)


def agrees(user, cli, *paths):
    """Every record and every count on the open page is as `show` prints it."""
    for run, path in enumerate(paths):
        shown, rows = printed(cli, path), list(listed(user, run))
        assert Counter(place for place, _ in rows) == Counter(map(where, shown["records"]))
        rows = dict(rows)
        for record in shown["records"]:
            row = rows[where(record)]
            assert row["checksum"] == record["checksum"]
            assert [int(row["nan"]), int(row["inf"])] == [record["nan_count"], record["inf_count"]]
            for name in ("min", "max"):
                value = np.nan if record[name] is None else record[name]
                assert number(row[name]) == pytest.approx(value, rel=1e-3, abs=0, nan_ok=True)
        side, filters = f" in {'ab'[run]}" * (len(paths) > 1), user.filters
        assert filters[side.strip().capitalize() or "All"] == len(shown["records"])
        assert filters[f"With NaN{side}"] == shown["non_finite"]["nan"]["records"]
        either = printed(cli, path, "--non-finite")["records"]
        assert filters[f"With NaN or inf{side}"] == len(either)
