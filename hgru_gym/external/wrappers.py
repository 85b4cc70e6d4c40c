"""Applies an env's wrappers to observations and actions, without stepping the env."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import gymnasium as gym
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate

from hgru_gym.errors import require

Transform = Callable[[Any], Any]
_LIBRARIES = ("gymnasium", "stable_baselines3", "hgru_gym")
# Their classes whose `step` and `reset` change observations and actions only through the methods
# that `Wrapped` calls. Any other may remember earlier steps, as a frame stack does.
_KNOWN_STEPS = {
    *("Wrapper", "ObservationWrapper", "ActionWrapper", "RewardWrapper", "VectorWrapper"),
    *("VectorObservationWrapper", "VectorActionWrapper", "VectorRewardWrapper"),
    *("TimeLimit", "Autoreset", "OrderEnforcing", "PassiveEnvChecker", "RecordEpisodeStatistics"),
    *("NormalizeObservation", "NormalizeReward", "VectorizeTransformObservation"),
    *("DictInfoToList", "RenderCollection", "SyncVectorEnv"),
    *("VecEnv", "VecEnvWrapper", "VecNormalize", "VecMonitor", "VecCheckNan"),
    *("Monitor", "DummyVecEnv", "BatchedVecEnv"),
}


class Wrapped:
    """A Gymnasium env or vector env, or a Stable-Baselines3 `VecEnv`, split into its layers."""

    def __init__(self, env: Any) -> None:
        self._layers: list[Any] = []  # outermost first
        while (inner := _inner(env)) is not None:
            steps = [
                name
                for name in ("step", "step_async", "step_wait", "reset")
                if hasattr(type(env), name)
            ]
            require(
                all(_is_known(type(env), name) for name in steps),
                f"The wrapper {type(env).__name__} has a step or a reset of its own, which cannot "
                "be replayed: give the env inside it, and do what it does in your policy.",
            )
            self._layers.append(env)
            env = inner
        self.base = env

    @contextmanager
    def around(self, policy: Transform) -> Iterator[Transform]:
        """Yield `policy` as the base env would see it, and freeze running means meanwhile."""
        running = [one for one in self._layers if vars(one).get("_update_running_mean")]
        try:
            for layer in running:
                layer.update_running_mean = False
            for layer in self._layers:
                policy = _through(layer, policy)
            yield policy
        finally:
            for layer in running:
                layer.update_running_mean = True


def _inner(env: Any) -> Any:
    """Return the env that `env` wraps, or the first of those that it steps in turn."""
    if isinstance(env, gym.Wrapper | gym.vector.VectorWrapper):
        return env.env
    own = getattr(env, "__dict__", {})
    inner = own.get("venv", own.get("envs"))
    return inner[0] if isinstance(inner, list) else inner


def _is_known(kind: type, method: str) -> bool:
    owner = next(one for one in kind.__mro__ if method in vars(one))
    return owner.__name__ in _KNOWN_STEPS and owner.__module__.partition(".")[0] in _LIBRARIES


def _through(layer: Any, policy: Transform) -> Transform:
    """Return the policy for the env inside `layer`, given the policy for `layer`."""
    if isinstance(layer, gym.ObservationWrapper):
        spaces = layer.env.observation_space, layer.observation_space
        return lambda seen: policy(_by_row(layer.observation, *spaces, seen))
    if isinstance(layer, gym.ActionWrapper):
        spaces = layer.action_space, layer.env.action_space
        return lambda seen: _by_row(layer.action, *spaces, policy(seen))
    if isinstance(layer, gym.vector.VectorObservationWrapper):
        spaces = layer.env.single_observation_space, layer.single_observation_space
        return lambda seen: policy(_by_batch(layer.observations, *spaces, layer.num_envs, seen))
    if isinstance(layer, gym.vector.VectorActionWrapper):
        spaces = layer.single_action_space, layer.env.single_action_space
        return lambda seen: _by_batch(layer.actions, *spaces, layer.num_envs, policy(seen))
    if hasattr(type(layer), "normalize_obs"):
        return lambda seen: policy(layer.normalize_obs(seen))
    return policy


def _by_row(change: Transform, before: gym.Space, after: gym.Space, batch: Any) -> Any:
    return _stacked(after, [change(row) for row in _rows(before, batch)])


def _by_batch(change: Transform, before: gym.Space, after: gym.Space, size: int, batch: Any) -> Any:
    """Apply a vector env's wrapper, which takes only batches of its own `size`."""
    rows, changed = _rows(before, batch), []
    for start in range(0, len(rows), size):
        part = rows[start : start + size]
        padded = _stacked(before, part + part[-1:] * (size - len(part)))
        changed += _rows(after, change(padded))[: len(part)]
    return _stacked(after, changed)


def _rows(space: gym.Space, batch: Any) -> list[Any]:
    return list(iterate(batch_space(space), deepcopy(batch)))  # a wrapper may reuse its buffer


def _stacked(space: gym.Space, rows: list[Any]) -> Any:
    return concatenate(space, rows, create_empty_array(space, len(rows)))  # type: ignore[arg-type]
