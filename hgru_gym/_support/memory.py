"""Giving freed memory back to the system."""

import ctypes
import gc
import sys


def release_memory() -> None:
    """glibc keeps freed blocks that the next stage cannot use: 0.7 GB after Globo's agent."""
    gc.collect()  # a module and its Trainer hold each other, and with them gigabytes of tables
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)
