"""A frozen model that follows simulated sessions on from their real first item."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hgru_gym.errors import require
from hgru_gym.model.backbone import Recurrent
from hgru_gym.model.frozen import FrozenModel
from hgru_gym.model.trace import Trace
from hgru_gym.signals.session import WINDOW

_BLOCK_SCORES = 1 << 19  # these stay in a core's cache
_WIDE_SCORES = 1 << 27


class Visits(NamedTuple):
    """Simulated sessions, a row each."""

    slot: Tensor  # [rows] the real session that it started as, an index into the starts
    seen: Tensor  # [rows] its events so far
    items: Tensor  # [rows, WINDOW] the latest first, and then -1

    @classmethod
    def opened(cls, slot: Tensor, first_items: Tensor) -> "Visits":
        items = first_items.new_full((len(slot), WINDOW), -1, dtype=torch.int32)
        return cls(slot, torch.zeros_like(slot), items).then(first_items)

    def then(self, items: Tensor) -> "Visits":
        latest = torch.cat([items[:, None].int(), self.items[:, :-1]], 1)
        return Visits(self.slot, self.seen + 1, latest)


class Follower:
    def __init__(self, trace: Trace, sessions: np.ndarray) -> None:
        self.model = model = trace.model
        require(
            isinstance(model.network, Recurrent),
            "The simulator steps a model one event at a time: use a `Recurrent` backbone.",
        )
        self.first_states, self._users = trace.starts(sessions)

    def after(self, visits: Visits, states: Tensor) -> Tensor:
        """The states after each latest item. One that the model lacks leaves its state as it is."""
        network, items, last = self.model.network, visits.items[:, 0].long(), self.model.n_items - 1
        assert isinstance(network, Recurrent)
        stepped = network.step(items.clamp(max=last), states, self._users[visits.slot])
        return torch.where((items > last)[:, None], states, stepped)

    def opened(self, visits: Visits) -> Tensor:
        return self.after(visits, self.first_states[visits.slot])

    def predicted(self, visits: Visits, states: Tensor) -> Tensor:
        network = self.model.network
        assert isinstance(network, Recurrent)
        return network.start_session(network.end_session(states, self._users[visits.slot]))


def over_chances(
    model: FrozenModel, use: Callable[..., tuple[Tensor, ...]], states: Tensor, *rows: Tensor
) -> list[Tensor]:
    """`use(chances, *rows)`, in blocks. It may overwrite the next item's `chances`."""
    budget = _BLOCK_SCORES if states.is_cpu else _WIDE_SCORES
    size = max(budget // model.n_items // 64, 1) * 64
    parts = [
        use(model.catalogue.scores(block).softmax(1), *others)
        for block, *others in zip(*(x.split(size) for x in (states, *rows)), strict=True)
    ]
    return list(map(torch.cat, zip(*parts, strict=True)))
