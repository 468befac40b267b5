"""A package, so that its tests can share their browsers."""
