"""The `memory` strategy's reads of the past, and the features that say how far to trust them."""

from hgru_gym.envs.memory.reads import FEATURES, READS, read_sessions, read_timeline
from hgru_gym.envs.memory.timeline import MEMORY_SIZE, Timeline, remembered_sessions

__all__ = [
    "FEATURES",
    "MEMORY_SIZE",
    "READS",
    "Timeline",
    "read_sessions",
    "read_timeline",
    "remembered_sessions",
]
