from __future__ import annotations

import hlosum
from hlosum.formats.sites import ARGUMENT


def argument_names(trace: hlosum.Trace) -> list[str]:
    """Of the last function that ran."""
    return [site.origin.name for site in trace.tables[-1].sites if site.origin.op == ARGUMENT]
