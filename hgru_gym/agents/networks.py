"""The critic and the actors. Every actor starts within 0.02 of the neutral action."""

from functools import partial

import torch
from torch import Tensor, nn

from hgru_gym.agents.settings import AgentSettings

_CLOSED_GATE = -4  # its sigmoid is under 0.02
_LEAST_SPREAD = 0.05  # or a feature that hardly varies in the sample would explode outside it
_Linear = partial(nn.Linear, dtype=torch.float32)  # whatever the host program's default is


def mlp(inputs: int, width: int, outputs: int) -> nn.Sequential:
    """Return an MLP with two hidden layers."""
    return nn.Sequential(
        _Linear(inputs, width),
        nn.ReLU(inplace=True),
        _Linear(width, width),
        nn.ReLU(inplace=True),
        _Linear(width, outputs),
    )


def _constant_output(layer: nn.Module, value: float) -> None:
    assert isinstance(layer, nn.Linear)
    nn.init.zeros_(layer.weight)
    nn.init.constant_(layer.bias, value)


class Critic(nn.Module):
    """Q(observation, action) [rows, twins]: a ReLU MLP with a linear output, or TD3's two."""

    def __init__(self, inputs: int, actions: int, settings: AgentSettings) -> None:
        super().__init__()
        self.twins = nn.ModuleList(
            mlp(inputs + actions, settings.critic_width, 1)
            for _ in range(1 + settings.twin_critics)
        )

    def forward(self, encoded: Tensor, action: Tensor) -> Tensor:
        joined = torch.cat([encoded, action], 1)
        return torch.cat([twin(joined) for twin in self.twins], 1)


class Actor(nn.Module):
    """Maps `actor_inputs` to actions, as `act(encode(inputs))`.

    `encode` has no learned weights, so the replay buffer stores its result for the critic too.
    """

    inputs: int
    outputs: int

    @property
    def offset(self) -> Tensor:
        """The output bias. While it alone learns, the action is the same for every input."""
        return list(self.parameters())[-1]

    @property
    def is_constant(self) -> bool:
        """Whether its action is the same for every input."""
        return not any(weight.any() for weight in list(self.parameters())[-2:-1])

    def fit_encoding(self, inputs: Tensor) -> None:
        """Adapt `encode` to a sample of inputs."""

    def encode(self, inputs: Tensor) -> Tensor:
        """Return the inputs as the networks read them."""
        return inputs

    def act(self, encoded: Tensor) -> Tensor:
        """Return the actions for encoded inputs."""
        raise NotImplementedError

    def forward(self, inputs: Tensor) -> Tensor:
        return self.act(self.encode(inputs))


class FeatureActor(Actor):
    """Acts on the standardised features alone, so it fits any model's basis."""

    mean: Tensor
    spread: Tensor

    def __init__(self, inputs: int, width: int, outputs: int) -> None:
        super().__init__()
        self.inputs = inputs
        self.outputs = outputs
        self.register_buffer("mean", torch.zeros(inputs, dtype=torch.float32))
        self.register_buffer("spread", torch.ones_like(self.mean))
        self.layers = mlp(inputs, width, outputs)
        _constant_output(self.layers[-1], 0)

    def fit_encoding(self, inputs: Tensor) -> None:
        self.mean.copy_(inputs.mean(0))
        self.spread.copy_(inputs.std(0, correction=0).clamp(min=_LEAST_SPREAD))

    def encode(self, inputs: Tensor) -> Tensor:
        return (inputs - self.mean) / self.spread

    def act(self, encoded: Tensor) -> Tensor:
        return self.layers(encoded).tanh()


class GatedActor(Actor):
    """The thesis's actor, Eqs 4.3 to 4.8. An ablated gate is always open."""

    def __init__(self, hidden_size: int, settings: AgentSettings) -> None:
        super().__init__()
        self.inputs = 3 * hidden_size + 1
        self.outputs = settings.env.action_strategy.action_size(hidden_size)
        self.ablate = settings.ablate
        self.gates = settings.env.action_strategy.one_sided
        self.gate_sess = _Linear(hidden_size + 1, settings.actor_width)
        self.gate_init = _Linear(hidden_size + 1, settings.actor_width)
        self.candidate = _Linear(hidden_size + 1, settings.actor_width)
        self.output = _Linear(2 * settings.actor_width, self.outputs)
        _constant_output(self.output, _CLOSED_GATE if self.gates else 0)
        if self.ablate in ("gate_sess", "gate_init"):
            delattr(self, self.ablate)

    def act(self, encoded: Tensor) -> Tensor:
        init, predicted, session, log_step = encoded.split((self.inputs - 1) // 3, dim=1)
        if self.ablate == "log_step":
            log_step = torch.zeros_like(log_step)
        candidate = self.candidate(torch.cat([predicted, log_step], 1)).tanh()
        gated = [
            candidate
            if self.ablate == name
            else getattr(self, name)(torch.cat([state, log_step], 1)).sigmoid() * candidate
            for name, state in (("gate_sess", session), ("gate_init", init))
        ]
        output = self.output(torch.cat(gated, 1))
        return output.sigmoid() if self.gates else output.tanh()


class ConstantActor(Actor):
    """One learnt action, whatever it sees."""

    def __init__(self, outputs: int) -> None:
        super().__init__()
        self.raw = nn.Parameter(torch.zeros(outputs, dtype=torch.float32))

    def act(self, encoded: Tensor) -> Tensor:
        return self.raw.tanh().expand(len(encoded), -1)


def make_actor(settings: AgentSettings, hidden_size: int) -> Actor:
    """Return a new actor for the env's strategy."""
    strategy = settings.env.action_strategy
    if strategy.features:
        outputs = strategy.action_size(hidden_size)
        return FeatureActor(len(strategy.features), settings.actor_width, outputs)
    return GatedActor(hidden_size, settings)
