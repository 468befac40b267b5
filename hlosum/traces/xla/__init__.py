"""The checksum logs that XLA itself writes, read as traces."""
