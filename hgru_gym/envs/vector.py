"""The native Gymnasium vector envs: the replay or the simulator, with many rows."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from hgru_gym.envs.faces.rows import Info, checked_for
from hgru_gym.envs.single import METADATA, HGRU4RECEnv
from hgru_gym.errors import require, require_choice


class HGRU4RECVectorEnv(VectorEnv[np.ndarray, np.ndarray, np.ndarray]):
    """`num_envs` of `HGRU4RECEnv`, stepped as one batch. It gives what `SyncVectorEnv` would."""

    single = HGRU4RECEnv

    def __init__(
        self,
        num_envs: int = 1,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
        max_episode_steps: int | None = None,
        **options: Any,
    ) -> None:
        require(isinstance(num_envs, Integral) and num_envs >= 1, "num_envs must be at least 1.")
        limit = None if max_episode_steps == -1 else max_episode_steps  # as in `gym.make`
        require(
            limit is None or (isinstance(limit, Integral) and limit >= 1),
            f"max_episode_steps must be a whole number, at least 1; it is {limit!r}.",
        )
        self._step_limit, self._steps = limit or np.inf, np.zeros(num_envs, np.int64)
        if not isinstance(autoreset_mode, AutoresetMode):
            require_choice("autoreset_mode", autoreset_mode, [mode.value for mode in AutoresetMode])
        self.num_envs, self.autoreset_mode = num_envs, AutoresetMode(autoreset_mode)
        self.metadata = {**METADATA, "autoreset_mode": self.autoreset_mode}
        self.options = self.single.options_type.parse(**options)
        self._rows = rows = self.single.rows_type(self.options, num_envs)
        self.single_observation_space = rows.observation_space
        self.single_action_space = rows.action_space
        self.observation_space = batch_space(rows.observation_space, num_envs)
        self.action_space = batch_space(rows.action_space, num_envs)
        self.observation_slices, self.render_mode = rows.slices, self.options.render_mode

    @property
    def item_ids(self) -> list[str]:
        """The log's id of each item index."""
        return self._rows.log.item_ids

    @property
    def neutral_action(self) -> np.ndarray:
        return self._rows.neutral_actions()

    def reset(
        self,
        *,
        seed: int | Sequence[int | None] | None = None,
        options: dict[str, Any] | None = None,
    ) -> tuple[np.ndarray, dict[str, Any]]:
        options = dict(options or {})
        chosen = np.asarray(options.pop("reset_mask", np.ones(self.num_envs, bool)))
        require(
            chosen.shape == (self.num_envs,) and chosen.dtype == bool,
            f"reset_mask must be a boolean array of shape ({self.num_envs},).",
        )
        seeds, starts = self._row_seeds(seed), self._rows.starts(options, chosen)
        super().reset(seed=next((one for one in seeds if one is not None), None))
        self._rows.seed(chosen, seeds, self)
        self._rows.reset(chosen, starts)
        self._steps[chosen] = 0
        return self._rows.observe(), _masked(self._rows.info(), chosen)

    def step(
        self, actions: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        rows, mode = self._rows, self.autoreset_mode
        rows.require_running(ended_ok=mode is AutoresetMode.NEXT_STEP)
        restarting = rows.ended
        rewards, info = rows.step(checked_for(rows.action_space, actions, self.num_envs))
        self._steps += 1
        terminated, final = rows.ended & ~restarting, {}
        truncated = (self._steps >= self._step_limit) & ~restarting
        rows.ended |= truncated
        if mode is AutoresetMode.SAME_STEP and rows.ended.any():
            restarting = rows.ended.copy()
            last = np.full(self.num_envs, None, object)
            for row, observation in zip(
                np.flatnonzero(restarting), rows.observe()[restarting], strict=True
            ):
                last[row] = observation
            final = {"final_obs": last, "final_info": _masked(info, restarting)}
            final |= {f"_{key}": restarting.copy() for key in final}
        if restarting.any():
            rows.reset(restarting)
            self._steps[restarting] = 0
            for key, fresh in rows.info().items():
                info[key][restarting] = fresh[restarting]
        infos = _masked(info, np.ones(self.num_envs, bool)) | final
        return rows.observe(), rewards, terminated, truncated, infos

    def render(self) -> Any:
        return tuple(map(self._rows.render, range(self.num_envs))) if self.render_mode else None

    def close(self, **kwargs: Any) -> None:
        if hasattr(self, "_rows"):  # Gymnasium may close an env whose options were refused
            self._rows.close()
        super().close(**kwargs)

    def _row_seeds(self, seed: Any) -> list[int | None]:
        if seed is None:
            return [None] * self.num_envs
        seeds = list(seed) if np.iterable(seed) else [seed + row for row in range(self.num_envs)]
        require(
            len(seeds) == self.num_envs
            and all(one is None or (isinstance(one, Integral) and int(one) >= 0) for one in seeds),
            f"Give one whole, non-negative seed, or a list of {self.num_envs}.",
        )
        return [None if one is None else int(one) for one in seeds]


def _masked(info: Info, rows: np.ndarray) -> dict[str, Any]:
    """Gymnasium's form: blanks outside `rows`, and a `_key` mask for each key."""
    masked = {}
    for key, values in info.items():
        masked[key], masked[f"_{key}"] = values.copy(), rows.copy()
        masked[key][~rows] = None if values.dtype == object else 0
    return masked
