"""Choosing a torch device and its threads, and computing whatever state the host program has set.

Importing this module also makes torch safe to use in a forked child process.
"""

import ctypes
import gc
import os
import platform
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch

from hgru_gym.errors import InputError, require

_DEVICE_TYPES = ("cpu", "cuda")
_ACCELERATOR_BATCHES = 8
_MOST_SHARERS = 4  # more threads would wait for the GIL

# A forked child inherits OpenMP's thread pool without its threads, and would hang in it.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))


def resolve_device(device: str | torch.device) -> torch.device:
    """Return `device` once it is known to work. `auto` is a CUDA GPU if there is one."""
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    require(
        not str(device).startswith("mps"),
        "Apple's MPS has no float64, which hgru-gym needs: use 'cpu' or 'auto'.",
    )
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError) as error:
        cause = str(error).splitlines()[0]
        raise InputError(f"Device {device!r} cannot be used ({cause}): try 'auto'.") from error


@contextmanager
def full_precision() -> Iterator[None]:
    """Switch off the calling thread's autocast, in a `with` block or as `@full_precision()`."""
    enabled = [name for name in _DEVICE_TYPES if torch.is_autocast_enabled(name)]
    for name in enabled:
        torch.set_autocast_enabled(name, False)
    try:
        yield
    finally:
        for name in enabled:
            torch.set_autocast_enabled(name, True)


@contextmanager
def torch_defaults() -> Iterator[None]:
    """Compute in float32, with gradients and without autocast, whatever the host has set.

    The default dtype belongs to the whole process, so other threads see it change meanwhile.
    """
    dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        with torch.inference_mode(False), full_precision():
            yield
    finally:
        if dtype != torch.float32:  # otherwise another thread's block may have restored the host's
            torch.set_default_dtype(dtype)


def batch_size(on_cpu: int, device: torch.device) -> int:
    """Return `on_cpu`, which fits a CPU's cache, or a larger batch that keeps a GPU busy."""
    return on_cpu if device.type == "cpu" else on_cpu * _ACCELERATOR_BATCHES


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


def release_memory() -> None:
    """Free unreachable objects, and return the heap's free pages to the system.

    glibc keeps those pages otherwise, which adds a third to the peak of a run on a large log.
    """
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
