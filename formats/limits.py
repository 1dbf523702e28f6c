"""Limits on what a file may ask for. They are far above real models."""

import os

MAX_NESTING = 64
"""Of regions, and of lists within an attribute."""
MAX_DIMENSIONS = 32
MAX_PROGRAM_BYTES = 1 << 30
MAX_MICRO_BATCHES = 1 << 16


def memory_bytes() -> int:
    """The machine's memory. Asking for more may succeed at first, and end the process when it is used."""
    try:
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    except (AttributeError, ValueError, OSError):
        return 1 << 40


def show_bytes(count: int) -> str:
    return f"{count / 2**30:,.1f} GiB" if count < 1 << 60 else f"2^{count.bit_length() - 1} bytes"
