"""Ranks on `test` for every method of a run. Each is stored, so that it is computed once."""

from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hgru_gym.agent.controls import CONTROL_NAMES, CONTROLS
from hgru_gym.agent.stored import StoredAgent, served_model
from hgru_gym.baselines.blend import TERMS, blend_ranks, fit_blend
from hgru_gym.envs.replay.core import Core
from hgru_gym.envs.replay.episodes import Pool, cores
from hgru_gym.envs.replay.rollout import actor_policy, rollout
from hgru_gym.envs.settings import EnvSettings
from hgru_gym.evaluation.results import base_of
from hgru_gym.model.frozen import Replay
from hgru_gym.ranking import CUTOFF
from hgru_gym.runs import Run
from lightning_modules.baseline_search import CHEAP, TUNED, run_baseline

OPTIONAL_METHODS = (*CONTROL_NAMES, "gru4rec", *TUNED)


class Scorer:
    """Scores methods one model at a time. `say` is told of each before it starts."""

    def __init__(self, run: Run, device: torch.device, say: Callable[[str], None]) -> None:
        self.run, self.device, self.say = run, device, say
        self.sessions = run.log.sessions("test")
        self._stale: set[str] = set()
        self._replays: dict[str, Replay] = {}

    def networks(self, afresh: bool = False) -> None:
        """Every stored model, alone and under each agent that can act on it.

        With `afresh`, ranks that were stored earlier are not reused.
        """
        run = self.run
        self._stale = set(run.names("ranks") if afresh else ())
        agents = {name: StoredAgent.load(run, name, self.device) for name in run.names("agents")}
        for model in run.names("models"):
            if model == "gru4rec-environment":
                continue
            for name, agent in agents.items():
                env = agent.settings.env
                actors: dict[str, Callable[[Tensor], Tensor]] = {}
                transfers = env.strategy == "memory"
                if model == "environment" or (model == "hgru4rec" and transfers):
                    actors[f"{model}+{name}"] = agent
                if model == "environment" and not transfers:
                    actors[f"{model}+{name}-last"] = agent.last
                for method in filter(self._needs, actors):
                    self._policy(method, name, env, actors[method])
            if self._needs(model):
                self._store(model, self._replay(model).ranks(self.sessions), [f"models/{model}"])
            self._replays.clear()
        self._stale.clear()

    def control(self, name: str, seed: int) -> None:
        """Fitted as the agent is, on `agent` against `environment`, and scored where it serves."""
        model = served_model(self.run)
        method = f"{model}+{name}"
        if not self._needs(method):
            return
        if name in CONTROLS:
            settings = self._agent.settings
            actor = CONTROLS[name](self._agent_core, settings, seed)
            self._policy(method, "agent", settings.env, actor)
        else:
            weights = fit_blend(self._replay("environment"), self.run.log.sessions("agent"), seed)
            ranks = blend_ranks(self._replay(model), self.sessions, weights)
            chosen = dict(zip(TERMS, weights.tolist(), strict=True))
            self._store(method, ranks, ["models/environment", f"models/{model}"], chosen)

    def baseline(self, name: str, seed: int) -> None:
        if self._needs(name):
            ranks, chosen = run_baseline(name, self.run.log, seed)
            self._store(name, torch.from_numpy(ranks), [], chosen)

    @cached_property
    def _agent(self) -> StoredAgent:
        return StoredAgent.load(self.run, "agent", self.device)

    @cached_property
    def _agent_core(self) -> Core:
        core = Pool.sample(self._replay("environment"), "agent", self._agent.settings.env).core
        assert core is not None
        return core

    def _policy(
        self, method: str, agent: str, env: EnvSettings, actor: Callable[[Tensor], Tensor]
    ) -> None:
        model, policy = base_of(method), actor_policy(actor)
        ranks, neutral = rollout(cores(self._replay(model), self.sessions, env), policy)
        if not self._has(model):
            self._store(model, neutral, [f"models/{model}"])
        self._store(method, ranks, [f"models/{model}", f"agents/{agent}"])

    def _has(self, method: str) -> bool:
        return method not in self._stale and is_current(self.run, method)

    def _needs(self, method: str) -> bool:
        needed = not self._has(method)
        if needed:
            self.say(f"Scoring {method}")
        return needed

    def _replay(self, model: str) -> Replay:
        if model not in self._replays:
            self._replays[model] = Replay(self.run.load_model(model, self.device), self.run.log)
        return self._replays[model]

    def _store(
        self,
        method: str,
        ranks: Tensor,
        sources: list[str],
        chosen: Mapping[str, Any] | None = None,
    ) -> None:
        facts = {"sources": {name: self.run.digest(name) for name in sources}, "chosen": chosen}
        self.run.save(f"ranks/{method}", {"ranks": ranks.clamp(max=CUTOFF + 1).byte()}, facts)
        self._stale.discard(method)


def is_current(run: Run, method: str) -> bool:
    """Whether a method's stored ranks came from the weights that are in the run now."""
    if not run.has(f"ranks/{method}"):
        return False
    sources = run.facts(f"ranks/{method}")["sources"]
    return all(run.has(name) and run.digest(name) == digest for name, digest in sources.items())


def stored_ranks(run: Run) -> dict[str, np.ndarray]:
    """Every current method's ranks: models with their agents first, then controls and baselines."""
    order = ["environment", "hgru4rec", "gru4rec", *CHEAP, *TUNED]

    def place(method: str) -> tuple:
        base, _, policy = method.partition("+")
        rest = (bool(policy), policy in CONTROL_NAMES, method)
        return (order.index(base) if base in order else len(order), *rest)

    methods = sorted(filter(partial(is_current, run), run.names("ranks")), key=place)
    return {name: run.load(f"ranks/{name}")[0]["ranks"].astype(np.int64) for name in methods}
