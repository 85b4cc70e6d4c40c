"""A batch of envs on tensors. The Gymnasium envs and our own agents both step it."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hgru_gym._support.seeding import drawn_index, uniforms
from hgru_gym.envs.dynamics import Dynamics, Episodes, Step
from hgru_gym.envs.replay import Replay
from hgru_gym.envs.settings import EnvSettings
from hgru_gym.envs.simulator import Simulator
from hgru_gym.envs.strategies import Strategy
from hgru_gym.models.ranking import CUTOFF
from hgru_gym.models.trace import Trace
from hgru_gym.sessions import SessionBatch

REPLAY_BYTES = 1 << 30
MAX_SIMULATED_SESSIONS = 20_000
_EAGER_EVENTS = 100_000  # a pool of up to this many events is prepared whole, at once
_MAX_STEPS_AHEAD, _WINDOW_GROWTH = 2000, 4


def replay_events(settings: EnvSettings, hidden_size: int) -> int:
    """Return how many events one replay may hold."""
    return REPLAY_BYTES // (4 * settings.action_strategy.row_floats(hidden_size))


def replays(
    trace: Trace, sessions: np.ndarray, settings: EnvSettings, cutoff: int = CUTOFF
) -> Iterator[Replay]:
    """Yield `sessions` in order, as small replays. A loop over them holds two at a time."""
    budget = replay_events(settings, trace.model.hidden_size) // 4
    for part in Episodes(trace.log, sessions, settings).chunks(budget):
        yield Replay(trace, part, settings, cutoff, observes_ends=False)


class EpisodePool:
    """The episodes that envs draw from. `options` are those of their `Replay` or `Simulator`.

    Attributes:
        fits: Whether the dynamics of all the episodes fit in memory at once.
        dynamics_of: Returns the dynamics of some of the episodes' sessions.
        num_windowed: How many episodes its envs have prepared in windows.
    """

    def __init__(
        self, trace: Trace, sessions: np.ndarray, settings: EnvSettings, **options: Any
    ) -> None:
        self.trace = trace
        self.settings = settings
        self.episodes = Episodes(trace.log, sessions, settings)
        self.budget = replay_events(settings, trace.model.hidden_size)
        decisions = self.episodes.total(settings.decisions(trace.log, sessions))
        self.decisions = trace.model.tensor(decisions)
        kind: Any = Simulator if settings.simulated else Replay
        self.dynamics_of = partial(kind, trace, settings=settings, **options)
        self.num_windowed = 0
        self.events = self.episodes.events.sum()
        self.fits = settings.simulated or self.events <= self.budget or len(self.episodes) == 1

    @classmethod
    def of(
        cls, trace: Trace, split: str, settings: EnvSettings, strategy: Strategy | None = None
    ) -> "EpisodePool":
        """Return a split's episodes. The simulator takes evenly spaced ones from a large split."""
        episodes = Episodes.playable(trace.log, split, settings)
        count = total = len(episodes)
        if settings.simulated:
            count = min(total, total * MAX_SIMULATED_SESSIONS // len(episodes.sessions) or 1)
        sessions = episodes.take(np.arange(count) * total // count)
        return cls(trace, sessions, settings, strategy=strategy)

    @classmethod
    def sample(cls, trace: Trace, split: str, settings: EnvSettings) -> "EpisodePool":
        """Return as many evenly spaced episodes of a split as fit in one replay, to train on."""
        log, budget = trace.log, replay_events(settings, trace.model.hidden_size)
        sessions = Episodes.playable(log, split, settings).thin(budget)
        sessions = next(Episodes(log, sessions, settings).chunks(budget))
        return cls(trace, sessions, settings, observes_ends=False)

    @cached_property
    def dynamics(self) -> Dynamics:
        """The dynamics of all the episodes, for a pool that `fits`."""
        return self.dynamics_of(self.episodes.sessions)

    @property
    def replay(self) -> Replay:
        """The replay of a pool that `sample` made."""
        assert isinstance(self.dynamics, Replay)
        return self.dynamics

    @property
    def simulator(self) -> Simulator:
        """The simulator of a pool whose settings have a user."""
        assert isinstance(self.dynamics, Simulator)
        return self.dynamics

    def draw(self, seeds: Tensor, numbers: Tensor) -> Tensor:
        """Return the episode that an env with each seed plays as its episode of each number."""
        return drawn_index(seeds, numbers, len(self.episodes))


class TensorEnv:
    """Envs over a pool. An env's episodes and random numbers depend on its seed alone.

    If the pool is too large to prepare whole, the envs prepare a *window* of the episodes that they
    will draw next, and replace it when it runs out. `lazy` envs start on any large pool in that
    way, so that the first step comes soon, and their windows grow until the whole is worth it.

    Attributes:
        sessions: Each env's session in progress, from the first `reset` on.
        numbers: How many episodes each env has started since it was seeded, less one.
    """

    sessions: SessionBatch
    dynamics: Dynamics

    def __init__(self, pool: EpisodePool, num_envs: int, lazy: bool = False) -> None:
        self.pool = pool
        self.seeds = torch.zeros(num_envs, dtype=torch.long, device=pool.trace.model.device)
        self.numbers = self.seeds - 1
        self._window: Tensor | None = self.seeds[:0]
        self._steps_ahead = 0
        # An accelerator is quick to prepare all episodes, and windows would make it wait.
        if pool.fits and not (lazy and pool.events > _EAGER_EVENTS and self.seeds.is_cpu):
            self._window = None
            self.dynamics = pool.dynamics

    def seed(self, seeds: Tensor, mask: Tensor) -> None:
        """Seed the envs of a mask."""
        self.seeds = torch.where(mask, seeds, self.seeds)
        self.numbers = self.numbers.masked_fill(mask, -1)

    def reset(self, mask: Tensor, chosen: Tensor | None = None) -> None:
        """Start the next episode in the envs of a mask, or any that is `chosen` and is not -1."""
        self.numbers = self.numbers + mask
        episodes = self.pool.draw(self.seeds, self.numbers)
        if chosen is not None:
            episodes = episodes.where(chosen < 0, chosen)
        if not hasattr(self, "sessions"):
            self._cover(episodes)
            self.sessions = self._begin(episodes)
            return
        if self._window is not None and not torch.isin(episodes[mask], self._window).all():
            # Another window puts the sessions that go on in other slots.
            saved = self.state_dict()
            saved["episodes"] = episodes.where(mask, saved["episodes"])
            self.load_state_dict(saved)
        if mask.is_cpu:  # listing the rows would wait for an accelerator
            rows = mask.nonzero()[:, 0]
            self.sessions = self.sessions.put(rows, self._begin(episodes[rows]))
        else:
            episodes = episodes.where(mask, self._episodes())
            self.sessions = self._begin(episodes).where(mask, self.sessions)

    def step(self, actions: Tensor) -> tuple[Step, Tensor]:
        """Return the step and its rewards. If the reward fails, the envs stay where they are."""
        draws = partial(uniforms, self.seeds, self.numbers)
        step = self.dynamics.advance(self.sessions, actions, draws)
        rewards = step.rewards
        self.sessions = step.after
        return step, rewards

    def state_dict(self) -> dict[str, Tensor]:
        """Return the envs' position, as checkpoints store it."""
        saved = self.sessions.tensors()
        saved["played"] = self.dynamics.places[saved.pop("slot")]
        saved["seen"] = saved.pop("length")
        return saved | {"seeds": self.seeds, "numbers": self.numbers, "episodes": self._episodes()}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Restore the position that `state_dict` returned, in this release or an earlier one."""
        saved: dict[str, Any] = {key: value.to(self.seeds.device) for key, value in state.items()}
        saved.pop("window", None)
        self.seeds = saved.pop("seeds")
        self.numbers = saved.pop("numbers")
        episodes = saved.pop("episodes", self.pool.draw(self.seeds, self.numbers))
        self._cover(episodes)
        fresh = self._begin(episodes)
        slot = fresh.slot + saved.pop("played", 0)
        self.sessions = replace(fresh, slot=slot, length=saved.pop("seen"), **saved)

    def _episodes(self) -> Tensor:
        """Return each env's episode, as an index into the pool's."""
        episodes = self.dynamics.episode_of[self.sessions.slot]
        return episodes if self._window is None else self._window[episodes]

    def _begin(self, episodes: Tensor) -> SessionBatch:
        """Return the start of some of the pool's episodes."""
        if self._window is not None:
            episodes = torch.searchsorted(self._window, episodes)
        return self.dynamics.begin(self.dynamics.first_slots[episodes])

    def _cover(self, episodes: Tensor) -> None:
        """Prepare the envs' `episodes` and some that follow, unless the whole pool is prepared."""
        if self._window is None:
            return
        pool, window = self.pool, self._upcoming(episodes)
        pool.num_windowed += len(window)
        for name in ("sessions", "dynamics"):  # frees the old tables before new ones are built
            vars(self).pop(name, None)
        if pool.fits and 2 * pool.num_windowed > len(pool.episodes):
            self._window = None
            self.dynamics = pool.dynamics
        else:
            self._window = window
            self.dynamics = pool.dynamics_of(pool.episodes.take(window.numpy(force=True)))

    def _upcoming(self, current: Tensor) -> Tensor:
        """Return episodes for the same number of steps in each env, so all run out together."""
        pool, steps = self.pool, self._steps_ahead
        if not self.numbers.any():
            steps = 0  # a caller who seeds every episode would never use more
        most = max(1, pool.budget // (2 * len(current)) // pool.settings.interval)
        self._steps_ahead = min(_WINDOW_GROWTH * (steps + 1), _MAX_STEPS_AHEAD, most)
        numbers = self.numbers[:, None] + torch.arange(steps + 1, device=current.device)
        upcoming = pool.draw(self.seeds[:, None], numbers)
        upcoming[:, 0] = current
        decisions = pool.decisions[upcoming]
        decisions[:, 0] = 0
        return upcoming[decisions.cumsum(1) - decisions < max(steps, 1)].unique()
