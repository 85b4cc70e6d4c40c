"""A trained agent in a run folder."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from hgru_gym._support.seeding import seeded_init
from hgru_gym.agents.networks import Actor, Ranker, make_actor
from hgru_gym.agents.settings import AgentSettings
from hgru_gym.envs.observations import actor_inputs
from hgru_gym.envs.settings import EnvSettings
from hgru_gym.envs.strategies import Reranker, Strategy
from hgru_gym.envs.strategies.residual import BaseRanker, Residual
from hgru_gym.errors import require
from hgru_gym.runs import Run
from hgru_gym.runs.methods import AGENT, ENVIRONMENT, FINAL, Method
from hgru_gym.runs.settings import parse_settings
from hgru_gym.sessions import SessionBatch


@dataclass(frozen=True)
class StoredAgent:
    """An actor's checkpoints. Calling it acts with `best`.

    `best` is the checkpoint that validated best, or None if none beat the zero action. A residual
    agent holds its own copy of the `base` agent whose scores it adds to.
    """

    settings: AgentSettings
    best: Actor | None
    last: Actor
    base: "StoredAgent | None" = None

    @property
    def env(self) -> EnvSettings:
        """The settings of the env that it was trained in."""
        return self.settings.env

    @cached_property
    def strategy(self) -> Strategy:
        """The strategy that it acts through."""
        if self.base is None:
            return self.env.action_strategy
        assert isinstance(self.base.strategy, Reranker)
        return Residual(base=BaseRanker(self.base.strategy, self.base.logits))

    def __call__(self, inputs: Tensor) -> Tensor:
        if self.best is None:
            return inputs.new_zeros(len(inputs), self.last.outputs)
        return self.best(inputs)

    def act(self, sessions: SessionBatch) -> Tensor:
        """Return its actions, or zero where its training env would have had no decision due."""
        return self(actor_inputs(sessions)) * self.env.is_due(sessions)

    def logits(self, sessions: SessionBatch) -> Tensor:
        """Return its scores of the candidates [rows, candidates], as log-probabilities would be."""
        assert isinstance(self.strategy, Reranker)
        return self.strategy.scored_candidates(sessions, self.act(sessions)[:, None])[1][:, 0]

    def explain(self, sessions: SessionBatch, item: int) -> dict[str, float]:
        """For one session, return what it adds to the score of `item`, part by part."""
        action = self.act(sessions)
        if not isinstance(self.best, Ranker):
            return self.strategy.explain(sessions, action, item)
        is_scored = (sessions["candidates"][0] == item) & action.any()
        parts = (self.best.contributions(actor_inputs(sessions))[0] * is_scored).sum(1)
        named = zip(self.strategy.meanings, parts.tolist(), strict=True)
        return {name: part for name, part in named if name != "logp"}  # that is the model's own

    def save(self, run: Run, name: str, metadata: Mapping[str, Any]) -> None:
        """Store it in the run as `agents/NAME`."""
        own = self._description() | {"environment": run.digest("models/environment")}
        own["constant"] = self.best is not None and self.best.is_constant
        run.save(f"agents/{name}", self._networks().state_dict(), {**metadata, **own})

    @classmethod
    def load(cls, run: Run, name: str, device: str | torch.device) -> "StoredAgent":
        """Load the run's `agents/NAME`."""
        arrays, metadata = run.load(f"agents/{name}")
        require(
            metadata["environment"] == run.digest("models/environment"),
            f"{run.file(f'agents/{name}')} was trained against another environment model: delete "
            "it, and train the agent again.",
        )
        agent = cls._described(metadata, run.hidden_size)
        networks = agent._networks().requires_grad_(False)
        networks.load_state_dict({key: torch.from_numpy(value) for key, value in arrays.items()})
        networks.to(device)
        return agent

    def _description(self) -> dict[str, Any]:
        own = {"settings": asdict(self.settings), "neutral": self.best is None}
        return own | ({"base": self.base._description()} if self.base else {})

    @classmethod
    def _described(cls, description: Mapping[str, Any], hidden_size: int) -> "StoredAgent":
        """Return an untrained agent of the shape that `_description` gave."""
        settings = parse_settings(AgentSettings, description["settings"])
        with seeded_init(0):
            best, last = (make_actor(settings, hidden_size) for _ in range(2))
        base = cls._described(description["base"], hidden_size) if "base" in description else None
        return cls(settings, None if description["neutral"] else best, last, base)

    def _networks(self) -> torch.nn.ModuleDict:
        base = self.base._networks() if self.base else None
        parts = {"last": self.last, "best": self.best, "base": base}
        return torch.nn.ModuleDict({name: x for name, x in parts.items() if x is not None})


def agent_settings(run: Run, agent: str) -> AgentSettings:
    """Return the settings of one of the run's agents."""
    return parse_settings(AgentSettings, run.metadata(f"agents/{agent}")["settings"])


def replay_agents(run: Run) -> list[str]:
    """Return the names of the agents that were trained in replay, which alone have test ranks."""
    return [name for name in run.names("agents") if not agent_settings(run, name).env.simulated]


def models_for(run: Run, agent: str) -> list[str]:
    """Return the run's models that an agent can act on. The last is the one to serve."""
    if run.has(f"agents/{agent}") and not agent_settings(run, agent).env.action_strategy.features:
        return [ENVIRONMENT]  # it reads states, in that model's basis
    return [ENVIRONMENT, FINAL] if run.has(f"models/{FINAL}") else [ENVIRONMENT]


def served(run: Run, agent: str = AGENT) -> Method:
    """Return the method that serves an agent: the model alone, if the run lacks that agent."""
    return Method(models_for(run, agent)[-1], agent if run.has(f"agents/{agent}") else "")
