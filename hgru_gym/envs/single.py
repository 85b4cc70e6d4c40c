"""The Gymnasium envs: the replay or the simulator, with one row."""

from typing import Any

import gymnasium as gym
import numpy as np

from hgru_gym.envs.faces.options import EnvOptions, Options
from hgru_gym.envs.faces.replayed import ReplayedRows
from hgru_gym.envs.faces.rows import Info, Rows, checked_for

METADATA = {"render_modes": ["ansi"], "render_fps": 4}


class HGRU4RECEnv(gym.Env[np.ndarray, np.ndarray]):
    """Replays logged sessions through a frozen HGRU4REC, whose ranking actions change.

    ## Action Space
    `Box(-1, 1)`: H values for `noise` and `gate`; for `memory`, one to rescale the state and one
    per read; for `boost`, one to rescale the model's scores and one per signal. Zero
    (`neutral_action`) changes nothing. Finite values outside the box are clipped.

    ## Observation Space
    The session's first state, the state that the next session would start from, the session
    state, and log t; then any features. `observation_slices` names the parts.

    ## Rewards
    The mean `reward` of the logged items up to the next decision; if `paired`, less what the
    neutral policy earns on them. It is a built-in one's name, or a function of an `Outcome`.

    ## Starting State
    A session of the split, chosen by the seed and the episode's number, at its first decision.
    `reset(options={"session": ...})` chooses the one that `info["session"]` named.

    ## Episode End
    `terminated` when the session ends or, with `episode="user"`, the user's last one of the split.
    Only `max_episode_steps` truncates an episode.

    ## Arguments
    `run`, `split`, `model`, `observation`, `device`, `render_mode`, `top_k`, and the fields of
    `EnvSettings`. With no `run` and no `HGRU_GYM_RUN`, it is the bundled synthetic demo.
    """

    metadata = METADATA
    options_type: type[Options] = EnvOptions
    rows_type: type[Rows] = ReplayedRows

    def __init__(self, **options: Any) -> None:
        self.options = self.options_type.parse(**options)
        self._rows = rows = self.rows_type(self.options, 1)
        self.observation_space, self.action_space = rows.observation_space, rows.action_space
        self.observation_slices, self.render_mode = rows.slices, self.options.render_mode

    @property
    def item_ids(self) -> list[str]:
        """The log's id of each item index."""
        return self._rows.log.item_ids

    @property
    def neutral_action(self) -> np.ndarray:
        return self._rows.neutral_actions()[0]

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        row = np.ones(1, bool)
        starts = self._rows.starts(options or {}, row)
        super().reset(seed=seed)
        self._rows.seed(row, [seed], self)
        self._rows.reset(row, starts)
        return self._rows.observe()[0], _only_row(self._rows.info())

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        rows = self._rows
        rows.require_running()
        reward, info = rows.step(checked_for(rows.action_space, action)[None])
        return rows.observe()[0], float(reward[0]), bool(rows.ended[0]), False, _only_row(info)

    def render(self) -> Any:
        return self._rows.render(0) if self.render_mode else None

    def close(self) -> None:
        self._rows.close()


def _only_row(info: Info) -> dict[str, Any]:
    return {key: value.item() if value.ndim == 1 else value[0] for key, value in info.items()}
