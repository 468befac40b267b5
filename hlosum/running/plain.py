"""Keeping the unobserved program's results in a trace, since observing can change them."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hlosum.errors import InputError, one_line
from hlosum.formats import array_files, dtypes, reference
from hlosum.formats.sites import NONE, Site
from hlosum.running.state import host_array
from hlosum.traces.trace import Trace


def with_plain(trace: Trace, arrays: Sequence[Any]) -> Trace:
    """A copy of the trace of one run that also has a record of each of `arrays`.

    They are the results of the program as it runs unobserved, in order, without its tokens.
    """
    if len({(part.call, part.step, part.table) for part in trace.parts}) != 1:
        raise InputError("plain results belong to one run, and this trace is not of one run")
    if not isinstance(arrays, list | tuple):
        raise InputError(f"plain is a list of the program's results, not {type(arrays)}")
    table = trace.parts[0].table
    places = [i for i, site in enumerate(table.results) if site != NONE and table.sites[site].dtype]
    if len(arrays) != len(places):
        raise InputError(
            f"the program has {len(places)} results, but plain has {len(arrays)}: "
            "give all the results of the original module, which has no log"
        )
    first = copy.copy(trace.parts[0])
    first.plain = np.zeros((len(table.results), table.rows.words), np.uint32)
    for number, (place, given) in enumerate(zip(places, arrays, strict=True)):
        array = _checked(number, given, table.sites[table.results[place]])
        first.plain[place] = reference.measure(array, 0, table.rows)
    parts = [first, *trace.parts[1:]]
    return Trace(parts, trace.provenance, finished=trace.finished, missed=trace.missed)


def _checked(number: int, given: Any, site: Site) -> NDArray[Any]:
    dtype = dtypes.BY_NAME[site.dtype]
    try:
        array = array_files.named(host_array(given), dtype)
    except (ValueError, TypeError) as error:
        raise InputError(f"plain result {number} cannot be read: {one_line(error)}") from None
    # A device's piece does not say how large the whole array is.
    if array.dtype != dtype.numpy or not (site.per_device or array.shape == site.shape):
        raise InputError(
            f"plain result {number} must be {site.dtype}{list(site.shape)}, "
            f"not {array.dtype}{list(array.shape)}"
        )
    return array
