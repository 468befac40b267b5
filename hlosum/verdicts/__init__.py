"""Verdicts on live programs. `driver` has the steps that they all take."""
