"""The simulator on tensors: a recommender shows a slate, and the user reacts."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hgru_gym._support.seeding import drawn_index, uniforms
from hgru_gym.envs.observations import MAX_LOG_STEP
from hgru_gym.envs.rewards import Outcome, checked
from hgru_gym.envs.simulator.follower import Visits
from hgru_gym.envs.simulator.settings import SimSettings
from hgru_gym.envs.simulator.shortlist import Shortlist
from hgru_gym.envs.simulator.world import World

MISS = 1000  # the rank of an item that is not on the slate
_LEAST_ROWS = 4  # fewer take another kernel, whose rounding could move a draw or an order


class Position(NamedTuple):
    visits: Visits
    states: Tensor  # the recommender's
    tastes: Tensor  # the user's, which no policy sees


class Event(NamedTuple):
    """A step's result, a row each."""

    slate: Tensor  # [rows, slate size]
    item: Tensor
    clicked: Tensor
    reward: Tensor
    terminated: Tensor


def rows_of(parts: Any, rows: Tensor | slice) -> Any:
    """Of a tensor, or of each in nested tuples."""
    if isinstance(parts, Tensor):
        return parts[rows]
    return type(parts)(*(rows_of(part, rows) for part in parts))


def _with_rows(parts: Any, rows: Tensor, fresh: Any) -> Any:
    if isinstance(parts, Tensor):
        return parts.index_copy(0, rows, fresh[: len(rows)])
    return type(parts)(*(_with_rows(a, rows, b) for a, b in zip(parts, fresh, strict=True)))


def _padded(rows: Tensor) -> Tensor:
    return torch.cat([rows, rows[:1].repeat(-len(rows) % _LEAST_ROWS)])


class Simulation:
    """A batch of rows. A row's starts and draws depend on its seed, the episode's number and the
    step alone, so two policies meet the same luck."""

    def __init__(self, world: World, settings: SimSettings, rows: int) -> None:
        self.world, self.settings, tensor = world, settings, world.lister.model.tensor
        self.slate_size = min(settings.slate_size, world.lister.model.n_items)
        self._first_items = tensor(world.log.items[world.log.session_offsets[world.sessions]])
        self.seeds = tensor(np.zeros(rows, np.int64))
        self.numbers = self.seeds - 1
        self.chosen: Tensor | None = None  # indices of starts that replace the draw, or -1
        self.position: Position = self._opened(self.seeds)
        self._shortlist: Shortlist | None = None

    @classmethod
    def started(
        cls,
        world: World,
        settings: SimSettings,
        rows: int,
        seed: int,
        slots: np.ndarray | None = None,
    ) -> "Simulation":
        """With each row in its first episode, which starts at its one of `slots` if given."""
        simulation, tensor = cls(world, settings, rows), world.lister.model.tensor
        simulation.seeds = tensor(seed + np.arange(rows))
        simulation.chosen = None if slots is None else tensor(slots)
        simulation.reset(simulation.numbers < 0)
        return simulation

    def seed(self, seeds: Tensor, rows: Tensor) -> None:
        self.seeds = torch.where(rows, seeds, self.seeds)
        self.numbers = self.numbers.masked_fill(rows, -1)

    def reset(self, rows: Tensor) -> None:
        """Start the next episode in the rows of a mask."""
        self.numbers = self.numbers + rows
        slot = drawn_index(self.seeds, self.numbers, len(self._first_items))
        if self.chosen is not None:
            slot = slot.where(self.chosen < 0, self.chosen)
        if len(rows := rows.nonzero()[:, 0]):
            fresh = self._opened(slot[_padded(rows)])
            self.position = _with_rows(self.position, rows, fresh)
            if self._shortlist is not None:
                listed = self.world.lister.shortlist(fresh.visits, fresh.states)
                self._shortlist = _with_rows(self._shortlist, rows, listed)

    def keep(self, rows: Tensor) -> None:
        """Drop all other rows, and leave no start chosen."""
        self.seeds, self.numbers, self.chosen = self.seeds[rows], self.numbers[rows], None
        self.position, self._shortlist = rows_of(self.position, rows), None

    @property
    def shortlist(self) -> Shortlist:
        if self._shortlist is None:
            self._shortlist = self._on_rows(self.world.lister.shortlist, *self.position[:2])
        return self._shortlist

    @property
    def neutral_slate(self) -> Tensor:
        return self.shortlist.items[:, : self.slate_size]

    def observe(self, shown: str = "all") -> Tensor:
        """As in the replay: [H_init, H_pred, H_sess, log t], and then the strategy's features."""
        features = self.settings.acting.features(self.shortlist)
        if shown == "features":
            return features
        lister, (visits, states, _) = self.world.lister, self.position
        bound = lister.model.network.state_bound
        seen = visits.seen[:, None].float().log().clamp_(max=MAX_LOG_STEP)
        parts = lister.first_states[visits.slot], lister.predicted(visits, states), states
        return torch.cat([*(x.clamp(-bound, bound) for x in parts), seen, features], 1)

    def slate(self, actions: Tensor) -> Tensor:
        return self.settings.acting.slate(self.shortlist, actions, self.slate_size)

    def step(self, actions: Tensor) -> Event:
        return self.show(self.slate(actions))

    def show(self, slate: Tensor) -> Event:
        """If the reward fails, the rows stay where they are."""
        world, (visits, states, tastes) = self.world, self.position
        draws = uniforms(self.seeds, self.numbers, visits.seen, count=2)
        visits, tastes, leaves = self._on_rows(self._react, visits, tastes, slate, draws)
        item = visits.items[:, 0].long()
        clicked, place = (slate == item[:, None]).max(1)
        outcome = Outcome(world.log, (place + 1).where(clicked, MISS), item, self.slate_size, slate)
        reward = checked(self.settings.reward, outcome)
        self.position = Position(visits, self._on_rows(world.lister.after, visits, states), tastes)
        self._shortlist = None
        return Event(slate, item, clicked, reward, leaves)

    def state_dict(self) -> dict[str, Tensor]:
        visits, states, tastes = self.position
        own = {"seeds": self.seeds, "numbers": self.numbers, "states": states, "tastes": tastes}
        return own | visits._asdict()

    def load_state_dict(self, saved: Mapping[str, Tensor]) -> None:
        self.seeds, self.numbers, self._shortlist = saved["seeds"], saved["numbers"], None
        visits = Visits(*(saved[name] for name in Visits._fields))
        self.position = Position(visits, saved["states"], saved["tastes"])

    def _opened(self, slot: Tensor) -> Position:
        visits = Visits.opened(slot, self._first_items[slot])
        return Position(visits, self.world.lister.opened(visits), self.world.user.opened(visits))

    def _react(self, visits: Visits, tastes: Tensor, slate: Tensor, draws: Tensor) -> Any:
        return self.world.user.react(visits, tastes, slate, self.settings.pull, draws)

    def _on_rows(self, function: Any, *parts: Any) -> Any:
        count = len(self.seeds)
        if not count % _LEAST_ROWS:
            return function(*parts)
        rows = _padded(torch.arange(count, device=self.seeds.device))
        return rows_of(function(*(rows_of(part, rows) for part in parts)), slice(count))
