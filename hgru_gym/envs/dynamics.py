"""What replay and the simulator share: how sessions form episodes, and the interface of a step."""

from collections.abc import Callable, Iterator
from typing import Any, Protocol

import numpy as np
from torch import Tensor

from hgru_gym.data.log import Histories, Log, chunks, enumerate_groups, ranges
from hgru_gym.envs.settings import EnvSettings
from hgru_gym.envs.strategies import Strategy
from hgru_gym.models.trace import Trace
from hgru_gym.sessions import SessionBatch, SessionSource

# Gives uniform random numbers [rows, count], from a key for each row's step and that count.
Draws = Callable[[Tensor, int], Tensor]


class Episodes:
    """Groups sorted `sessions` into episodes: each alone, or a user's consecutive sessions.

    Attributes:
        firsts: Each episode's first session, as an index into `sessions`.
        counts: Each episode's number of sessions.
    """

    def __init__(self, log: Histories, sessions: np.ndarray, settings: EnvSettings) -> None:
        self.log = log
        self.sessions = sessions
        begins = np.ones(len(sessions), bool)
        if settings.spans_sessions:
            begins[1:] = (np.diff(sessions) != 1) | (np.diff(log.session_users[sessions]) != 0)
        self.firsts = np.flatnonzero(begins)
        self.counts = np.diff(self.firsts, append=len(sessions))

    @classmethod
    def playable(cls, log: Log, split: str, settings: EnvSettings) -> "Episodes":
        """Return the episodes of `split`, each from its first session that holds a decision."""
        sessions = settings.playable(log, split)
        if settings.spans_sessions:
            firsts = np.full(log.n_users, len(log.session_users))
            np.minimum.at(firsts, log.session_users[sessions], sessions)
            sessions = log.sessions(split)
            sessions = sessions[sessions >= firsts[log.session_users[sessions]]]
        return cls(log, sessions, settings)

    def __len__(self) -> int:
        return len(self.firsts)

    @property
    def events(self) -> np.ndarray:
        """Each episode's number of events."""
        return self.total(self.log.session_lengths[self.sessions])

    def total(self, values: np.ndarray) -> np.ndarray:
        """Return each episode's sum of `values`, which has an entry for each session."""
        return np.add.reduceat(values, self.firsts)

    def containing(self, places: np.ndarray | np.integer) -> np.ndarray:
        """Return the episode of each of these indices into `sessions`."""
        return np.searchsorted(self.firsts, places, "right") - 1

    def take(self, episodes: np.ndarray | slice) -> np.ndarray:
        """Return the sessions of some episodes."""
        return self.sessions[ranges(self.firsts[episodes], self.counts[episodes])]

    def chunks(self, events: int) -> Iterator[np.ndarray]:
        """Yield the sessions of whole episodes, about `events` events at a time."""
        return map(self.take, chunks(self.events, events))

    def thin(self, events: int) -> np.ndarray:
        """Return the sessions of evenly spaced episodes that hold about `events` events."""
        return self.take(self.log.thin(np.arange(len(self)), events, self.events))

    def starting_in(self, sessions: np.ndarray) -> np.ndarray:
        """Return the sessions of the episodes whose first target is in one of `sessions`.

        This turns a partition of a split's sessions into a partition of its episodes.
        """
        scorable = np.flatnonzero(self.log.session_lengths[self.sessions] > 1)
        episodes, first = np.unique(self.containing(scorable), return_index=True)
        return self.take(episodes[np.isin(self.sessions[scorable[first]], sessions)])


class Step(Protocol):
    """The result of one action in each row."""

    before: SessionBatch
    after: SessionBatch
    terminated: Tensor  # [rows]

    @property
    def rewards(self) -> Tensor:
        """[rows] Each row's reward."""

    def info(self, top_k: int) -> dict[str, Tensor]:
        """Return what the step adds to the env's info."""


class Dynamics(SessionSource):
    """Some episodes, and how they respond to actions. It holds no position, so envs can share it.

    A `strategy` replaces the settings' own. `options` are those of `SessionSource`.
    """

    def __init__(
        self,
        trace: Trace,
        sessions: np.ndarray,
        settings: EnvSettings,
        strategy: Strategy | None = None,
        **options: Any,
    ) -> None:
        settings.require_fits(type(trace.model.network))
        self.settings = settings
        self.strategy = strategy or settings.action_strategy
        super().__init__(trace, sessions, self.strategy.read, **options)
        self.action_size = self.strategy.action_size(self.model.hidden_size)
        self.episodes = Episodes(self.histories, sessions, settings)
        tensor = self.model.tensor
        owners, places = enumerate_groups(self.episodes.counts)
        self.first_slots = tensor(self.episodes.firsts)
        self.episode_of = tensor(owners)
        self.places = tensor(places)  # how many sessions precede each in its episode
        self.has_next = tensor(places + 1 < self.episodes.counts[owners])
        # [2, slots] Each session's user, and its own index in the log.
        self.origins = tensor(np.stack([trace.log.session_users[sessions], sessions]))

    def first_users(self, slot: Tensor) -> Tensor | None:
        """Return the `SessionBatch.users` of unperturbed sessions, if episodes need them."""
        return self.logged_user_states(slot) if self.settings.spans_sessions else None

    def begin(self, slot: Tensor) -> SessionBatch:
        """Return some sessions at their first decision."""
        raise NotImplementedError

    def advance(self, sessions: SessionBatch, action: Tensor, draws: Draws) -> Step:
        """Take an action [rows, action], and run each episode to its next decision or its end."""
        raise NotImplementedError

    def blank_info(self, rows: int, top_k: int) -> dict[str, Tensor]:
        """Return `Step.info` as it is after a reset."""
        raise NotImplementedError

    def decision_info(self, sessions: SessionBatch) -> dict[str, Tensor]:
        """Return the info that describes the next decision."""
        return {}
