"""Random numbers that depend on a seed alone, whatever else the process has drawn."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

_FLOAT_BITS = 24
_DRAWING = threading.RLock()  # all threads share the global generators


def derive_seed(*keys: int) -> int:
    """Return one seed for a tuple such as (run seed, epoch, rank)."""
    return int(np.random.SeedSequence(keys).generate_state(1, np.uint64)[0] >> 1)


@contextmanager
def seeded_init(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Draw from `seed`, on the CPU and `device`, and leave torch's global generators alone."""
    gpus = [device.index] if device is not None and device.type == "cuda" else []
    with _DRAWING, torch.random.fork_rng(devices=gpus):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            torch.cuda.default_generators[gpu].manual_seed(seed)
        yield


def drawn_index(seeds: Tensor, episodes: Tensor, count: int) -> Tensor:
    """Return a random index below `count` for each pair of seed and episode number."""
    return _scramble(_scramble(seeds) + episodes) % count


def uniforms(seeds: Tensor, episodes: Tensor, steps: Tensor, count: int) -> Tensor:
    """Return uniform draws [n, count] in [0, 1) for each seed, episode number and step."""
    keys = _scramble(_scramble(seeds) + episodes) + steps * count
    words = _scramble(keys[:, None] + torch.arange(count, device=keys.device))
    return (words & (1 << _FLOAT_BITS) - 1) / (1 << _FLOAT_BITS)


def _scramble(values: Tensor) -> Tensor:
    """Apply SplitMix64's mixing function, in wrapping int64 arithmetic."""

    def fold(values: Tensor, bits: int) -> Tensor:
        return values ^ ((values >> bits) & ((1 << 64 - bits) - 1))

    values = fold(values + (0x9E3779B97F4A7C15 - 2**64), 30) * (0xBF58476D1CE4E5B9 - 2**64)
    return fold(fold(values, 27) * (0x94D049BB133111EB - 2**64), 31)
