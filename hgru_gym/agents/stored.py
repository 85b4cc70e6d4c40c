"""A trained agent in a run folder."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from hgru_gym._support.seeding import seeded_init
from hgru_gym.agents.networks import Actor, make_actor
from hgru_gym.agents.settings import AgentSettings
from hgru_gym.envs.observations import actor_inputs
from hgru_gym.errors import require
from hgru_gym.runs import Run
from hgru_gym.runs.methods import AGENT, ENVIRONMENT, FINAL, Method
from hgru_gym.runs.settings import parse_settings
from hgru_gym.sessions import SessionBatch


@dataclass(frozen=True)
class StoredAgent:
    """An actor's checkpoints. Calling it acts with `best`.

    `best` is the checkpoint that validated best, or None if none beat the neutral policy.
    """

    settings: AgentSettings
    best: Actor | None
    last: Actor

    def __call__(self, inputs: Tensor) -> Tensor:
        if self.best is None:
            return inputs.new_zeros(len(inputs), self.last.outputs)
        return self.best(inputs)

    def act(self, sessions: SessionBatch) -> Tensor:
        """Return its actions, or zero where its training env would have had no decision due."""
        earlier = sessions.source.histories.past_counts[sessions.sessions]
        due = self.settings.env.is_due(sessions.length.numpy(force=True), earlier)
        return self(actor_inputs(sessions)) * sessions.source.model.tensor(due[:, None])

    def save(self, run: Run, name: str, metadata: Mapping[str, Any]) -> None:
        """Store it in the run as `agents/NAME`."""
        actors = torch.nn.ModuleDict(
            {"last": self.last} | ({"best": self.best} if self.best else {})
        )
        own: dict[str, Any] = {"settings": asdict(self.settings), "neutral": self.best is None}
        own["constant"] = self.best is not None and self.best.is_constant
        own["environment"] = run.digest("models/environment")
        run.save(f"agents/{name}", actors.state_dict(), {**metadata, **own})

    @classmethod
    def load(cls, run: Run, name: str, device: str | torch.device) -> "StoredAgent":
        """Load the run's `agents/NAME`."""
        arrays, metadata = run.load(f"agents/{name}")
        require(
            metadata["environment"] == run.digest("models/environment"),
            f"{run.file(f'agents/{name}')} was trained against another environment model: delete "
            "it, and train the agent again.",
        )
        settings = parse_settings(AgentSettings, metadata["settings"])
        names = ["last"] if metadata["neutral"] else ["last", "best"]
        with seeded_init(0):
            actors = {key: make_actor(settings, run.hidden_size) for key in names}
        together = torch.nn.ModuleDict(actors).requires_grad_(False)
        together.load_state_dict({key: torch.from_numpy(value) for key, value in arrays.items()})
        together.to(device)
        return cls(settings, actors.get("best"), actors["last"])


def models_for(run: Run, agent: str) -> list[str]:
    """Return the run's models that an agent can act on. The last is the one to serve."""
    if run.has(f"agents/{agent}"):
        settings = parse_settings(AgentSettings, run.metadata(f"agents/{agent}")["settings"])
        if not settings.env.action_strategy.features:  # it reads states, in `environment`'s basis
            return [ENVIRONMENT]
    return [ENVIRONMENT, FINAL] if run.has(f"models/{FINAL}") else [ENVIRONMENT]


def served(run: Run, agent: str = AGENT) -> Method:
    """Return the method that serves an agent: the model alone, if the run lacks that agent."""
    return Method(models_for(run, agent)[-1], agent if run.has(f"agents/{agent}") else "")
