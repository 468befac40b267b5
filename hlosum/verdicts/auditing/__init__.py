"""The experiments behind `audit` and `bisect`."""
