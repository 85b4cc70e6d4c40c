"""Random numbers that depend on a seed alone, whatever else the process has drawn."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def derive_seed(*keys: int) -> int:
    """One seed for a tuple such as (run seed, epoch, rank)."""
    return int(np.random.SeedSequence(keys).generate_state(1, np.uint64)[0] >> 1)


@contextmanager
def seeded_init(seed: int) -> Iterator[None]:
    """Build networks from `seed`, and leave torch's global generator as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield
