"""The simulator's keyword arguments, and the simulator as `Rows`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from gymnasium import spaces

from hgru_gym._support.devices import resolve_device
from hgru_gym.data.log import Log
from hgru_gym.envs.faces.options import Options
from hgru_gym.envs.faces.render import heading, names
from hgru_gym.envs.faces.rows import Info, Rows
from hgru_gym.envs.observations import observation_bounds, observation_slices
from hgru_gym.envs.simulator.dynamics import Event, Simulation
from hgru_gym.envs.simulator.settings import SimSettings
from hgru_gym.envs.simulator.world import World, habits_of
from hgru_gym.errors import InputError, require_choice
from hgru_gym.model.trace import Trace
from hgru_gym.runs import Run
from hgru_gym.runs.methods import ENVIRONMENT, FINAL, SECOND_USER
from hgru_gym.signals.table import HIGHEST_FEATURE

_worlds: WeakValueDictionary[tuple, World] = WeakValueDictionary()


@dataclass(frozen=True)
class SimOptions(Options):
    settings: SimSettings
    user: str = FINAL

    @staticmethod
    def default_settings(options: Mapping[str, Any]) -> SimSettings:
        return SimSettings()

    @property
    def models(self) -> tuple[str, ...]:
        return ENVIRONMENT, self.user

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("user", self.user, (FINAL, SECOND_USER))
        if self.user != FINAL and not (run := Run(self.run)).has(f"models/{self.user}"):
            run.require_held_out()
            raise InputError(f"{run} has no second user: train one with `hgru simulate`.")

    def world(self) -> World:
        device, signals = resolve_device(self.device), self.settings.reads_signals
        key = (self.run, self.identity(), device, self.split, signals)
        if (world := _worlds.get(key)) is None:
            run = Run(self.run)
            own, user = (Trace(run.load_model(name, device), run.log) for name in self.models)
            habits, sessions = habits_of(run, self.user, user), run.log.sessions(self.split)
            world = _worlds[key] = World.of(own, user, habits, sessions, signals)
        return world


class SimulatedRows(Rows):
    options: SimOptions
    _episodes: Simulation

    def __init__(self, options: SimOptions, count: int) -> None:
        super().__init__(options, count)
        settings, lister = options.settings, self._episodes.world.lister
        features = settings.acting.feature_count(lister.candidates, settings.reads_signals)
        bounds = [(0.0, HIGHEST_FEATURE)] * features
        low, high = observation_bounds(bounds, lister.model.network, options.observation)
        self.slices = observation_slices(features, lister.model.hidden_size, options.observation)
        self.observation_space = spaces.Box(low, high, dtype=np.float32)
        self.action_space = settings.acting.action_space(lister.candidates)

    def load(self) -> Simulation:
        return Simulation(self.options.world(), self.options.settings, self.count)

    @property
    def log(self) -> Log:
        return self._episodes.world.log

    @property
    def sessions(self) -> np.ndarray:
        return self._episodes.world.sessions

    def advance(self, actions: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, Info]:
        self._last = event = self._episodes.step(actions)
        found = {"slate": event.slate, "target": event.item, "clicked": event.clicked}
        info = self.info() | {name: x.numpy(force=True).copy() for name, x in found.items()}
        info["position"] -= 1
        return event.reward, event.terminated, info

    def observe(self) -> np.ndarray:
        return self._episodes.observe(self.options.observation).numpy(force=True).copy()

    def info(self) -> Info:
        rows = self._episodes
        sessions = self.sessions[rows.position.visits.slot.numpy(force=True)]
        return {
            "user": self.users_of(sessions),
            "session": sessions,
            "position": rows.position.visits.seen.numpy(force=True) + 1,
            "candidates": rows.shortlist.items.numpy(force=True).copy(),
            "slate": np.full((self.count, rows.slate_size), -1),
            "target": np.full(self.count, -1),
            "clicked": np.zeros(self.count, bool),
        }

    def describe(self, row: int, last: Event | None) -> str:
        log, (slot, seen, items) = self.log, (x[row] for x in self._episodes.position.visits)
        so_far = items[: int(seen)].flip(0).tolist()
        taken = so_far.pop() if last else None
        lines = heading(log, self.sessions[int(slot)], f"simulated event {int(seen)}", so_far)
        if last is None or taken is None:
            lines.append(f"  neutral: {names(log, self._episodes.neutral_slate[row].tolist())}")
        else:
            how = "a click" if last.clicked[row] else "not from the slate"
            lines.append(f"  slate:   {names(log, last.slate[row].tolist())}")
            lines.append(f"  took:    {names(log, [taken])} ({how})")
            lines += ["  the session has ended"] * bool(last.terminated[row])
        return "\n".join(lines) + "\n"
