"""The thesis's two strategies."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from hgru_gym.envs.strategies.base import Strategy

if TYPE_CHECKING:
    from hgru_gym.envs.replay.dynamics import Cursor, Replay

_DECISIONS = {"interval": 5, "min_step": 5, "min_sessions": 3}
_DEFAULTS = {"reward": "hit", "paired": False, "carry": True, **_DECISIONS}


class Noise(Strategy):
    """Eq 4.1, kept within the range of the backbone's states."""

    defaults = _DEFAULTS

    def apply(self, replay: "Replay", cursor: "Cursor", action: Tensor) -> Tensor:
        bound = replay.model.network.state_bound
        return (cursor.state + action).clamp(-bound, bound)


class Gate(Strategy):
    """Eq 4.2, whose gate is one minus this one."""

    defaults, one_sided, needs_recurrent = _DEFAULTS, True, True

    def apply(self, replay: "Replay", cursor: "Cursor", action: Tensor) -> Tensor:
        return torch.lerp(cursor.state, replay.predicted(cursor), action.clamp(min=0))
