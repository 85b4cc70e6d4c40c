"""An env's keyword arguments, and the precomputed states that envs with the same ones share."""

import os
from dataclasses import dataclass, replace
from numbers import Integral
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from hgru_gym._support.devices import resolve_device
from hgru_gym.envs.settings import (
    REPLAY_ONLY,
    SIMULATOR_ONLY,
    EnvSettings,
    default_settings,
    simulator_settings,
)
from hgru_gym.envs.tensor_env import EpisodePool
from hgru_gym.errors import InputError, require, require_choice, require_range
from hgru_gym.models.trace import Trace
from hgru_gym.runs import DEMO_RUN, Run
from hgru_gym.runs.methods import ENVIRONMENT, FINAL

# These are held weakly, so that they are freed when the last env that uses them is closed.
_traces: WeakValueDictionary[tuple, Trace] = WeakValueDictionary()
_pools: WeakValueDictionary[tuple, EpisodePool] = WeakValueDictionary()


class OptionError(InputError, TypeError):
    """An unknown keyword or render mode. Stable-Baselines3 retries only after a `TypeError`."""


@dataclass(frozen=True)
class EnvOptions:
    """An env's arguments. The fields of `settings` are keyword arguments too."""

    run: Path
    settings: EnvSettings
    split: str = "agent"
    model: str = ENVIRONMENT
    observation: str = "all"
    device: str = "cpu"
    array: str = "numpy"  # or `torch`: tensors go in and come out, on `device`
    render_mode: str | None = None
    user_ids: bool = True  # if off, `info["user"]` is a number, for libraries that take no text
    top_k: int = 0  # if above zero, replay's infos hold the targets and this many top items

    @classmethod
    def parse(cls, run: str | Path | None = None, **given: Any) -> "EnvOptions":
        """Return the options of an env's keywords. With a `user`, it is the simulator."""
        simulated = "user" in given
        require(given.get("user", "") is not None, "user must be a subclass of hgru_gym.User.")
        strategy = given.get("strategy", "slate" if simulated else "noise")
        defaults = default_settings(strategy)
        if simulated:
            defaults = simulator_settings(strategy, carry=defaults.carry)
        known = cls(DEMO_RUN, defaults).keywords()
        if unknown := sorted(given.keys() - known):
            raise OptionError(f"Unknown option {unknown[0]!r}: use {', '.join(known)}.")
        if given.get("episode") == "user":  # or no perturbation would reach a later session
            given.setdefault("carry", True)
        changes = {name: given.pop(name) for name in vars(defaults) if name in given}
        settings = replace(defaults, **changes)
        stored = Run(run or os.environ.get("HGRU_GYM_RUN") or DEMO_RUN)
        if given.get("split") == "test" or given.get("model") == FINAL:
            stored.require_held_out()
        return cls(stored.path, settings, **given)

    def __post_init__(self) -> None:
        strategy = self.settings.action_strategy
        require_choice("split", self.split, ("agent", "valid", "test"))
        require_choice("model", self.model, (ENVIRONMENT, FINAL))
        require_choice("observation", self.observation, ("all", "features"))
        require_choice("array", self.array, ("numpy", "torch"))
        require_choice("value of user_ids", self.user_ids, (True, False))
        if self.render_mode not in (None, "ansi"):
            raise OptionError(f"Unknown render_mode {self.render_mode!r}: use 'ansi' or None.")
        require(
            self.model == ENVIRONMENT or self.split == "test",
            f"hgru4rec was trained on the {self.split} sessions: use it with split='test'.",
        )
        require(
            self.observation == "all" or bool(strategy.features),
            f"The {self.settings.strategy} strategy has no features: leave `observation` out.",
        )
        require(isinstance(self.top_k, Integral), "top_k must be a whole number.")
        require_range(self, "top_k", 0, strategy.deepest_cutoff)

    @property
    def is_torch(self) -> bool:
        """Whether the env gives tensors."""
        return self.array == "torch"

    def keywords(self) -> dict[str, Any]:
        """Return the keywords that would make the env again."""
        unused = ("top_k", *REPLAY_ONLY) if self.settings.simulated else SIMULATOR_ONLY
        every = vars(self) | vars(self.settings)
        return {name: every[name] for name in every if name not in ("settings", *unused)}

    def identity(self) -> tuple[str, str]:
        """Return digests of the log and of the weights that the run folder holds now."""
        run = Run(self.run)
        return run.manifest["log"], run.digest(f"models/{self.model}")

    def trace(self) -> Trace:
        """Return the model's states over the run's log."""
        device = resolve_device(self.device)
        key = (self.run, self.identity(), device)
        if (trace := _traces.get(key)) is None:
            run = Run(self.run)
            trace = _traces[key] = Trace(run.load_model(self.model, device), run.log)
        return trace

    def pool(self) -> EpisodePool:
        """Return the episodes of the split."""
        # Two functions or classes can have one name. The pool keeps its own alive, with that id.
        trace, settings = self.trace(), self.settings
        own = (id(getattr(name, "function", None)) for name in (settings.reward, settings.user))
        key = (trace, self.split, settings, settings.action_strategy, *own)
        if (pool := _pools.get(key)) is None:
            pool = _pools[key] = EpisodePool.of(trace, self.split, settings)
        return pool
