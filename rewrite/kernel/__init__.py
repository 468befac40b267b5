"""The kernel level, which rewrites XLA's scheduled HLO."""
