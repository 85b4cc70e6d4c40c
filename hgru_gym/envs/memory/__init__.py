"""The `memory` strategy's reads of the user's past, and features that say how far to trust them."""

from hgru_gym.envs.memory.reads import FEATURES, READS, read_memory

__all__ = ["FEATURES", "READS", "read_memory"]
