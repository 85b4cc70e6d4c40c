"""What the rest of the library needs from a sequence model."""

from typing import Any

import numpy as np
from torch import Tensor, nn

from hgru_gym.data.log import Log


class Backbone(nn.Module):
    """Causal states and an item table: item j scores `state @ output_embeddings[j] + bias[j]`."""

    settings: Any  # a dataclass, which is stored with the weights
    hidden_size: int
    state_bound: float  # no value of a state lies further from zero
    output_embeddings: Tensor  # [items, H]
    output_bias: Tensor  # [items]

    def encode(self, log: Log, sessions: np.ndarray) -> tuple[Tensor, Tensor]:
        """The state before each session [sessions, H], and after each event [events, H]."""
        raise NotImplementedError


class Recurrent(Backbone):
    """A backbone with a session state and a user state, which `Trace` steps in place of
    `encode`. Only such a one can carry a perturbed state on."""

    def run_sessions(
        self, items: np.ndarray, lengths: np.ndarray, first: Tensor, user: Tensor
    ) -> Tensor:
        """The state [events, H] after each of `items`, which are sessions laid end to end."""
        raise NotImplementedError

    def step(self, items: Tensor, state: Tensor, user: Tensor) -> Tensor:
        """The states [rows, H] after one more event in each row."""
        raise NotImplementedError

    def end_session(self, state: Tensor, user: Tensor) -> Tensor:
        """The user state after a session that ends in `state`."""
        raise NotImplementedError

    def start_session(self, user: Tensor) -> Tensor:
        """The first state of a session that is not the user's first."""
        raise NotImplementedError
