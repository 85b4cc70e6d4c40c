"""The NumPy side of the core, which the single and the vector env both wrap."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.error import ResetNeeded

from hgru_gym.envs.faces.options import EnvOptions
from hgru_gym.envs.faces.render import describe
from hgru_gym.envs.observations import action_size, observation_bounds
from hgru_gym.envs.replay.core import Core, Cursor
from hgru_gym.envs.replay.episodes import Episodes
from hgru_gym.errors import InputError, require

Info = dict[str, np.ndarray]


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


def observe(options: EnvOptions, core: Core, cursor: Cursor) -> np.ndarray:
    view = core.observe if options.observation == "all" else core.actor_inputs
    return view(cursor).numpy(force=True)


class Rows:
    """Some episodes, with checked inputs and NumPy outputs. A refused call changes nothing."""

    def __init__(self, options: EnvOptions, count: int) -> None:
        self.options, self.count = options, count
        self._episodes = Episodes(options.pool(), count)
        replay = self._episodes.pool.replay
        self._log, self._tensor = replay.log, replay.model.tensor
        size = replay.model.hidden_size
        self.slices = options.slices(size)
        width = max(part.stop for part in self.slices.values())
        low, high = observation_bounds(options.settings, size)[:, -width:]
        self.observation_space = spaces.Box(low, high, dtype=np.float32)
        self.action_space = spaces.Box(-1, 1, (action_size(options.settings, size),), np.float32)
        self.started, self.ended = np.zeros(count, bool), np.zeros(count, bool)
        self._last: tuple[Core, Cursor, torch.Tensor, np.ndarray] | None = None

    def reset(self, rows: np.ndarray, seeds: Sequence[int | None] | None = None) -> None:
        """Start the next episode in `rows`. A row with no seed yet gets a random one."""
        if seeds is not None or not self.started.all():
            values = np.random.default_rng().integers(2**63, size=self.count)
            seeded = ~self.started
            for row, seed in enumerate(seeds or ()):
                if seed is not None:
                    values[row], seeded[row] = seed % 2**63, True
            self._episodes.seed(self._tensor(values), self._tensor(seeded & rows))
        self._episodes.reset(self._tensor(rows))
        self.started |= rows
        self.ended &= ~rows
        if self._last is not None:
            self._last[3][rows] = False

    def require_running(self, ended_ok: bool = False) -> None:
        if not self.started.all():
            raise ResetNeeded("Call `reset()` before `step()` or `render()`.")
        if not ended_ok and self.ended.any():
            raise ResetNeeded(
                "The session has ended: call `reset()`, in a vector env with "
                "`options={'reset_mask': terminated}`."
            )

    def step(self, actions: np.ndarray) -> tuple[np.ndarray, Info]:
        """The rewards and the info. A row that had ended stays where it is, and earns zero."""
        episodes, action = self._episodes, self._tensor(actions)
        before = episodes.cursor
        outcome = episodes.step(action)
        self._last = (episodes.core, before, action, ~self.ended)
        self.ended = outcome.terminated.numpy(force=True).copy()
        info = self.info()
        info["ranks"] = outcome.ranks.numpy(force=True)
        info["neutral_ranks"] = outcome.neutral_ranks.numpy(force=True)
        info["position"] = before.seen.numpy(force=True) + 1
        return outcome.reward.numpy(force=True).astype(np.float64), info

    def observe(self) -> np.ndarray:
        return observe(self.options, self._episodes.core, self._episodes.cursor)

    def info(self) -> Info:
        """Where each row stands, before any target is ranked."""
        cursor = self._episodes.cursor
        sessions = self._episodes.core.sessions[cursor.slot.numpy(force=True)]
        ranks = np.zeros((self.count, self.options.settings.interval), np.int64)
        return {
            "user": self._log.user_id_array[self._log.session_users[sessions]],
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
            return describe(self._episodes.core, self._episodes.cursor.take(part), None)
        core, cursor, action, _ = self._last
        return describe(core, cursor.take(part), action[part])

    def __getstate__(self) -> dict[str, Any]:
        """The options and the position. Weights and states are loaded again from the run."""
        position = {
            key: value.numpy(force=True) for key, value in self._episodes.state_dict().items()
        }
        return {"options": self.options, "flags": (self.started, self.ended), "position": position}

    def __setstate__(self, state: dict[str, Any]) -> None:
        started, ended = state["flags"]
        Rows.__init__(self, state["options"], len(started))
        self.started, self.ended = started.copy(), ended.copy()
        if started.any():
            position = {key: self._tensor(value.copy()) for key, value in state["position"].items()}
            self._episodes.load_state_dict(position)
