"""Pairing two programs' values by their contents, and finding where the pairs end."""
