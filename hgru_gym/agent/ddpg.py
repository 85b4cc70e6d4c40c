"""The DDPG update (thesis Algorithm 1), with TD3's three changes as switches."""

import copy
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from hgru_gym.agent.critic import Critic
from hgru_gym.agent.networks import Actor
from hgru_gym.agent.replay import Transitions
from hgru_gym.agent.settings import AgentSettings

# Takes a gradient for each weight of one network, and steps it.
Descend = Callable[[list[Tensor]], None]
_ADAM_STATE = ("exp_avg", "exp_avg_sq", "step")
_ADAM_OPTIONS = ("lr", "eps", "weight_decay", "amsgrad", "maximize", "fused", "capturable")


class Networks(nn.Module):
    """The actor, the critic and the targets that follow them."""

    def __init__(self, actor: Actor, settings: AgentSettings) -> None:
        super().__init__()
        self.actor, self.critic = actor, Critic(actor.inputs, actor.outputs, settings)
        self.target_actor = copy.deepcopy(self.actor).requires_grad_(False)
        self.target_critic = copy.deepcopy(self.critic)
        self.actor_weights = list(self.actor.parameters())
        self.learnt = [*self.actor_weights, *self.critic.parameters()]
        self.targets = [*self.target_actor.parameters(), *self.target_critic.parameters()]


def update_critic(
    networks: Networks, settings: AgentSettings, descend: Descend, batch: Transitions, noise: Tensor
) -> Tensor:
    """Fit Q to the one-step return. `noise` is standard normal, in the shape of the actions."""
    returns = batch.reward
    if settings.gamma:
        action = networks.target_actor.act(batch.next_observation)
        if settings.target_noise:
            action = (action + (noise * settings.target_noise).clamp(-0.5, 0.5)).clamp(-1, 1)
        next_values = networks.target_critic(batch.next_observation, action).amin(1, True)
        returns = returns.addcmul(batch.continues, next_values, value=settings.gamma)
    loss, grads = networks.critic.fit(batch.observation, batch.action, returns)
    descend(grads)
    return loss


def update_actor(
    networks: Networks, settings: AgentSettings, descend: Descend, observation: Tensor
) -> Tensor:
    """Climb Q at the actor's own action, less a penalty on its size; let the targets follow."""
    action, penalty = networks.actor.act(observation), settings.action_penalty
    with torch.no_grad():
        values, slope = networks.critic.slope(observation, action)
        loss = -values.mean()
        if penalty:
            loss.add_(action.square().sum(), alpha=penalty / len(action))
            slope.sub_(action, alpha=2 * penalty)
        descend(list(torch.autograd.grad(action, networks.actor_weights, slope.div_(-len(action)))))
        if settings.gamma:
            torch._foreach_lerp_(networks.targets, networks.learnt, settings.tau)  # type: ignore[arg-type]
    return loss


def descender(
    optimizer: torch.optim.Optimizer, average: Callable[[Sequence[Tensor]], None] | None = None
) -> Descend:
    """Steps a fused Adam, with the gradients that `average` leaves."""
    weights = optimizer.param_groups[0]["params"]

    @torch.no_grad()
    def descend(grads: list[Tensor]) -> None:
        if average is not None:
            average(grads)
        if not optimizer.state:
            for weight, grad in zip(weights, grads, strict=True):
                weight.grad = grad
            optimizer.step()
            optimizer.zero_grad()
            return
        # Once `step` has made the state, its checks and hooks cost more than the sums.
        group, states = optimizer.param_groups[0], [optimizer.state[one] for one in weights]
        means, squares, steps = ([state[key] for state in states] for key in _ADAM_STATE)
        options = {key: group[key] for key in _ADAM_OPTIONS}
        beta1, beta2 = group["betas"]
        adam(weights, grads, means, squares, [], steps, beta1=beta1, beta2=beta2, **options)

    return descend
