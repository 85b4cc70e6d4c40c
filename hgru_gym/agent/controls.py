"""Policies that use the agent's actions without reinforcement learning."""

from collections.abc import Callable

import torch
from torch import Tensor

from hgru_gym._support.seeding import seeded_init
from hgru_gym.agent.networks import Actor, ConstantActor, make_actor
from hgru_gym.agent.settings import AgentSettings
from hgru_gym.envs.replay.dynamics import Replay
from hgru_gym.model.fitting import minimise

_STEPS, _BATCH = 700, 256


def random_actor(replay: Replay, settings: AgentSettings, seed: int) -> Callable[[Tensor], Tensor]:
    """Uniform over the action space."""
    size = replay.action_size
    generator = torch.Generator(replay.model.device).manual_seed(seed)
    return lambda inputs: inputs.new_empty(len(inputs), size).uniform_(-1, 1, generator=generator)


def constant_actor(replay: Replay, settings: AgentSettings, seed: int) -> Actor:
    """The best single action."""
    actor = ConstantActor(replay.action_size)
    return _backpropagate(actor, replay, 0.05, seed)


def backprop_actor(replay: Replay, settings: AgentSettings, seed: int) -> Actor:
    """The agent's own actor, with the exact gradient in place of a critic's."""
    with seeded_init(seed):
        actor = make_actor(settings, replay.model.hidden_size)
    return _backpropagate(actor, replay, 0.003, seed)


def _backpropagate(actor: Actor, replay: Replay, rate: float, seed: int) -> Actor:
    """Fit by the cross-entropy of the item after each decision, through the frozen model."""
    device, decisions = replay.model.device, replay.decisions()
    actor.to(device).fit_encoding(replay.actor_inputs(decisions))
    generator = torch.Generator(device).manual_seed(seed)

    def loss() -> Tensor:
        rows = torch.randint(len(decisions.slot), (_BATCH,), generator=generator, device=device)
        cursor = decisions.take(rows)
        states = replay.perturb(cursor, actor(replay.actor_inputs(cursor)))
        scores = replay.model.catalogue.scores(states)
        unknown = replay.model.n_items
        targets = replay.next_items(cursor).clamp(max=unknown)
        return torch.nn.functional.cross_entropy(scores, targets, ignore_index=unknown)

    minimise(loss, actor.parameters(), rate, _STEPS)
    return actor


CONTROLS: dict[str, Callable[[Replay, AgentSettings, int], Callable[[Tensor], Tensor]]] = {
    "random": random_actor,
    "constant": constant_actor,
    "backprop": backprop_actor,
}
CONTROL_NAMES = (*CONTROLS, "blend")  # the blend acts on scores, so it has no actor
