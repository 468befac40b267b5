"""Traces of a program that returns its argument, made from arrays with no device."""

from functools import partial

import numpy as np

import hlosum
from hlosum.formats import log, reference
from hlosum.formats.sites import ARGUMENT, Kind, Origin, Site, SiteTable
from hlosum.traces.part import Part


def trace_of(array, rows=log.CURRENT):
    site = Site(Kind.VALUE, Origin(ARGUMENT, "x"), array.shape, array.dtype.name)
    name = f"{array.dtype}{array.shape}"
    table = SiteTable("f", "op", (site,), (0,), 1, True, name, algorithm=rows.algorithm)
    words = np.zeros((log.HEAD + 1, rows.words), np.uint32)
    words[log.HEAD] = reference.measure(array, 0, rows)
    words[0, log.CURSOR] = words[log.HEAD, log.TAG] = 1
    return hlosum.Trace([Part(table, partial(np.asarray, words))], {})
