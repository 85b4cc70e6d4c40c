"""Sharing the machine's cores with other work."""

import ctypes
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_USERS_CHOICES = ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT")


@contextmanager
def sleeping_threads() -> Iterator[None]:
    """Have torch's idle threads sleep, not spin. The number of threads, and so results, stay.

    GNU OpenMP spins for milliseconds at each barrier, which is ruinous when the awaited thread
    has lost its core. It reads OMP_WAIT_POLICY only as torch is imported, but it also stops
    spinning while it has more threads than there are cores. So a second team is kept asleep.
    """
    openmp = _gnu_openmp()
    if openmp is None or torch.get_num_threads() == 1 or os.environ.keys() & _USERS_CHOICES:
        yield
        return
    done = threading.Event()

    def keep_team() -> None:
        # Each member does one trivial call. The team then lasts as long as this thread.
        members = openmp.omp_get_num_procs() + 1
        openmp.GOMP_parallel(openmp.omp_get_thread_num, None, members, 0)
        done.wait()

    keeper = threading.Thread(target=keep_team, daemon=True)
    keeper.start()
    try:
        yield
    finally:
        done.set()
        keeper.join()


def _gnu_openmp() -> ctypes.CDLL | None:
    """The OpenMP that torch uses, if it is GNU's, as in its builds for Linux."""
    if sys.platform != "linux":
        return None
    # Looking up a name in a library also searches those that it is linked to.
    library = ctypes.CDLL(torch._C.__file__)
    return library if hasattr(library, "GOMP_parallel") else None
