"""Random numbers that depend on a seed alone, whatever else the process has drawn."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def derive_seed(*keys: int) -> int:
    """One seed for a tuple such as (run seed, epoch, rank)."""
    return int(np.random.SeedSequence(keys).generate_state(1, np.uint64)[0] >> 1)


@contextmanager
def seeded_init(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Draw from `seed`, on the CPU and `device`, and leave torch's global generators alone."""
    gpus = [device.index] if device is not None and device.type == "cuda" else []
    with torch.random.fork_rng(devices=gpus):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            torch.cuda.default_generators[gpu].manual_seed(seed)
        yield
