import numpy as np
import pytest

import hlosum
from tests.exports import programs


def test_numpy_columns_are_the_records_fields():
    trace = programs.joined(programs.with_nan(), programs.sharded())
    columns, missing = trace.to_numpy(), {"device": -1, "line": -1, "min": np.nan, "max": np.nan}
    missing["rms"] = np.nan
    assert set(columns.pop("function")) == {"decay", "log"}
    assert columns["checksum"].dtype == np.uint64 and len(columns) == 17
    for name, values in columns.items():
        fields = [getattr(record, name) for record in trace.records]
        np.testing.assert_equal(
            values.tolist(), [missing.get(name) if x is None else x for x in fields]
        )


def test_a_data_frame_has_missing_values():
    pytest.importorskip("pandas")
    trace = programs.sharded()
    frame = trace.to_pandas()
    assert frame["device"].isna().tolist() == [r.device is None for r in trace.records]
    assert frame["checksum"].tolist() == [r.checksum for r in trace.records]


def test_an_empty_trace_has_no_rows():
    assert hlosum.Trace([], {}).to_numpy() == {}
