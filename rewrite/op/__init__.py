"""The op level, which rewrites StableHLO."""
