"""An env's keyword arguments, and the states that envs with the same ones share."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from numbers import Integral
from pathlib import Path
from typing import Any, Self
from weakref import WeakValueDictionary

import torch

from hgru_gym._support.devices import resolve_device
from hgru_gym.envs.replay.episodes import SessionPool
from hgru_gym.envs.settings import EnvSettings, default_settings
from hgru_gym.errors import InputError, require, require_choice, require_range
from hgru_gym.model.trace import Trace
from hgru_gym.runs import DEMO_RUN, Run
from hgru_gym.runs.methods import ENVIRONMENT, FINAL

# A forked child inherits OpenMP's thread pool without its threads, and would hang in it.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))

# Held weakly, so that they go when the last env that uses them is closed.
_traces: WeakValueDictionary[tuple, Trace] = WeakValueDictionary()
_pools: WeakValueDictionary[tuple, SessionPool] = WeakValueDictionary()


class OptionError(InputError, TypeError):
    """An unknown keyword, or a render mode that Stable-Baselines3 tries and then does without."""


@dataclass(frozen=True)
class Options:
    """Those of either dynamics. The fields of `settings` are keyword arguments too."""

    run: Path
    settings: Any
    split: str = "agent"
    observation: str = "all"
    device: str = "cpu"
    render_mode: str | None = None
    user_ids: bool = True  # off, `info["user"]` is a number, for libraries that take no text

    @classmethod
    def parse(cls, run: str | Path | None = None, **options: Any) -> Self:
        defaults = cls.default_settings(options)
        own = [field.name for field in fields(cls) if field.name != "settings"]
        shared = [field.name for field in fields(defaults)]
        if unknown := sorted(set(options) - {*own, *shared}):
            raise OptionError(f"Unknown option {unknown[0]!r}: use {', '.join(own + shared)}.")
        chosen = {name: options.pop(name) for name in shared if name in options}
        settings = replace(defaults, **chosen)
        stored = Run(run or os.environ.get("HGRU_GYM_RUN") or DEMO_RUN)
        if options.get("split") == "test" or options.get("model") == FINAL:
            stored.require_held_out()
        return cls(stored.path, settings, **options)

    @staticmethod
    def default_settings(options: Mapping[str, Any]) -> Any:
        raise NotImplementedError

    @property
    def models(self) -> tuple[str, ...]:
        raise NotImplementedError

    def __post_init__(self) -> None:
        require_choice("split", self.split, ("agent", "valid", "test"))
        require_choice("observation", self.observation, ("all", "features"))
        require_choice("value of user_ids", self.user_ids, (True, False))
        if self.render_mode not in (None, "ansi"):
            raise OptionError(f"Unknown render_mode {self.render_mode!r}: use 'ansi' or None.")

    def identity(self) -> tuple[str, ...]:
        """Digests of the log and the weights that the run folder holds now."""
        run = Run(self.run)
        return run.manifest["log"], *(run.digest(f"models/{name}") for name in self.models)


@dataclass(frozen=True)
class EnvOptions(Options):
    """The replay's."""

    settings: EnvSettings
    model: str = ENVIRONMENT
    top_k: int = 0  # above zero, infos hold the targets and as many top items

    @staticmethod
    def default_settings(options: Mapping[str, Any]) -> EnvSettings:
        settings = default_settings(options.get("strategy", "noise"))
        # Without carry, no action would reach a later session.
        return replace(settings, carry=True) if options.get("episode") == "user" else settings

    @property
    def models(self) -> tuple[str, ...]:
        return (self.model,)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("model", self.model, (ENVIRONMENT, FINAL))
        require(
            self.model == ENVIRONMENT or self.split == "test",
            f"hgru4rec was trained on the {self.split} sessions: use it with split='test'.",
        )
        require(
            self.observation == "all" or bool(self.settings.acting.features),
            f"The {self.settings.strategy} strategy has no features: leave `observation` out.",
        )
        require(isinstance(self.top_k, Integral), "top_k must be a whole number.")
        require_range(self, "top_k", 0, self.settings.acting.deepest_cutoff)

    def trace(self) -> Trace:
        device = resolve_device(self.device)
        key = (self.run, self.identity(), device)
        if (trace := _traces.get(key)) is None:
            run = Run(self.run)
            trace = _traces[key] = Trace(run.load_model(self.model, device), run.log)
        return trace

    def pool(self) -> SessionPool:
        # Two functions can have one name. The pool keeps its own alive, and with it that id.
        function = id(getattr(self.settings.reward, "function", None))
        key = (self.trace(), self.split, self.settings, function)
        if (pool := _pools.get(key)) is None:
            pool = _pools[key] = SessionPool.of(*key[:3])
        return pool
