"""Which op, on which line of my code, first went wrong?

Names are imported on first use, so that reading and comparing traces never loads JAX.
"""

__lazy_modules__ = [
    "hlosum.analysis.diff",
    "hlosum.analysis.replicas",
    "hlosum.analysis.report",
    "hlosum.api.bundles",
    "hlosum.api.comparison",
    "hlosum.api.functions",
    "hlosum.api.modules",
    "hlosum.api.recording",
    "hlosum.api.subjects",
    "hlosum.api.verdicts",
    "hlosum.errors",
    "hlosum.exports.export",
    "hlosum.formats.options",
    "hlosum.formats.reference",
    "hlosum.traces.record",
    "hlosum.traces.trace",
]

from hlosum.analysis.diff import diff
from hlosum.analysis.replicas import check_replicas
from hlosum.analysis.report import Cause, Report
from hlosum.api.bundles import capture, replay
from hlosum.api.comparison import compare
from hlosum.api.functions import trace
from hlosum.api.modules import decode, instrument, run
from hlosum.api.recording import record
from hlosum.api.subjects import Side
from hlosum.api.verdicts import check_determinism, find_nan
from hlosum.errors import CompileError, DeviceError, HlosumError, InputError, LimitError
from hlosum.exports.export import export
from hlosum.formats.options import Fault
from hlosum.formats.reference import checksum
from hlosum.traces.record import Record
from hlosum.traces.trace import Trace, load
from hlosum.version import __version__ as __version__

__all__ = [
    "Cause",
    "CompileError",
    "DeviceError",
    "Fault",
    "HlosumError",
    "InputError",
    "LimitError",
    "Record",
    "Report",
    "Side",
    "Trace",
    "capture",
    "check_determinism",
    "check_replicas",
    "checksum",
    "compare",
    "decode",
    "diff",
    "export",
    "find_nan",
    "instrument",
    "load",
    "record",
    "replay",
    "run",
    "trace",
]
