"""Watching a job cheaply, and replaying the step that goes wrong."""
