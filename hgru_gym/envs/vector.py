"""The Gymnasium vector env: seeding, autoreset and infos over a `TensorEnv`."""

from collections.abc import Sequence
from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np
import torch
from gymnasium import Env
from gymnasium.error import ResetNeeded
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from torch import Tensor
from torch.utils._pytree import tree_map_only

from hgru_gym._support.devices import full_precision
from hgru_gym.envs.arrays import Info, checked_actions, numpy_info, register_conversions, with_masks
from hgru_gym.envs.dynamics import Step
from hgru_gym.envs.observations import observation_layout, observe
from hgru_gym.envs.options import EnvOptions
from hgru_gym.envs.render import render_row
from hgru_gym.envs.rewards import require_usable
from hgru_gym.envs.tensor_env import TensorEnv
from hgru_gym.errors import require, require_choice
from hgru_gym.sessions import SessionBatch, choose_rows

METADATA = {"render_modes": ["ansi"], "render_fps": 4}
_SET_BY_USER = -1  # Gymnasium's `np_random_seed` once `np_random` has been assigned


class HGRU4RECVectorEnv(VectorEnv):
    """`num_envs` of `HGRU4RECEnv`, stepped as one batch. It gives what `SyncVectorEnv` would.

    It computes on tensors, and converts its results last unless `array` is `torch`. A call that is
    refused changes nothing.
    """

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
        if not isinstance(autoreset_mode, AutoresetMode):
            require_choice("autoreset_mode", autoreset_mode, [mode.value for mode in AutoresetMode])
        register_conversions()
        self.num_envs = num_envs
        self.autoreset_mode = AutoresetMode(autoreset_mode)
        self.options = given = EnvOptions.parse(**options)
        self.metadata = {**METADATA, "autoreset_mode": self.autoreset_mode, "torch": given.is_torch}
        self.render_mode = given.render_mode
        self._identity = given.identity()
        self._step_limit = limit or 2**62
        self._started = np.zeros(num_envs, bool)
        self._position: dict[str, Any] = {}  # of the envs, while they are not loaded
        self._last_step: Step | None = None

        trace, strategy = self._env.pool.trace, given.settings.action_strategy
        require_usable(given.settings.reward, trace.log)
        self._top_k = min(given.top_k, trace.model.n_items)
        self._steps = torch.zeros_like(self._env.seeds)
        self._ended = self._steps > 0  # and not yet reset
        # Whether looking at a value costs nothing, or is paid for anyway.
        self._may_sync = not given.is_torch or self.device.type == "cpu"
        self.single_observation_space, self.observation_slices = observation_layout(
            strategy, trace.model.network, given.observation, given.settings.simulated
        )
        self.single_action_space = strategy.action_space(trace.model.hidden_size)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    @property
    def device(self) -> torch.device:
        """Where the model runs, and where the tensors of `array="torch"` are."""
        return self._env.seeds.device

    @property
    def item_ids(self) -> list[str]:
        """The log's id of each item index."""
        return self._env.pool.trace.log.item_ids

    @property
    def user_ids(self) -> list[str]:
        """The log's id of each user index."""
        return self._env.pool.trace.log.user_ids

    @property
    def neutral_action(self) -> Any:
        """The actions that give the frozen model's ranking."""
        zeros = np.zeros(self.action_space.shape or (), self.action_space.dtype)
        return self._tensor(zeros) if self.options.is_torch else zeros

    def reset(
        self,
        *,
        seed: int | Sequence[int | None] | None = None,
        options: dict[str, Any] | None = None,
    ) -> tuple[Any, Info]:
        options = dict(options or {})
        mask = self._tensor(options.pop("reset_mask", np.ones(self.num_envs, bool)))
        require(
            mask.shape == (self.num_envs,) and mask.dtype == torch.bool,
            f"reset_mask must be a boolean array of shape ({self.num_envs},).",
        )
        observations, info = self.reset_envs(self, mask, seed, options)
        return self.convert(observations, _masked(info, mask))

    @full_precision()
    def reset_envs(
        self, owner: Env | VectorEnv, mask: Tensor, seed: Any, options: Info
    ) -> tuple[Tensor, Info]:
        """Reset the envs of a mask, and return tensors. The infos have no masks."""
        chosen = self._chosen_episodes(options, mask) if options else None
        if seed is not None or not self._started.all() or owner.np_random_seed == _SET_BY_USER:
            self._seed(owner, mask, seed)
        self._restart(mask, chosen)
        observations, info = self._observe(self._env.sessions)
        return observations, self._fresh_info() | info

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, Info]:
        *results, info, final = self.step_envs(actions, self.num_envs)
        return self.convert(*results, with_masks(info, torch.ones_like(results[-1])) | final)

    @full_precision()
    def step_envs(self, actions: Any, *rows: int) -> tuple[Any, ...]:
        """Step every env with `actions` of these `rows`, and return tensors.

        The infos have no masks. After them come those of the episodes that ended and were reset.
        """
        env, mode = self._env, self.autoreset_mode
        self._require_running(ended_ok=mode is not AutoresetMode.DISABLED)
        actions = checked_actions(self.single_action_space, actions, *rows).to(self.device)
        idle = self._ended  # for these envs, the step is no transition
        step, rewards = env.step(actions.nan_to_num())
        self._last_step = step
        self._steps = self._steps + 1
        rewards = rewards.where(actions[:, 0].isfinite(), torch.nan).masked_fill_(idle, 0)
        terminated = step.terminated & ~idle
        truncated = (self._steps >= self._step_limit) & ~idle
        self._ended = idle | terminated | truncated
        info, final = self._locate(step.before) | step.info(self._top_k), {}

        restarting = self._ended if mode is AutoresetMode.SAME_STEP else idle
        may_restart = not self._may_sync or bool(restarting.any())
        if mode is AutoresetMode.SAME_STEP and (may_restart or self.options.is_torch):
            final = self._final_info(info, restarting)
        if may_restart and mode is not AutoresetMode.DISABLED:
            self._restart(restarting)
            fresh = self._fresh_info()
            info = {key: choose_rows(restarting, fresh[key], info[key]) for key in info}
        observations, upcoming = self._observe(env.sessions)
        rewards = rewards if self.options.is_torch else rewards.double()
        return observations, rewards, terminated, truncated, info | upcoming, final

    def convert(self, *results: Any) -> Any:
        """Return some tensors and then the infos, as the kind of `array` that was asked for."""
        if self.options.is_torch:
            return results
        *tensors, info = results
        ids = self._env.pool.trace.log.user_id_array if self.options.user_ids else None
        return *(one.numpy(force=True) for one in tensors), numpy_info(info, ids)

    @full_precision()
    def render(self) -> Any:
        if not self.render_mode:
            return None
        self._require_running(ended_ok=True)
        steps = (self._last_step if count else None for count in self._steps.tolist())
        return tuple(render_row(self._env.sessions, step, row) for row, step in enumerate(steps))

    def close(self, **kwargs: Any) -> None:
        """Free the weights and the states. A later call loads them again."""
        if "_env" in vars(self):  # Gymnasium may close an env whose options were refused
            self.__dict__ = self.__getstate__()
        super().close(**kwargs)

    def __getstate__(self) -> dict[str, Any]:
        """Return the options and the position. Weights and states are loaded from the run."""
        state: dict[str, Any] = vars(self) | {"_last_step": None}
        env = state.pop("_env", None)
        if env is not None and self._started.any() and not env.seeds.is_meta:
            state["_position"] = tree_map_only(Tensor, Tensor.cpu, env.state_dict())
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        register_conversions()
        self.__dict__ = state
        _ = self._env  # raises now if the run has been replaced

    @cached_property
    @full_precision()
    def _env(self) -> TensorEnv:
        require(
            self.options.identity() == self._identity,
            f"The run at {self.options.run} is no longer the one that this env was made from: "
            "restore that run, or make a new env.",
        )
        env = TensorEnv(self.options.pool(), self.num_envs, lazy=True)
        if self._position:
            env.load_state_dict(self._position)
        return env

    def _tensor(self, values: Any) -> Tensor:
        return torch.as_tensor(values, device=self.device)

    def _require_running(self, ended_ok: bool) -> None:
        if not self._started.all():
            raise ResetNeeded("Call `reset()` before `step()` or `render()`.")
        if not ended_ok and self._may_sync and self._ended.any():
            raise ResetNeeded(
                "The episode has ended: call `reset()`, in a vector env with "
                "`options={'reset_mask': terminated | truncated}`."
            )

    def _restart(self, mask: Tensor, chosen: Tensor | None = None) -> None:
        self._env.reset(mask, chosen)
        self._steps = self._steps.masked_fill(mask, 0)
        self._ended = self._ended & ~mask

    def _observe(self, sessions: SessionBatch) -> tuple[Tensor, Info]:
        """Return the observations, and the info that describes the next decision."""
        observations = observe(sessions, self.options.observation)
        return observations, self._env.dynamics.decision_info(sessions)

    def _locate(self, sessions: SessionBatch) -> Info:
        user, session = self._env.dynamics.origins.index_select(1, sessions.slot)
        return {"user": user, "session": session, "position": sessions.length + 1}

    def _fresh_info(self) -> Info:
        """Return the info of envs that have taken no step yet."""
        blank = self._env.dynamics.blank_info(self.num_envs, self._top_k)
        return self._locate(self._env.sessions) | blank

    def _final_info(self, info: Info, ended: Tensor) -> Info:
        """Return `final_obs` and `final_info`. Envs that have not `ended` have zeros there."""
        sessions, places = self._env.sessions, slice(None)
        if self._may_sync:  # then only those envs are observed, or any one if there is none
            rows = ended.nonzero()[:, 0]
            sessions = sessions.take(rows if len(rows) else slice(1))
            places = (ended.cumsum(0) - 1).clamp_(min=0)  # type: ignore[assignment]
        observations, upcoming = self._observe(sessions)
        info = info | {key: values[places] for key, values in upcoming.items()}
        final = _masked({"final_obs": observations[places]}, ended)
        return final | with_masks({"final_info": _masked(info, ended)}, ended)

    def _seed(self, owner: Env | VectorEnv, mask: Tensor, seed: Any) -> None:
        """Seed the envs of a mask.

        An env with no seed takes its first from `owner.np_random`, or every one if that was set.
        """
        count = self.num_envs
        if not np.iterable(seed):
            seed = [None if seed is None else seed + row for row in range(count)]
        seeds = list(seed)
        given = [one for one in seeds if one is not None]
        require(
            len(seeds) == count
            and all(isinstance(one, Integral) and int(one) >= 0 for one in given),
            f"Give one whole, non-negative seed, or a list of {count}.",
        )
        base: Any = Env if isinstance(owner, Env) else VectorEnv
        base.reset(owner, seed=int(given[0]) if given else None)
        resets = np.ones_like(self._started) if mask.is_meta else mask.numpy(force=True)
        due = resets & (~self._started | (owner.np_random_seed == _SET_BY_USER))
        values = np.zeros(count, np.int64)
        for row, one in enumerate(seeds):
            if one is not None:
                values[row], due[row] = int(one) % 2**63, resets[row]
            elif due[row]:
                values[row] = owner.np_random.integers(2**63)
        self._env.seed(self._tensor(values), self._tensor(due))
        self._started = self._started | resets

    def _chosen_episodes(self, options: Info, mask: Tensor) -> Tensor:
        """Return the episode that the options of a reset ask for in each env, or -1 for any."""
        unknown = [name for name in options if name != "session"]
        require(not unknown, f"reset takes the option 'session', and not {unknown}.")
        asked = np.asarray(tree_map_only(Tensor, Tensor.tolist, options["session"]), object)
        require(asked.shape in ((), mask.shape), f"Give one session, or a list of {self.num_envs}.")
        episodes, chosen = self._env.pool.episodes, np.full(self.num_envs, -1)
        for row in np.flatnonzero(mask.numpy(force=True)):
            if (session := np.broadcast_to(asked, mask.shape)[row]) is not None:
                number = int(session) if isinstance(session, Integral) else -1
                place = np.searchsorted(episodes.sessions, number)
                require(
                    number in episodes.sessions[place : place + 1],
                    f"Session {session!r} is not one of this env's episodes: give a number that "
                    f"its `info['session']` has held, such as {episodes.sessions[0]}.",
                )
                chosen[row] = episodes.containing(place)
        return self._tensor(chosen)


def _masked(info: Info, mask: Tensor) -> Info:
    """Return infos with their masks, and with zeros outside the mask."""
    zeroed = {key: choose_rows(mask, x, x.new_zeros(())) for key, x in info.items()}
    return with_masks(zeroed, mask)
