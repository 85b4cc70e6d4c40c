"""The batched env as a Stable-Baselines3 `VecEnv`."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode

from hgru_gym.errors import require

try:
    from stable_baselines3.common.vec_env import VecEnv, VecMonitor
    from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvStepReturn
except ModuleNotFoundError as error:
    raise ImportError("hgru_gym.sb3 needs `pip install stable-baselines3`.") from error


def make_vec_env(env_id: str, num_envs: int = 1, seed: int | None = None, **options: Any) -> VecEnv:
    """Return `num_envs` of `env_id` with episode statistics. `options` are those of `gym.make`.

    Examples:
        ```python
        from stable_baselines3 import PPO

        import hgru_gym

        envs = hgru_gym.sb3.make_vec_env("HGRU4REC-Boost-v0", 64, seed=0, run="runs/shop")
        model = PPO("MlpPolicy", envs, gamma=0, n_steps=8, batch_size=512).learn(1024)
        ```
    """
    envs = BatchedVecEnv(
        gym.make_vec(env_id, num_envs, autoreset_mode=AutoresetMode.SAME_STEP, **options)
    )
    envs.seed(seed)
    return VecMonitor(envs)


class BatchedVecEnv(VecEnv):
    """Wraps one native vector env, so an attribute or a method is the same for every index."""

    def __init__(self, envs: gym.vector.VectorEnv) -> None:
        self.envs = envs
        super().__init__(envs.num_envs, envs.single_observation_space, envs.single_action_space)

    def reset(self) -> np.ndarray:
        names = {name for options in self._options for name in options}
        options = {name: [one.get(name) for one in self._options] for name in names}
        observations, info = self.envs.reset(seed=self._seeds, options=options)  # type: ignore[arg-type]
        self.reset_infos = _by_row(info)
        self._reset_seeds()
        self._reset_options()
        return observations

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, terminated, truncated, info = self.envs.step(self._actions)
        infos, ended = _by_row(info), terminated | truncated
        if ended.any():
            finals = _by_row(info["final_info"])
            for row in np.flatnonzero(ended):
                self.reset_infos[row] = infos[row]
                infos[row] = finals[row] | {"terminal_observation": info["final_obs"][row]}
        for one, cut_short in zip(infos, (truncated & ~terminated).tolist(), strict=True):
            one["TimeLimit.truncated"] = cut_short
        return observations, rewards.astype(np.float32), ended, infos

    def render(self, mode: str | None = None) -> Any:
        texts = self.envs.render()
        return texts and "\n".join(map(str, texts))

    def close(self) -> None:
        self.envs.close()

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        value = getattr(self.envs, attr_name)
        if attr_name == "neutral_action":
            value = value[0]
        return [value for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        self._require_all(indices)
        setattr(self.envs, attr_name, value)

    def env_method(
        self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any
    ) -> list[Any]:
        self._require_all(indices)
        result = getattr(self.envs, method_name)(*args, **kwargs)
        return list(result) if method_name == "render" and result else [result] * self.num_envs

    def env_is_wrapped(self, wrapper_class: type, indices: VecEnvIndices = None) -> list[bool]:
        return [False for _ in self._get_indices(indices)]

    def _require_all(self, indices: VecEnvIndices) -> None:
        whole = len(set(self._get_indices(indices))) == self.num_envs
        require(whole, "The rows share one env: leave `indices` out.")


def _by_row(info: dict[str, Any]) -> list[dict[str, Any]]:
    columns = {
        key: values.tolist() if values.ndim == 1 else values
        for key, values in info.items()
        if not key.startswith(("_", "final_"))
    }
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
