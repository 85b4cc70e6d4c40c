"""An env's keyword arguments, and the states that envs with the same ones share."""

import os
from dataclasses import dataclass, fields, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch

from hgru_gym._support.devices import resolve_device
from hgru_gym.envs.observations import observation_slices
from hgru_gym.envs.replay.episodes import Pool
from hgru_gym.envs.settings import EnvSettings, default_settings
from hgru_gym.errors import InputError, require, require_choice
from hgru_gym.model.frozen import Replay
from hgru_gym.runs import DEMO_RUN, Run

# A forked child inherits OpenMP's thread pool without its threads, and would hang in it.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))


class OptionError(InputError, TypeError):
    """An unknown keyword, or a render mode that Stable-Baselines3 tries and then does without."""


@dataclass(frozen=True)
class EnvOptions:
    run: Path
    settings: EnvSettings
    split: str = "agent"
    model: str = "environment"
    observation: str = "all"
    device: str = "cpu"
    render_mode: str | None = None

    @classmethod
    def parse(cls, run: str | Path | None = None, **options: Any) -> "EnvOptions":
        own = [field.name for field in fields(cls) if field.name != "settings"]
        shared = [field.name for field in fields(EnvSettings)]
        if unknown := sorted(set(options) - {*own, *shared}):
            raise OptionError(f"Unknown option {unknown[0]!r}: use {', '.join(own + shared)}.")
        chosen = {name: options.pop(name) for name in shared if name in options}
        settings = replace(default_settings(chosen.get("strategy", "noise")), **chosen)
        path = Run(run or os.environ.get("HGRU_GYM_RUN") or DEMO_RUN).path
        return cls(path, settings, **options)

    def __post_init__(self) -> None:
        require_choice("split", self.split, ("agent", "valid", "test"))
        require_choice("model", self.model, ("environment", "hgru4rec"))
        require_choice("observation", self.observation, ("all", "features"))
        require(
            self.model == "environment" or self.split == "test",
            f"hgru4rec was trained on the {self.split} sessions: use it with split='test'.",
        )
        require(
            self.observation == "all" or self.settings.strategy == "memory",
            "Only the memory strategy has features: leave `observation` out.",
        )
        if self.render_mode not in (None, "ansi"):
            raise OptionError(f"Unknown render_mode {self.render_mode!r}: use 'ansi' or None.")

    def replay(self) -> Replay:
        run, name = Run(self.run), f"models/{self.model}"
        run.require(name)
        # The file's identity is in the key, so a run that is made again is loaded again.
        status = run.file(name).stat()
        identity = (status.st_ino, status.st_mtime_ns, run.manifest.get("log"))
        return _shared_replay(self.run, self.model, resolve_device(self.device), identity)

    def pool(self) -> Pool:
        return _shared_pool(self.replay(), self.split, self.settings)

    def slices(self, hidden_size: int) -> dict[str, slice]:
        slices = observation_slices(self.settings, hidden_size)
        if self.observation == "features":
            return {"features": slice(0, slices["features"].stop - slices["features"].start)}
        return slices


@lru_cache(maxsize=3)
def _shared_replay(path: Path, model: str, device: torch.device, identity: tuple) -> Replay:
    run = Run(path)
    return Replay(run.load_model(model, device), run.log)


_shared_pool = lru_cache(maxsize=3)(Pool.of)
