"""A frozen model that follows simulated sessions on from their real first item."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hgru_gym.data.log import offsets, ranges
from hgru_gym.model.backbone import Recurrent
from hgru_gym.model.frozen import FrozenModel
from hgru_gym.model.trace import Trace, bare_log
from hgru_gym.ranking import WIDE_SCORES
from hgru_gym.signals.families.session import WINDOW

_BLOCK_SCORES = 1 << 19  # these stay in a core's cache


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
    """A `Recurrent` model is stepped. Any other reads each session again, which is far slower."""

    def __init__(self, trace: Trace, sessions: np.ndarray) -> None:
        self.model, self._sessions = trace.model, sessions
        self._shown = None if isinstance(trace.model.network, Recurrent) else trace.shown
        self.first_states, self._users = trace.starts(sessions)

    def after(self, visits: Visits, states: Tensor) -> Tensor:
        """The states after each latest item. One that the model lacks leaves its state as it is."""
        network, items, last = self.model.network, visits.items[:, 0].long(), self.model.n_items - 1
        if isinstance(network, Recurrent):
            stepped = network.step(items.clamp(max=last), states, self._users[visits.slot])
        else:
            stepped = self._read_again(*(x.numpy(force=True) for x in (visits.slot, visits.items)))
        return torch.where((items > last)[:, None], states, stepped)

    def opened(self, visits: Visits) -> Tensor:
        return self.after(visits, self.first_states[visits.slot])

    def predicted(self, visits: Visits, states: Tensor) -> Tensor:
        return self.model.predicted(states, self._users[visits.slot])

    def _read_again(self, slots: np.ndarray, latest: np.ndarray) -> Tensor:
        """In a log whose users are the rows: each has a real past, and then their session."""
        real = self._shown
        assert real is not None
        firsts, stops = real.past(self._sessions[slots])
        known = (latest >= 0) & (latest < real.n_items)
        starts, ends = real.session_offsets[firsts], real.session_offsets[stops]
        lines = zip(starts, ends, latest, known, strict=True)
        items = [x for a, b, now, kept in lines for x in (real.items[a:b], now[kept][::-1])]
        pasts = real.session_lengths[ranges(firsts, stops - firsts)]
        lengths = np.insert(pasts, np.cumsum(stops - firsts), known.sum(1))
        users = offsets(stops - firsts + 1)
        log = bare_log(np.concatenate(items), offsets(lengths), users, real.n_items)
        states = torch.cat(self.model.network.encode(log, users[1:] - 1))
        return states[self.model.tensor(len(slots) - 1 + known.sum(1).cumsum())]


def over_chances(
    model: FrozenModel, use: Callable[..., tuple[Tensor, ...]], states: Tensor, *rows: Tensor
) -> list[Tensor]:
    """`use(chances, *rows)`, in blocks. It may overwrite the next item's `chances`."""
    budget = _BLOCK_SCORES if states.is_cpu else WIDE_SCORES
    size = max(budget // model.n_items // 64, 1) * 64
    room = states.new_empty(min(size, len(states)), model.n_items)
    parts = [
        use(model.catalogue.chances(block, room[: len(block)]), *others)
        for block, *others in zip(*(x.split(size) for x in (states, *rows)), strict=True)
    ]
    return list(map(torch.cat, zip(*parts, strict=True)))
