"""The NumPy side of either dynamics, which the single and the vector env both wrap."""

from collections.abc import Sequence
from functools import cached_property
from numbers import Integral
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.error import ResetNeeded

from hgru_gym.data.log import Log
from hgru_gym.envs.faces.conversion import register_conversions
from hgru_gym.envs.faces.options import Options
from hgru_gym.envs.rewards import require_usable
from hgru_gym.errors import InputError, require

Info = dict[str, np.ndarray]
_SET_BY_USER = -1  # Gymnasium's `np_random_seed` once `np_random` was assigned


def checked_actions(actions: Any, shape: tuple[int, ...], choices: int = 0) -> np.ndarray:
    """`actions` as float32, clipped to the box; or, with `choices`, as whole numbers below it."""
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
    if choices:
        require(
            bool(((values >= 0) & (values < choices) & (values == values.round())).all()),
            f"An action must be a whole number from 0 to {choices - 1}: a candidate's place.",
        )
        return values.astype(np.int64)
    return values.clip(-1, 1).astype(np.float32)


def checked_for(space: Any, actions: Any, *rows: int) -> np.ndarray:
    return checked_actions(actions, (*rows, *space.shape), int(getattr(space, "n", 0)))


class Rows:
    """Some episodes, with checked inputs and NumPy outputs. A refused call changes nothing.

    A subclass sets the spaces, and gives the members that are not implemented here.
    """

    observation_space: spaces.Box
    action_space: Any
    slices: dict[str, slice]

    def __init__(self, options: Options, count: int) -> None:
        register_conversions()
        self.options, self.count = options, count
        self._identity = options.identity()
        self._position: dict[str, np.ndarray] = {}  # of the episodes, while they are not loaded
        self._chosen = np.full(count, -1)
        self.started, self.ended, self._stepped = np.zeros((3, count), bool)
        self._last: Any = None  # what `render` needs of the last step, for the rows that `_stepped`
        require_usable(options.settings.reward, self.log)

    def load(self) -> Any:
        """The episodes on tensors, with `seeds`, `chosen`, `seed`, `reset` and a state dict."""
        raise NotImplementedError

    @property
    def log(self) -> Log:
        raise NotImplementedError

    @property
    def sessions(self) -> np.ndarray:
        """Those that its episodes hold, in order."""
        raise NotImplementedError

    def episode_at(self, place: int) -> int:
        """The episode that holds one of `sessions`."""
        return place

    def advance(self, actions: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, Info]:
        """Step every row: the rewards, which rows have ended, and the info."""
        raise NotImplementedError

    def observe(self) -> np.ndarray:
        raise NotImplementedError

    def info(self) -> Info:
        """Where each row stands, with blanks for what a step adds."""
        raise NotImplementedError

    def describe(self, row: int, last: Any) -> str:
        """The `last` step or, if that is None, the decision that is due."""
        raise NotImplementedError

    @cached_property
    def _episodes(self) -> Any:
        require(
            self.options.identity() == self._identity,
            f"The run at {self.options.run} is no longer the one that this env was made from: "
            "restore that run, or make a new env.",
        )
        episodes = self.load()
        if self._position:
            saved = self._position | {"chosen": self._chosen}
            tensors = {k: torch.tensor(x, device=episodes.seeds.device) for k, x in saved.items()}
            episodes.chosen = tensors.pop("chosen")
            episodes.load_state_dict(tensors)
        return episodes

    def _tensor(self, values: np.ndarray) -> torch.Tensor:
        return torch.as_tensor(values, device=self._episodes.seeds.device)

    def users_of(self, sessions: np.ndarray) -> np.ndarray:
        users = self.log.session_users[sessions]
        return self.log.user_id_array[users] if self.options.user_ids else users

    def neutral_actions(self) -> np.ndarray:
        return np.zeros((self.count, *self.action_space.shape), self.action_space.dtype)

    def starts(self, options: dict[str, Any], rows: np.ndarray) -> np.ndarray:
        """Each row's index in the pool that the `options` of a reset ask for, or -1 for any."""
        unknown = [name for name in options if name != "session"]
        require(not unknown, f"reset takes the option 'session', and not {unknown}.")
        asked, starts = np.asarray(options.get("session"), object), np.full(self.count, -1)
        require(asked.shape in ((), rows.shape), f"Give one session, or a list of {self.count}.")
        asked, sessions = np.broadcast_to(asked, rows.shape), self.sessions
        for row in np.flatnonzero(rows):
            if (session := asked[row]) is None:
                continue
            number = int(session) if isinstance(session, Integral) else -1
            place = int(np.searchsorted(sessions, number))
            starts[row] = self.episode_at(place)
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
        self._stepped[rows] = False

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
        reward, ended, info = self.advance(self._tensor(actions))
        self._stepped, self.ended = ~self.ended, ended.numpy(force=True).copy()
        return np.where(self._stepped, reward.numpy(force=True), 0).astype(np.float64), info

    def render(self, row: int) -> str:
        self.require_running(ended_ok=True)
        return self.describe(row, self._last if self._stepped[row] else None)

    def close(self) -> None:
        """Let go of the weights and the states. A later call loads them again."""
        self.__dict__ = self.__getstate__()

    def __getstate__(self) -> dict[str, Any]:
        """The options and the position. Weights and states are loaded again from the run."""
        state: dict[str, Any] = vars(self) | {"_last": None, "_stepped": np.zeros(self.count, bool)}
        episodes = state.pop("_episodes", None)
        if episodes is not None and self.started.any():
            state["_position"] = {
                key: value.numpy(force=True) for key, value in episodes.state_dict().items()
            }
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        register_conversions()
        self.__dict__ = state | {key: state[key].copy() for key in ("started", "ended", "_stepped")}
        _ = self._episodes  # refuses now if the run was replaced
