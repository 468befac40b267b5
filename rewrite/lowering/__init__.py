"""From `hlosum.*` calls to a platform's own calls, or to plain StableHLO."""
