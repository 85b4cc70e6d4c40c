"""The replay as `Rows`."""

import numpy as np
import torch
from gymnasium import spaces

from hgru_gym.data.log import Log
from hgru_gym.envs.faces.options import EnvOptions
from hgru_gym.envs.faces.render import describe
from hgru_gym.envs.faces.rows import Info, Rows
from hgru_gym.envs.observations import observation_bounds, observation_slices
from hgru_gym.envs.replay.dynamics import Cursor, Replay
from hgru_gym.envs.replay.episodes import Episodes


def observe(options: EnvOptions, replay: Replay, cursor: Cursor) -> np.ndarray:
    view = replay.observe if options.observation == "all" else replay.actor_inputs
    return view(cursor).numpy(force=True)


class ReplayedRows(Rows):
    options: EnvOptions
    _episodes: Episodes

    def __init__(self, options: EnvOptions, count: int) -> None:
        super().__init__(options, count)
        network, strategy = self._episodes.pool.trace.model.network, options.settings.acting
        size, self._top_k = network.hidden_size, min(options.top_k, len(network.output_bias))
        self.slices = observation_slices(len(strategy.features), size, options.observation)
        low, high = observation_bounds(strategy.features.values(), network, options.observation)
        self.observation_space = spaces.Box(low, high, dtype=np.float32)
        self.action_space = spaces.Box(-1, 1, (strategy.action_size(size),), np.float32)

    def load(self) -> Episodes:
        return Episodes(self.options.pool(), self.count)

    @property
    def log(self) -> Log:
        return self._episodes.pool.trace.log

    @property
    def sessions(self) -> np.ndarray:
        return self._episodes.pool.spans.sessions

    def episode_at(self, place: int) -> int:
        return int(np.searchsorted(self._episodes.pool.spans.firsts, place, "right")) - 1

    def advance(self, actions: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, Info]:
        episodes = self._episodes
        before = episodes.cursor
        step = episodes.step(actions)
        self._last = episodes.replay, before, actions
        info = self.info(before)
        info["ranks"] = step.ranks.numpy(force=True)
        info["neutral_ranks"] = step.neutral_ranks.numpy(force=True)
        if self._top_k:
            real = step.ranks > 0
            info["targets"] = episodes.replay.targets(step.events).where(real, -1).numpy(force=True)
            info["slates"] = step.slates(self._top_k).where(real[..., None], -1).numpy(force=True)
        return step.reward, step.terminated, info

    def observe(self) -> np.ndarray:
        return observe(self.options, self._episodes.replay, self._episodes.cursor)

    def info(self, cursor: Cursor | None = None) -> Info:
        """Where each row stands, before any target is ranked."""
        cursor = cursor or self._episodes.cursor
        sessions = self._episodes.replay.sessions[cursor.slot.numpy(force=True)]
        ranks = np.zeros((self.count, self.options.settings.interval), np.int64)
        items = {"targets": ranks - 1, "slates": np.full((*ranks.shape, self._top_k), -1)}
        return (items if self._top_k else {}) | {
            "user": self.users_of(sessions),
            "session": sessions,
            "position": cursor.seen.numpy(force=True) + 1,
            "ranks": ranks,
            "neutral_ranks": ranks.copy(),
        }

    def describe(self, row: int, last: tuple[Replay, Cursor, torch.Tensor] | None) -> str:
        part = slice(row, row + 1)
        if last is None:
            return describe(self._episodes.replay, self._episodes.cursor.take(part), None)
        replay, cursor, action = last
        return describe(replay, cursor.take(part), action[part])
