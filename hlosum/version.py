"""The release, which traces and stamps carry."""

__version__ = "0.2.0"
