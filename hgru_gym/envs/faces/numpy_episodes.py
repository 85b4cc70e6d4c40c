"""The NumPy side of the replay, which the single and the vector env both wrap."""

from collections.abc import Sequence
from functools import cached_property
from numbers import Integral
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.error import ResetNeeded

from hgru_gym.envs.faces.conversion import register_conversions
from hgru_gym.envs.faces.options import EnvOptions
from hgru_gym.envs.faces.render import describe
from hgru_gym.envs.observations import observation_bounds
from hgru_gym.envs.replay.dynamics import Cursor, Replay
from hgru_gym.envs.replay.episodes import Episodes
from hgru_gym.envs.rewards import require_usable
from hgru_gym.errors import InputError, require

Info = dict[str, np.ndarray]
_SET_BY_USER = -1  # Gymnasium's `np_random_seed` once `np_random` was assigned


def checked_actions(actions: Any, shape: tuple[int, ...]) -> np.ndarray:
    """`actions` as float32, clipped to the box."""
    try:
        values = np.asarray(actions, dtype=np.float64)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"Actions must be a NumPy array of shape {shape}: {error}") from error
    require(
        values.shape == shape,
        f"Actions have shape {values.shape}: give shape {shape}, as `action_space.sample()` does.",
    )
    require(
        bool(np.isfinite(values).all()),
        "An action holds NaN or infinity: give finite values, and check if the policy diverged.",
    )
    return values.clip(-1, 1).astype(np.float32)


def observe(options: EnvOptions, replay: Replay, cursor: Cursor) -> np.ndarray:
    view = replay.observe if options.observation == "all" else replay.actor_inputs
    return view(cursor).numpy(force=True)


class NumpyEpisodes:
    """Some episodes, with checked inputs and NumPy outputs. A refused call changes nothing."""

    def __init__(self, options: EnvOptions, count: int) -> None:
        register_conversions()
        self.options, self.count = options, count
        self._identity = options.identity()
        self._position: dict[str, np.ndarray] = {}  # of the episodes, while they are not loaded
        self._chosen = np.full(count, -1)
        network, strategy = self._episodes.pool.trace.model.network, options.settings.acting
        require_usable(options.settings.reward, self._episodes.pool.trace.log)
        size, self._top_k = network.hidden_size, min(options.top_k, len(network.output_bias))
        self.slices = options.slices(size)
        width = max(part.stop for part in self.slices.values())
        low, high = observation_bounds(strategy, network)[:, -width:]
        self.observation_space = spaces.Box(low, high, dtype=np.float32)
        self.action_space = spaces.Box(-1, 1, (strategy.action_size(size),), np.float32)
        self.started, self.ended = np.zeros(count, bool), np.zeros(count, bool)
        self._last: tuple[Replay, Cursor, torch.Tensor, np.ndarray] | None = None

    @cached_property
    def _episodes(self) -> Episodes:
        require(
            self.options.identity() == self._identity,
            f"The run at {self.options.run} is no longer the one that this env was made from: "
            "restore that run, or make a new env.",
        )
        episodes = Episodes(self.options.pool(), self.count)
        if self._position:
            tensor = episodes.pool.trace.model.tensor
            episodes.chosen = tensor(self._chosen.copy())
            episodes.load_state_dict({key: tensor(x.copy()) for key, x in self._position.items()})
        return episodes

    @property
    def item_ids(self) -> list[str]:
        return self._episodes.pool.trace.log.item_ids

    def _tensor(self, values: np.ndarray) -> torch.Tensor:
        return self._episodes.pool.trace.model.tensor(values)

    def starts(self, options: dict[str, Any], rows: np.ndarray) -> np.ndarray:
        """Each row's index in the pool that the `options` of a reset ask for, or -1 for any."""
        unknown = [name for name in options if name != "session"]
        require(not unknown, f"reset takes the option 'session', and not {unknown}.")
        asked, starts = np.asarray(options.get("session"), object), np.full(self.count, -1)
        require(asked.shape in ((), rows.shape), f"Give one session, or a list of {self.count}.")
        asked, spans = np.broadcast_to(asked, rows.shape), self._episodes.pool.spans
        sessions = spans.sessions
        for row in np.flatnonzero(rows):
            if (session := asked[row]) is None:
                continue
            number = int(session) if isinstance(session, Integral) else -1
            place = np.searchsorted(sessions, number)
            starts[row] = np.searchsorted(spans.firsts, place, "right") - 1
            require(
                number in sessions[place : place + 1],
                f"Session {session!r} is not one of this env's episodes: give a number that its "
                f"`info['session']` has held, such as {sessions[0]}.",
            )
        return starts

    def seed(
        self, rows: np.ndarray, seeds: Sequence[int | None], env: gym.Env | gym.vector.VectorEnv
    ) -> None:
        """Seed `rows`. With no seed, `env.np_random` gives a first one, or each if it was set."""
        due = rows & (~self.started | (env.np_random_seed == _SET_BY_USER))
        values = np.zeros(self.count, np.int64)
        for row, seed in enumerate(seeds):
            if seed is not None:
                values[row], due[row] = seed % 2**63, rows[row]
            elif due[row]:
                values[row] = env.np_random.integers(2**63)
        if due.any():
            self._episodes.seed(self._tensor(values), self._tensor(due))

    def reset(self, rows: np.ndarray, starts: np.ndarray | int = -1) -> None:
        """Start the next episode in `rows`."""
        episodes = self._episodes
        self._chosen = np.where(rows, starts, self._chosen)
        episodes.chosen = self._tensor(self._chosen) if self._chosen.max() >= 0 else None
        episodes.reset(self._tensor(rows))
        self.started |= rows
        self.ended &= ~rows
        if self._last is not None:
            self._last[3][rows] = False

    def require_running(self, ended_ok: bool = False) -> None:
        if not self.started.all():
            raise ResetNeeded("Call `reset()` before `step()` or `render()`.")
        if not ended_ok and self.ended.any():
            raise ResetNeeded(
                "The episode has ended: call `reset()`, in a vector env with "
                "`options={'reset_mask': terminated | truncated}`."
            )

    def step(self, actions: np.ndarray) -> tuple[np.ndarray, Info]:
        """The rewards and the info. A row that had ended earns zero."""
        episodes, action = self._episodes, self._tensor(actions)
        before = episodes.cursor
        step = episodes.step(action)
        self._last = (episodes.replay, before, action, ~self.ended)
        reward = np.where(self.ended, 0, step.reward.numpy(force=True)).astype(np.float64)
        self.ended = step.terminated.numpy(force=True).copy()
        info = self.info(before)
        info["ranks"] = step.ranks.numpy(force=True)
        info["neutral_ranks"] = step.neutral_ranks.numpy(force=True)
        if self._top_k:
            real = step.ranks > 0
            info["targets"] = episodes.replay.targets(step.events).where(real, -1).numpy(force=True)
            info["slates"] = step.slates(self._top_k).where(real[..., None], -1).numpy(force=True)
        return reward, info

    def observe(self) -> np.ndarray:
        return observe(self.options, self._episodes.replay, self._episodes.cursor)

    def info(self, cursor: Cursor | None = None) -> Info:
        """Where each row stands, before any target is ranked."""
        cursor, log = cursor or self._episodes.cursor, self._episodes.replay.log
        sessions = self._episodes.replay.sessions[cursor.slot.numpy(force=True)]
        ranks = np.zeros((self.count, self.options.settings.interval), np.int64)
        items = {"targets": ranks - 1, "slates": np.full((*ranks.shape, self._top_k), -1)}
        return (items if self._top_k else {}) | {
            "user": log.user_id_array[log.session_users[sessions]],
            "session": sessions,
            "position": cursor.seen.numpy(force=True) + 1,
            "ranks": ranks,
            "neutral_ranks": ranks.copy(),
        }

    def render(self, row: int) -> str:
        """The decision just taken or, after a reset, the one that is due."""
        self.require_running(ended_ok=True)
        part = slice(row, row + 1)
        if self._last is None or not self._last[3][row]:
            return describe(self._episodes.replay, self._episodes.cursor.take(part), None)
        replay, cursor, action, _ = self._last
        return describe(replay, cursor.take(part), action[part])

    def close(self) -> None:
        """Let go of the weights and the states. A later call loads them again."""
        self.__dict__ = self.__getstate__()

    def __getstate__(self) -> dict[str, Any]:
        """The options and the position. Weights and states are loaded again from the run."""
        state = vars(self) | {"_last": None}
        episodes = state.pop("_episodes", None)
        if episodes is not None and self.started.any():
            state["_position"] = {
                key: value.numpy(force=True) for key, value in episodes.state_dict().items()
            }
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        register_conversions()
        self.__dict__ = state | {key: state[key].copy() for key in ("started", "ended")}
        _ = self._episodes  # refuses now if the run was replaced
