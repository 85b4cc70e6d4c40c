"""Controls: policies with the agent's actions, fitted without reinforcement learning."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from hgru_gym._support.seeding import seeded_init
from hgru_gym.agents.ddpg import descend
from hgru_gym.agents.learners import rate_factor
from hgru_gym.agents.networks import Actor, ConstantActor, make_actor
from hgru_gym.agents.settings import AgentSettings
from hgru_gym.envs.observations import actor_inputs, sample_inputs
from hgru_gym.envs.replay import Replay
from hgru_gym.envs.settings import EnvSettings

_STEPS, _BATCH = 700, 384
_CONSTANT_RATE, _ACTOR_RATE = 0.05, 0.002


def random_actor(replay: Replay, settings: AgentSettings, seed: int) -> Callable[[Tensor], Tensor]:
    """Return an actor whose actions are uniform over the action space."""
    size = replay.action_size
    generator = torch.Generator(replay.model.device).manual_seed(seed)
    return lambda inputs: inputs.new_empty(len(inputs), size).uniform_(-1, 1, generator=generator)


def constant_actor(replay: Replay, settings: AgentSettings, seed: int) -> Actor:
    """Return an actor that takes the best single action."""
    actor = ConstantActor(replay.action_size)
    return _backpropagate(actor, replay, _CONSTANT_RATE, seed)


def backprop_actor(replay: Replay, settings: AgentSettings, seed: int) -> Actor:
    """Return the agent's actor, trained with the exact gradient from the best constant action."""
    with seeded_init(seed):
        actor = make_actor(settings, replay.model.hidden_size)
    actor.offset.data.copy_(constant_actor(replay, settings, seed).offset.detach())
    return _backpropagate(actor, replay, _ACTOR_RATE * rate_factor(len(replay.decisions())), seed)


def _backpropagate(actor: Actor, replay: Replay, rate: float, seed: int) -> Actor:
    """Fit by the cross-entropy of the item after each decision, through the frozen model."""
    device, decisions = replay.model.device, replay.decisions()
    actor.to(device).fit_encoding(sample_inputs(decisions))
    generator = torch.Generator(device).manual_seed(seed)
    optimizer = torch.optim.Adam(actor.parameters(), rate)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, _STEPS)
    for _ in range(_STEPS):
        rows = torch.randint(len(decisions), (_BATCH,), generator=generator, device=device)
        sessions = decisions.take(rows)
        action = actor(actor_inputs(sessions))
        descend(replay.strategy.cross_entropy(sessions, action).mean(), optimizer)
        schedule.step()
    return actor


CONTROLS: dict[str, Callable[[Replay, AgentSettings, int], Callable[[Tensor], Tensor]]] = {
    "random": random_actor,
    "constant": constant_actor,
    "backprop": backprop_actor,
    "blend": constant_actor,
}
CONTROL_NAMES = tuple(CONTROLS)


def control_settings(name: str, agent: AgentSettings) -> AgentSettings:
    """Return the settings under which a control acts, which are mostly the `agent`'s.

    The blend is a fixed sum of the signals. The ranker's controls weigh the signals too, because a
    constant action under `slate` would only favour some places in the list of candidates.
    """
    if name == "blend":
        return AgentSettings(EnvSettings("boost"))
    if agent.env.action_strategy.scores_each_candidate:
        return replace(agent, env=replace(agent.env, strategy="boost", signals=None))
    return agent
