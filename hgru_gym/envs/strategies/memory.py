"""The `memory` strategy."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from hgru_gym.envs.memory import FEATURES, READS, read_sessions
from hgru_gym.envs.strategies.base import Strategy

if TYPE_CHECKING:
    from hgru_gym.envs.replay.dynamics import Cursor, Replay

STATE_GAIN = 0.75
READ_GAIN = 2.5


class Memory(Strategy):
    """Rescales the state by the action's first value, and adds the reads by the others."""

    actions, features = {"state": "scales the model's own state"} | READS, FEATURES
    defaults = {"min_sessions": 2}
    precompute = staticmethod(read_sessions)  # type: ignore[assignment]

    def row_floats(self, hidden_size: int) -> int:
        return (len(READS) + 2) * hidden_size

    def apply(self, replay: "Replay", cursor: "Cursor", action: Tensor) -> Tensor:
        mixed = torch.bmm(action[:, None, 1:], replay.table("reads", cursor))[:, 0]
        return torch.add((1 + STATE_GAIN * action[:, :1]) * cursor.state, mixed, alpha=READ_GAIN)
