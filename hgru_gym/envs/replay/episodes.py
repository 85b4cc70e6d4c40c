"""Rows that play one session after another."""

from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from hgru_gym._support.seeding import drawn_index
from hgru_gym.envs.replay.dynamics import Cursor, Replay, Step
from hgru_gym.envs.replay.spans import Spans
from hgru_gym.envs.settings import EnvSettings
from hgru_gym.model.trace import Trace
from hgru_gym.ranking import CUTOFF

REPLAY_BYTES = 1 << 30
_MOST_STEPS_AHEAD = 2000  # a single env should not wait for a full replay


def replay_events(settings: EnvSettings, hidden_size: int) -> int:
    """How many events a replay may hold."""
    return REPLAY_BYTES // (4 * settings.acting.row_floats(hidden_size))


def replays(
    trace: Trace, sessions: np.ndarray, settings: EnvSettings, cutoff: int = CUTOFF
) -> Iterator[Replay]:
    """`sessions` in order, as replays that are small enough to hold two at a time."""
    budget = replay_events(settings, trace.model.hidden_size) // 2
    for part in Spans(trace.log, sessions, settings).chunks(budget):
        yield Replay(trace, part, settings, cutoff=cutoff)


class SessionPool:
    """The sessions of episodes that hold a decision, and one replay for them if they fit in one."""

    def __init__(self, trace: Trace, sessions: np.ndarray, settings: EnvSettings) -> None:
        self.trace, self.sessions, self.settings = trace, sessions, settings
        self.spans = spans = Spans(trace.log, sessions, settings)
        self.decisions = trace.model.tensor(spans.total(settings.decisions(trace.log, sessions)))
        self.firsts = trace.model.tensor(spans.firsts)
        self.budget = replay_events(settings, trace.model.hidden_size)
        fits = spans.events.sum() <= self.budget or len(spans) == 1
        self.replay = Replay(trace, sessions, settings) if fits else None

    @classmethod
    def of(cls, trace: Trace, split: str, settings: EnvSettings) -> "SessionPool":
        return cls(trace, Spans.playable(trace.log, split, settings).sessions, settings)

    @classmethod
    def sample(cls, trace: Trace, split: str, settings: EnvSettings) -> "SessionPool":
        """The whole split or, if it is too large, as much as fits, spread evenly over it."""
        log, budget = trace.log, replay_events(settings, trace.model.hidden_size)
        sessions = Spans.playable(log, split, settings).thin(budget)
        return cls(trace, next(Spans(log, sessions, settings).chunks(budget)), settings)

    def draw(self, seeds: Tensor, episodes: Tensor) -> Tensor:
        """The index in `spans` that each (row seed, episode number) stands for."""
        return drawn_index(seeds, episodes, len(self.spans))


class Episodes:
    """A batch of rows over a pool. A row's episodes depend on its seed alone.

    If the pool is too large for one replay, the rows keep a replay of their own for the sessions
    that they will draw next, and replace it when it runs out.
    """

    def __init__(self, pool: SessionPool, rows: int) -> None:
        self.pool = pool
        model = pool.trace.model
        self.seeds = torch.zeros(rows, dtype=torch.long, device=model.device)
        self.numbers = torch.full_like(self.seeds, -1)
        self.chosen: Tensor | None = None  # indices in the pool that replace the draw, or -1
        self._window = self.seeds[:0]
        self._firsts = pool.firsts  # the first slot of each episode that the replay holds
        state = model.zeros(rows, model.hidden_size)
        self.cursor = Cursor(self.seeds.clone(), torch.ones_like(self.seeds), state)
        if pool.replay is not None:
            self.replay = pool.replay

    def seed(self, seeds: Tensor, rows: Tensor) -> None:
        self.seeds = torch.where(rows, seeds, self.seeds)
        self.numbers = self.numbers.masked_fill(rows, -1)

    def reset(self, rows: Tensor) -> None:
        """Start the next episode in the rows of a mask."""
        self.numbers = self.numbers + rows
        played = self._sessions_played()
        slot = self._slots()
        fresh = self.replay.begin(slot)
        kept = self.cursor._replace(slot=fresh.slot + played)
        self.cursor = fresh.where(
            rows, kept._replace(users=fresh.users) if kept.users is None else kept
        )

    def step(self, actions: Tensor) -> Step:
        step = self.replay.advance(self.cursor, actions)
        _ = step.reward  # if it fails, the rows stay where they are
        self.cursor = step.cursor
        return step

    def state_dict(self) -> dict[str, Tensor]:
        _, seen, state, users = self.cursor
        own = {"seeds": self.seeds, "numbers": self.numbers, "window": self._window}
        if users is not None:
            own |= {"users": users, "played": torch.as_tensor(self._sessions_played())}
        return {**own, "seen": seen, "state": state}

    def load_state_dict(self, saved: Mapping[str, Tensor]) -> None:
        saved = {key: value.to(self.seeds.device) for key, value in saved.items()}
        self.seeds, self.numbers = saved["seeds"], saved["numbers"]
        if self.pool.replay is None and len(saved["window"]):
            self._hold(saved["window"])
        self.cursor = Cursor(
            self._slots() + saved.get("played", 0),
            saved["seen"],
            saved["state"],
            saved.get("users"),
        )

    def _sessions_played(self) -> Tensor | int:
        """How many sessions of its episode each row has left behind."""
        if self.cursor.users is None or self.replay.crossing is None:
            return 0
        return self.replay.crossing.numbers[self.cursor.slot]

    def _slots(self) -> Tensor:
        pool = self.pool
        drawn = pool.draw(self.seeds, self.numbers)
        if self.chosen is not None:
            drawn = torch.where(self.chosen < 0, drawn, self.chosen)
        if pool.replay is not None:
            return self._firsts[drawn]
        if not torch.isin(drawn, self._window).all():
            # Each row gets sessions for the same number of steps, so all run out together.
            events = pool.budget // (2 * len(drawn))
            steps = int(np.clip(events // pool.settings.interval, 1, _MOST_STEPS_AHEAD))
            if not self.numbers.any() or (self.chosen is not None and (self.chosen >= 0).all()):
                steps = 1  # whoever seeds or chooses every start would never use more
            numbers = self.numbers[:, None] + torch.arange(steps + 1, device=drawn.device)
            upcoming = pool.draw(self.seeds[:, None], numbers)
            upcoming[:, 0] = drawn
            decisions = pool.decisions[upcoming]
            decisions[:, 0] = 0
            self._hold(upcoming[decisions.cumsum(1) - decisions < steps].unique())
        return self._firsts[torch.searchsorted(self._window, drawn)]

    def _hold(self, window: Tensor) -> None:
        pool, self._window = self.pool, window
        vars(self).pop("replay", None)  # frees the old tables before the new ones are built
        self.replay = Replay(pool.trace, pool.spans.take(window.numpy(force=True)), pool.settings)
        self._firsts = self.replay.model.tensor(self.replay.spans.firsts)
