"""The Gymnasium env, which is the vector env with one row."""

from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AutoresetMode

from hgru_gym.envs.arrays import Info
from hgru_gym.envs.vector import METADATA, HGRU4RECVectorEnv


class HGRU4RECEnv(gym.Env):
    """A frozen HGRU4REC, whose ranking the actions change, and a user who takes the next item.

    In replay the user takes the logged items. With a `user` argument, as in `HGRU4REC-Sim-v1`,
    a simulated user responds to the slate.

    ## Action Space
    `Box(-1, 1)`, with a value for each hidden unit under `noise` and `gate`, for the state and each
    read under `memory`, for the model and each signal under `boost`, and for each candidate under
    `slate`. Under `item` it is `Discrete`: the candidate to put first. Zero (`neutral_action`)
    changes nothing. Finite values outside the box are clipped.

    ## Observation Space
    The session's initial state, the state that the next session would start from, the session
    state and log t, and then the strategy's features. The simulator adds how much each candidate
    has been shown, and the misses in a row. `observation_slices` names the parts.

    ## Rewards
    In replay, the mean `reward` of the logged items up to the next decision, less the neutral
    policy's if `paired`. In the simulator, the reward of the item that the user took. `reward` is
    a built-in one's name, or a function of an `Outcome`.

    ## Starting State
    A session of the split, chosen by the seed and the episode's number, at its first decision.
    `reset(options={"session": ...})` chooses the one that `info["session"]` named.

    ## Episode End
    `terminated` when the session ends or, with `episode="user"`, the user's last one of the split.
    Only `max_episode_steps` truncates an episode.

    ## Arguments
    The fields of `EnvOptions`, and of `EnvSettings`. With no `run` and no `HGRU_GYM_RUN`, it is
    the bundled synthetic demo.
    """

    metadata = METADATA

    def __init__(self, **options: Any) -> None:
        self._envs = HGRU4RECVectorEnv(1, AutoresetMode.DISABLED, None, **options)
        self.options = self._envs.options
        self.metadata = METADATA | {"torch": self.options.is_torch}
        self.device = self._envs.device
        self.render_mode = self._envs.render_mode
        self.action_space = self._envs.single_action_space
        self.observation_space = self._envs.single_observation_space
        self.observation_slices = self._envs.observation_slices

    @property
    def item_ids(self) -> list[str]:
        """The log's id of each item index."""
        return self._envs.item_ids

    @property
    def user_ids(self) -> list[str]:
        """The log's id of each user index."""
        return self._envs.user_ids

    @property
    def neutral_action(self) -> Any:
        """The action that gives the frozen model's ranking."""
        return self._envs.neutral_action[0]

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, Info]:
        mask = torch.ones(1, dtype=torch.bool, device=self.device)
        return self._only_row(*self._envs.reset_envs(self, mask, seed, options or {}))

    def step(self, action: Any) -> tuple[Any, Any, Any, Any, Info]:
        return self._only_row(*self._envs.step_envs(action)[:-1])

    def render(self) -> Any:
        return self._envs.render()[0] if self.render_mode else None

    def close(self) -> None:
        self._envs.close()

    def _only_row(self, *results: Any) -> Any:
        *arrays, info = self._envs.convert(*results)
        return *map(_first, arrays), {key: _first(value) for key, value in info.items()}


def _first(values: Any) -> Any:
    """Return the first row. NumPy's scalars become Python's, and torch's stay on their device."""
    return values.item() if isinstance(values, np.ndarray) and values.ndim == 1 else values[0]
