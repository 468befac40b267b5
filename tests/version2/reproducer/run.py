"""Runs the modules beside this file again, and exits with 1 if the symptom shows."""

import pathlib
import sys

import hlosum

report = hlosum.replay(pathlib.Path(__file__).parent)
print(report)
sys.exit(report.status)
