"""Keeping freed memory within a stage, and giving it back after."""

import ctypes
import gc
import sys

import numpy as np

_KEPT_BLOCK = 31 << 20  # glibc learns from freed blocks of up to 32 MB


def keep_freed_memory() -> None:
    """glibc holds on to twice the largest block that was freed. With less, it can return a step's
    tensors to the system after every step, and page faults then add 60% to the agent's stage."""
    np.empty(_KEPT_BLOCK, np.uint8)


def release_memory() -> None:
    """glibc keeps freed blocks that the next stage cannot use: 0.7 GB after Globo's agent."""
    gc.collect()  # a module and its Trainer hold each other, and with them gigabytes of tables
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)
