"""The critic and its two gradients.

They are written out because at DDPG's sizes autograd's bookkeeping, and its gradient for the
observation, cost a fifth of an update.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from hgru_gym.agent.networks import mlp
from hgru_gym.agent.settings import AgentSettings

_through_relu = torch.ops.aten.threshold_backward.default


class Critic(nn.Module):
    """Q(observation, action) [rows, twins]: a ReLU MLP with a linear output, or TD3's two."""

    def __init__(self, inputs: int, actions: int, settings: AgentSettings) -> None:
        super().__init__()
        twins = 2 if settings.twin_critics else 1
        self.twins = nn.ModuleList(
            mlp(inputs + actions, settings.critic_width, 1) for _ in range(twins)
        )
        self.requires_grad_(False)
        self._weights = [list(twin.parameters()) for twin in self.twins]

    def forward(self, encoded: Tensor, action: Tensor) -> Tensor:
        joined = torch.cat([encoded, action], 1)
        return torch.cat([_Pass(weights, joined).values for weights in self._weights], 1)

    def fit(self, encoded: Tensor, action: Tensor, returns: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The mean squared error against `returns` [rows, 1], and its gradient for each weight."""
        joined, count = torch.cat([encoded, action], 1), len(returns) * len(self._weights)
        errors, grads = [], []
        for weights in self._weights:
            one = _Pass(weights, joined)
            errors.append(one.values - returns)
            layer_grads = one.backward(errors[-1] * (2 / count))
            for grad, inputs in zip(layer_grads, (joined, one.lower, one.upper), strict=True):
                grads += [grad.T @ inputs, grad.sum(0)]
        return torch.cat(errors).square_().mean(), grads

    def slope(self, encoded: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        """The first twin's values [rows, 1], and their gradient [rows, actions] for the action."""
        weights = self._weights[0]
        one = _Pass(weights, torch.cat([encoded, action], 1))
        lower_grad = one.backward(torch.ones_like(one.values))[0]
        return one.values, lower_grad @ weights[0][:, encoded.shape[1] :]


class _Pass:
    """One twin's activations for a batch."""

    def __init__(self, weights: list[nn.Parameter], joined: Tensor) -> None:
        self._weights = weights
        self.lower = linear(joined, weights[0], weights[1]).relu_()
        self.upper = linear(self.lower, weights[2], weights[3]).relu_()
        self.values = linear(self.upper, weights[4], weights[5])

    def backward(self, value_grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The gradient at each layer's output, before its ReLU."""
        upper_grad = _through_relu(value_grad * self._weights[4], self.upper, 0)
        return _through_relu(upper_grad @ self._weights[2], self.lower, 0), upper_grad, value_grad
