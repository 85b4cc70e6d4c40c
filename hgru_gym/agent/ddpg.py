"""The DDPG update (thesis Algorithm 1), with TD3's three changes as switches."""

import copy
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from hgru_gym.agent.networks import Actor, Critic
from hgru_gym.agent.replay import Transitions
from hgru_gym.agent.settings import AgentSettings

# Takes a loss, and steps one network down its gradient.
Descend = Callable[[Tensor], None]


class Networks(nn.Module):
    """The actor, the critic and the targets that follow them."""

    def __init__(self, actor: Actor, settings: AgentSettings) -> None:
        super().__init__()
        self.actor, self.critic = actor, Critic(actor.inputs, actor.outputs, settings)
        self.target_actor = copy.deepcopy(self.actor).requires_grad_(False)
        self.target_critic = copy.deepcopy(self.critic).requires_grad_(False)
        self.learnt = [*self.actor.parameters(), *self.critic.parameters()]
        self.targets = [*self.target_actor.parameters(), *self.target_critic.parameters()]


def update_critic(
    networks: Networks, settings: AgentSettings, descend: Descend, batch: Transitions, noise: Tensor
) -> Tensor:
    """Fit Q to the one-step return. `noise` is standard normal, in the shape of the actions."""
    target_q_values = batch.reward
    if settings.gamma:
        with torch.no_grad():
            action = networks.target_actor.act(batch.next_observation)
            if settings.target_noise:
                action = (action + (noise * settings.target_noise).clamp(-0.5, 0.5)).clamp(-1, 1)
            next_q_values = networks.target_critic(batch.next_observation, action).amin(1, True)
            target_q_values = batch.reward + settings.gamma * batch.continues * next_q_values
    q_values = networks.critic(batch.observation, batch.action)
    loss = nn.functional.mse_loss(q_values, target_q_values.expand_as(q_values))
    descend(loss)
    return loss.detach()


def update_actor(
    networks: Networks, settings: AgentSettings, descend: Descend, observation: Tensor
) -> Tensor:
    """Climb Q at the actor's own action, then let the targets follow."""
    action = networks.actor.act(observation)
    loss = -networks.critic(observation, action, first_only=True).mean()
    if settings.action_penalty:
        loss = loss + settings.action_penalty / len(action) * action.square().sum()
    descend(loss)
    if settings.gamma:
        with torch.no_grad():
            torch._foreach_lerp_(networks.targets, networks.learnt, settings.tau)  # type: ignore[arg-type]
    return loss.detach()


def descender(
    optimizer: torch.optim.Optimizer, average: Callable[[Sequence[Tensor]], None] | None = None
) -> Descend:
    """Steps `optimizer`. Other networks on a loss's path get no weight gradients computed."""
    parameters = optimizer.param_groups[0]["params"]

    def descend(loss: Tensor) -> None:
        grads = torch.autograd.grad(loss, parameters)
        if average is not None:
            average(grads)
        for parameter, grad in zip(parameters, grads, strict=True):
            parameter.grad = grad
        optimizer.step()

    return descend
