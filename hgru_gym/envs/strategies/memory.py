"""The `memory` strategy."""

from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from hgru_gym.data.log import offsets, ranges
from hgru_gym.envs.memory import FEATURES, READS, read_sessions
from hgru_gym.envs.strategies.base import Strategy
from hgru_gym.model.trace import Trace

if TYPE_CHECKING:
    from hgru_gym.envs.replay.dynamics import Cursor, Replay

STATE_GAIN = 0.75
READ_GAIN = 2.5


class Memory(Strategy):
    """Rescales the state by the action's first value, and adds the reads by the others."""

    actions, features = {"state": "scales the model's own state"} | READS, FEATURES
    defaults = {"min_sessions": 2}

    def row_floats(self, hidden_size: int) -> int:
        return (len(READS) + 2) * hidden_size

    def precompute(
        self, trace: Trace, sessions: np.ndarray, skipped: np.ndarray
    ) -> dict[str, Tensor]:
        tables = read_sessions(trace, sessions, skipped.clip(min=0))
        if (skipped >= 0).all():
            return tables
        # It takes no decision at a session's start, so any reads will do for that row.
        counts = trace.log.session_lengths[sessions] - skipped.clip(min=0)
        rows = ranges(offsets(counts)[:-1] - (skipped < 0), counts + (skipped < 0))
        tables = {name: table[trace.model.tensor(rows)] for name, table in tables.items()}
        return tables | super().precompute(trace, sessions, skipped)

    def apply(self, replay: "Replay", cursor: "Cursor", action: Tensor) -> Tensor:
        mixed = torch.bmm(action[:, None, 1:], replay.table("reads", cursor))[:, 0]
        return torch.add((1 + STATE_GAIN * action[:, :1]) * cursor.state, mixed, alpha=READ_GAIN)
