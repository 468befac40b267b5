"""Which op, on which line of my code, first went wrong?

Names are imported on first use, so that reading and comparing traces never loads JAX.
"""

__lazy_modules__ = [
    "hlosum.analysis.diff.traces",
    "hlosum.analysis.report",
    "hlosum.analysis.training.watched",
    "hlosum.errors",
    "hlosum.exports.export",
    "hlosum.formats.options",
    "hlosum.formats.reference",
    "hlosum.recording.recorder",
    "hlosum.running.functions",
    "hlosum.running.modules",
    "hlosum.running.subjects",
    "hlosum.traces.record",
    "hlosum.traces.trace",
    "hlosum.verdicts.audit",
    "hlosum.verdicts.bisection",
    "hlosum.verdicts.bundles",
    "hlosum.verdicts.comparison",
    "hlosum.verdicts.determinism",
    "hlosum.verdicts.nan",
    "hlosum.watching.watcher",
]

from hlosum.analysis.diff.traces import diff
from hlosum.analysis.report import Cause, Report
from hlosum.analysis.training.watched import check_replicas, find_spike
from hlosum.errors import CompileError, DeviceError, HlosumError, InputError, LimitError
from hlosum.exports.export import export
from hlosum.formats.options import Fault
from hlosum.formats.reference import checksum
from hlosum.recording.recorder import record
from hlosum.running.functions import trace
from hlosum.running.modules import decode, instrument, run
from hlosum.running.subjects import Side
from hlosum.traces.record import Record
from hlosum.traces.trace import Trace, load
from hlosum.verdicts.audit import audit
from hlosum.verdicts.bisection import bisect
from hlosum.verdicts.bundles import capture, replay
from hlosum.verdicts.comparison import compare
from hlosum.verdicts.determinism import check_determinism
from hlosum.verdicts.nan import find_nan
from hlosum.version import __version__ as __version__
from hlosum.watching.watcher import watch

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
    "audit",
    "bisect",
    "capture",
    "check_determinism",
    "check_replicas",
    "checksum",
    "compare",
    "decode",
    "diff",
    "export",
    "find_nan",
    "find_spike",
    "instrument",
    "load",
    "record",
    "replay",
    "run",
    "trace",
    "watch",
]
