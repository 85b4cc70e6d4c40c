"""Finds the agents that a recommender serves by name, and the models that they read."""

from typing import Any

from hgru_gym.agents.stored import StoredAgent, served
from hgru_gym.errors import InputError, require
from hgru_gym.recommender.states import SessionEncoder
from hgru_gym.runs import Run


class NamedAgents:
    """A run's stored agents, each loaded when it is first asked for, and any that were added.

    An agent has `env`, `strategy` and `act`, as a `StoredAgent` and a `PolicyAgent` do.

    Args:
        default: The encoder of the model that the run serves, which is already loaded.
    """

    def __init__(self, run: Run | None, default: SessionEncoder) -> None:
        self.loaded: dict[str, tuple[SessionEncoder, Any]] = {}
        self.default = default
        self._run = run
        self._encoders = {served(run).base: default} if run else {}

    def names(self) -> list[str]:
        """Return the names that `find` takes."""
        return sorted({*self.loaded, *(self._run.names("agents") if self._run else ())})

    def find(self, agent: Any) -> tuple[SessionEncoder, Any]:
        """Return the model's encoder and the agent for a name, or for a `PolicyAgent`."""
        if not isinstance(agent, str):
            require(
                hasattr(agent, "act") and hasattr(agent, "model"),
                "agent is True, False, an agent's name or a `hgru_gym.PolicyAgent`.",
            )
            return self._encoder(agent.model), agent
        if agent not in self.loaded:
            if self._run is None or agent not in self.names():
                raise InputError(f"There is no agent {agent!r:.60}: choose from {self.names()}.")
            stored = StoredAgent.load(self._run, agent, self.default.model.device)
            self.loaded[agent] = self._encoder(served(self._run, agent).base), stored
        return self.loaded[agent]

    def _encoder(self, model: str) -> SessionEncoder:
        if self._run and model not in self._encoders:
            loaded = self._run.load_model(model, self.default.model.device)
            self._encoders[model] = SessionEncoder(loaded)
        return self._encoders.get(model, self.default)
