"""The `memory` strategy's reads of the past, and the features that say how far to trust them."""

from hgru_gym.envs.memory.names import FEATURES, READS
from hgru_gym.envs.memory.reads import read_sessions

__all__ = ["FEATURES", "READS", "read_sessions"]
