"""Strategies that perturb the model's session state."""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from hgru_gym.envs.memory import FEATURES, READS, read_memory
from hgru_gym.envs.strategies.base import Strategy
from hgru_gym.sessions import SessionBatch

STATE_GAIN = 0.75
READ_GAIN = 2.5
_THESIS_DEFAULTS = {
    "reward": "hit",
    "paired": False,
    "carry": True,
    "interval": 5,
    "min_step": 5,
    "min_sessions": 3,
}


class Perturbation(Strategy):
    """A strategy that changes the session state, from which the model then ranks every item."""

    def perturb(self, sessions: SessionBatch, actions: Tensor) -> Tensor:
        """Return the perturbed states [rows, n, H]."""
        raise NotImplementedError

    def next_state(self, sessions: SessionBatch, action: Tensor) -> Tensor:
        return self.perturb(sessions, action[:, None])[:, 0]

    def slates(self, sessions: SessionBatch, actions: Tensor, k: int) -> Tensor:
        states = self.perturb(sessions, actions).flatten(0, 1)
        return sessions.source.model.catalogue.top_k(states, k).view(*actions.shape[:2], k)

    def scores(self, sessions: SessionBatch, action: Tensor) -> Tensor:
        source = sessions.source
        return source.model.all_scores(self.next_state(sessions, action), source.histories.n_items)

    def ranks(self, sessions: SessionBatch, actions: Tensor, cutoff: int) -> Tensor:
        return rank_states(sessions, self.perturb(sessions, actions), cutoff)

    def cross_entropy(self, sessions: SessionBatch, action: Tensor) -> Tensor:
        scores = sessions.source.model.catalogue.scores(self.next_state(sessions, action))
        targets = sessions["targets"].clamp(max=scores.shape[1])
        return cross_entropy(scores, targets, ignore_index=scores.shape[1], reduction="none")


def rank_states(sessions: SessionBatch, states: Tensor, cutoff: int) -> Tensor:
    """In replay, return the next item's rank [rows, n] from each of `states` [rows, n, H]."""
    targets = sessions["targets"][:, None].expand(states.shape[:2])
    ranks = sessions.source.model.catalogue.rank(states.flatten(0, 1), targets.flatten(), cutoff)
    # On an accelerator, another batch shape could change a score's last bit, and with it a rank.
    unperturbed = (states == sessions["states"][:, None]).all(2)
    return sessions["neutral_ranks"][:, None].where(unperturbed, ranks.view_as(targets))


class Noise(Perturbation):
    """Adds the action to the state, within the backbone's bounds (the thesis's Eq 4.1)."""

    defaults = _THESIS_DEFAULTS

    def perturb(self, sessions: SessionBatch, actions: Tensor) -> Tensor:
        bound = sessions.source.model.network.state_bound
        return (sessions.state[:, None] + actions).clamp(-bound, bound)


class Gate(Perturbation):
    """Moves the state towards the next session's initial one (Eq 4.2, with the gate reversed)."""

    defaults = _THESIS_DEFAULTS
    one_sided = True
    needs_recurrent = True

    def perturb(self, sessions: SessionBatch, actions: Tensor) -> Tensor:
        predicted = sessions.predicted_state()[:, None]
        return torch.lerp(sessions.state[:, None], predicted, actions.clamp(min=0))


class Memory(Perturbation):
    """Rescales the state by the action's first component, and adds the reads by the others."""

    defaults = {"min_sessions": 2}
    actions = {"state": "scales the model's own state"} | READS
    features = FEATURES

    def row_floats(self, hidden_size: int) -> int:
        return (len(READS) + 2) * hidden_size

    def read(self, sessions: SessionBatch) -> dict[str, Tensor]:
        return read_memory(sessions)

    def perturb(self, sessions: SessionBatch, actions: Tensor) -> Tensor:
        scaled = (1 + STATE_GAIN * actions[..., :1]) * sessions.state[:, None]
        return torch.add(scaled, torch.bmm(actions[..., 1:], sessions["reads"]), alpha=READ_GAIN)

    def explain(self, sessions: SessionBatch, action: Tensor, item: int) -> dict[str, float]:
        embedding = sessions.source.model.network.output_embeddings[item]
        parts = READ_GAIN * action[0, 1:] * (sessions["reads"][0] @ embedding)
        return dict(zip(READS, parts.tolist(), strict=True))
