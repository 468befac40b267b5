"""Stated limits. Each lies far above real use, and below where jaxlib or the host gives out."""

import os

NESTING = 100
"""Regions and calls, or tuples, inside one another. XLA overflows its stack near twice this."""

BRACKETS = 1000
"""Brackets open at once in MLIR text. Its parser recurses on each."""

PARSE_SECONDS, PARSE_BYTES = 20, 2**28
"""What reading a binary module or HLO may take, beyond an allowance in proportion to its size."""

CPU_DEVICES = 1024
"""The most that the command line creates for a partitioned module."""

SITES = 8_000_000
"""Sites in one program, counting a function's once for each call of it."""

LOG_ROWS = 2**24
"""Rows of one log (2 GiB). A longer run overflows, and its trace is incomplete."""

DECODED_BYTES = 2**32
"""The largest value in which a flipped bit is looked for. The search takes seconds there."""

REPAIR_BYTES = 2**28
"""The largest value, over all its trips, that is given to the other side to confirm a culprit."""

FILE_BYTES = 2**31 - 1
"""A module, or a site table once decompressed: what protobuf can address."""

MEMORY = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
"""A module's arguments, seeded or decompressed, and anything read from a pipe."""
