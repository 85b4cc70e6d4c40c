"""Sharing the machine's cores with other work."""

import ctypes
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

_USERS_CHOICES = ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT")
_CPU_TIMES = Path("/proc/stat")
_WATCH_SECONDS = 0.25
_MOST_SHARERS = 4  # more would wait for the GIL
_TOLERATED_CORES = 0.3  # other work may take this much of a core that a thread needs


@contextmanager
def sharing_cores() -> Iterator[None]:
    """While other work takes their cores, have torch's threads sleep as they wait, not spin.

    Spinning makes a run on an idle machine faster, and ruins one whose awaited thread has lost
    its core. GNU OpenMP reads its policy only as torch is imported, but it also stops spinning
    while it has more threads than there are cores. So a second team is kept, asleep, for as long
    as cores are short. The number of working threads stays, and so do the results.
    """
    openmp, threads = _gnu_openmp(), torch.get_num_threads()
    if openmp is None or threads == 1 or os.environ.keys() & _USERS_CHOICES:
        yield
        return
    done = threading.Event()

    def crowded() -> bool:
        return _available_cores(done) < threads - _TOLERATED_CORES and not done.is_set()

    def keep_team() -> None:
        # Each member makes one trivial call. The team then lasts as long as this thread.
        openmp.GOMP_parallel(openmp.omp_get_thread_num, None, openmp.omp_get_num_procs() + 1, 0)
        while crowded():
            pass

    def watch() -> None:
        while not done.is_set():
            if crowded():
                keeper = threading.Thread(target=keep_team, daemon=True)
                keeper.start()
                keeper.join()

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()


@contextmanager
def using_threads(count: int) -> Iterator[None]:
    """Set the number of torch's threads for the duration of the block."""
    threads = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def one_thread() -> Any:
    """Use one thread, for operations so small that waking another costs more than it saves."""
    return using_threads(1)


def shared_out(work: Callable[[range], None], parts: range) -> None:
    """Split `parts` among as many threads as torch may use. `work` should release the GIL."""
    count = min(torch.get_num_threads(), len(parts) // 2, _MOST_SHARERS)
    if count <= 1:
        return work(parts)
    with one_thread(), ThreadPoolExecutor(count) as pool:
        list(pool.map(work, (parts[first::count] for first in range(count))))


def _available_cores(done: threading.Event) -> float:
    """Wait a moment. How many of this process's cores were idle, or working for it?"""
    start, before = time.monotonic(), _idle_seconds() + time.process_time()
    done.wait(_WATCH_SECONDS)
    return (_idle_seconds() + time.process_time() - before) / (time.monotonic() - start)


def _idle_seconds() -> float:
    cores = {f"cpu{core}" for core in os.sched_getaffinity(0)}
    rows = (line.split() for line in _CPU_TIMES.read_text().splitlines())
    # The columns are name, user, nice, system, idle and waiting for a disk.
    ticks = sum(int(row[4]) + int(row[5]) for row in rows if row[0] in cores)
    return ticks / os.sysconf("SC_CLK_TCK")


def _gnu_openmp() -> ctypes.CDLL | None:
    """The OpenMP that torch uses, if it is GNU's, as in its builds for Linux."""
    if not os.access(_CPU_TIMES, os.R_OK):
        return None
    # Looking up a name in a library also searches those that it is linked to.
    library = ctypes.CDLL(torch._C.__file__)
    return library if hasattr(library, "GOMP_parallel") else None
