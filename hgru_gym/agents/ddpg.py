"""The DDPG update (thesis Algorithm 1), with TD3's three changes as switches."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.optim import Adam, Optimizer

from hgru_gym.agents.experience import Transitions
from hgru_gym.agents.networks import Actor, Critic
from hgru_gym.agents.settings import AgentSettings
from hgru_gym.envs.simulator import summary_size

TARGET_NOISE_CLIP = 0.5


class DDPG(nn.Module):
    """The actor, the critic and their target networks.

    An observation is the actor's encoded inputs and then, in the simulator, a summary of the user
    that only the critic reads (an asymmetric actor-critic). With groups of actions, the critic
    takes no action: it is a value function in the simulator, and is not used in replay.
    """

    def __init__(self, actor: Actor, settings: AgentSettings) -> None:
        super().__init__()
        self.settings = settings
        self.actor = actor
        self.inputs = actor.inputs + summary_size(settings.env)
        is_value = settings.env.simulated and settings.group_size > 1
        self.critic = Critic(self.inputs, 0 if is_value else actor.outputs, settings)
        self._learned: list[Tensor] = list(self.parameters())
        self.target_actor = copy.deepcopy(self.actor).requires_grad_(False)
        self.target_critic = copy.deepcopy(self.critic).requires_grad_(False)
        self._targets: list[Tensor] = [
            *self.target_actor.parameters(),
            *self.target_critic.parameters(),
        ]

    def make_optimizers(self) -> list[Optimizer]:
        """Return the optimizers of the actor and of the critic."""
        rates = {self.actor: self.settings.actor_rate, self.critic: self.settings.critic_rate}
        return [Adam(network.parameters(), rate, fused=True) for network, rate in rates.items()]

    def critic_loss(self, batch: Transitions, generator: torch.Generator | None = None) -> Tensor:
        """Return the mean squared temporal-difference error."""
        returns, settings = batch.reward, self.settings
        if settings.gamma:
            action = self.target_actor.act(batch.next_observation[:, : self.actor.inputs])
            if settings.target_noise:
                noise = torch.empty_like(action).normal_(
                    0, settings.target_noise, generator=generator
                )
                action = (action + noise.clamp(-TARGET_NOISE_CLIP, TARGET_NOISE_CLIP)).clamp(-1, 1)
            target_q_values = self.target_critic(batch.next_observation, action).amin(1, True)
            returns = returns + settings.gamma * batch.continues * target_q_values
        q_values = self.critic(batch.observation, batch.action)
        return nn.functional.mse_loss(q_values, returns.expand_as(q_values))

    def actor_loss(self, observation: Tensor) -> Tensor:
        """Return minus the Q value of the actor's actions, plus the penalty on their size."""
        action = self.actor.act(observation[:, : self.actor.inputs])
        self.critic.requires_grad_(False)  # or `linear` would compute its weights' gradients
        loss = -self.critic(observation, action)[:, 0]
        self.critic.requires_grad_(True)
        if self.settings.action_penalty:
            loss = loss + self.settings.action_penalty * action.square().sum(1)
        return loss.mean()

    @torch.no_grad()
    def move_targets(self) -> None:
        """Move the target networks towards the learned ones (Polyak averaging)."""
        if self.settings.gamma:
            torch._foreach_lerp_(self._targets, self._learned, self.settings.tau)


def descend(loss: Tensor, optimizer: Optimizer, weights: Sequence[Tensor] | None = None) -> Tensor:
    """Take one gradient step on `weights`, or on all of the optimizer's, and return the loss."""
    optimizer.zero_grad()
    loss.backward(inputs=weights or optimizer.param_groups[0]["params"])
    optimizer.step()
    return loss.detach()
