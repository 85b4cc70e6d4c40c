"""The critic and the actors. All but the ranker start within 0.02 of the neutral action."""

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from hgru_gym._support.products import Linear, linear
from hgru_gym.agents.settings import AgentSettings
from hgru_gym.envs.strategies.rerankers import LOGP_UNIT, Slate, slate_action

_CLOSED_GATE = -4  # its sigmoid is under 0.02
_LEAST_SPREAD = 0.05  # or a feature that hardly varies in the sample would explode outside it
_LEAST_COLUMN_SPREAD = 0.1
_MIN_SECANT = 1e-3


def mlp(inputs: int, width: int, outputs: int) -> nn.Sequential:
    """Return an MLP with two hidden layers."""
    return nn.Sequential(
        Linear(inputs, width),
        nn.ReLU(inplace=True),
        Linear(width, width),
        nn.ReLU(inplace=True),
        Linear(width, outputs),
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
        self.gate_sess = Linear(hidden_size + 1, settings.actor_width)
        self.gate_init = Linear(hidden_size + 1, settings.actor_width)
        self.candidate = Linear(hidden_size + 1, settings.actor_width)
        self.output = Linear(2 * settings.actor_width, self.outputs)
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
    """Takes one learned action, whatever it observes."""

    def __init__(self, outputs: int) -> None:
        super().__init__()
        self.raw = nn.Parameter(torch.zeros(outputs, dtype=torch.float32))

    def act(self, encoded: Tensor) -> Tensor:
        return self.raw.tanh().expand(len(encoded), -1)


class Ranker(Actor):
    """Scores a candidate from its own columns and the session's features, with shared weights.

    Its logit is the sum of a prior, a linear term and an MLP with two hidden layers. The prior is
    the log-probability under the signals' mixture or, with no signals, under the model. The other
    two terms start at zero.

    Attributes:
        mean, scale: The columns' standardisation, and then the features'. An input that never
            varied in training has a scale of zero, since nothing was learned about it.
    """

    mean: Tensor
    scale: Tensor
    prior: Tensor

    def __init__(self, strategy: Slate, width: int) -> None:
        super().__init__()
        self.inputs = len(strategy.features)
        self.outputs = strategy.num_candidates
        columns = list(strategy.columns)
        self.sizes = [len(columns), self.inputs - len(columns) * self.outputs]
        self.register_buffer("mean", torch.zeros(sum(self.sizes), dtype=torch.float32))
        self.register_buffer("scale", torch.ones_like(self.mean))
        self.register_buffer("prior", self.mean.new_zeros(len(columns)))
        self.prior[columns.index("mixture" if strategy.signals else "logp")] = LOGP_UNIT
        self.first = Linear(sum(self.sizes), width)
        self.second = Linear(width, (width + 1) // 2)
        self.output = nn.Parameter(self.mean.new_zeros(self.second.out_features))
        self.skip = nn.Parameter(torch.zeros_like(self.prior))

    @property
    def is_constant(self) -> bool:
        return False

    def fit_encoding(self, inputs: Tensor) -> None:
        columns, features = self.split(inputs)
        candidates = columns.transpose(1, 2).flatten(0, 1)
        samples = (candidates, _LEAST_COLUMN_SPREAD), (features, _LEAST_SPREAD)
        self.mean.copy_(torch.cat([values.mean(0) for values, _ in samples]))
        self.scale.copy_(torch.cat([_inverse_std(*sample) for sample in samples]))

    def split(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the observed columns [rows, columns, candidates] and its session features."""
        columns, features = inputs.split([self.inputs - self.sizes[1], self.sizes[1]], 1)
        return columns.unflatten(1, (self.sizes[0], self.outputs)), features

    def logits(self, columns: Tensor, features: Tensor) -> Tensor:
        """Return the logits [rows, n] of any n candidates, up to a constant in each row."""
        candidates = columns.transpose(1, 2).contiguous()
        weights, offsets, direct = self._first_layer(features)
        hidden = silu(linear(candidates, weights).add_(offsets))
        return silu(self.second(hidden)) @ self.output + candidates @ direct

    def act(self, encoded: Tensor) -> Tensor:
        return slate_action(self.logits(*self.split(encoded)))

    def contributions(self, inputs: Tensor) -> Tensor:
        """Return what each column adds to each candidate's logit [rows, columns, candidates].

        They sum to its lead over a candidate with the mean columns, in the same session. This is
        the rescale rule of DeepLIFT: backpropagation, with secants in place of derivatives.
        """
        columns, features = self.split(inputs)
        weights, offsets, direct = self._first_layer(features)
        mean = self.mean[: self.sizes[0]]
        candidates = columns.transpose(1, 2)
        first = [linear(values, weights) + offsets for values in (candidates, mean)]
        second = [self.second(silu(values)) for values in first]
        slopes = (self.output * _secant(*second)) @ self.second.weight
        slopes = (slopes * _secant(*first)) @ weights + direct
        return (slopes * (candidates - mean)).transpose(1, 2)

    def _first_layer(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the columns' weights, each row's offsets [rows, 1, width], and the linear term.

        The standardisation is folded into the weights, which saves a pass over every candidate.
        """
        weights = self.first.weight * self.scale
        of_columns, of_features = weights.split(self.sizes, 1)
        offsets = linear(features, of_features, self.first.bias - weights @ self.mean)
        return of_columns, offsets[:, None], self.prior + self.skip * self.scale[: self.sizes[0]]


def _inverse_std(values: Tensor, least: float) -> Tensor:
    variance = (values - values.mean(0)).square().mean(0)
    return (values != values[0]).any(0) / variance.sqrt().clamp(min=least)


def _secant(values: Tensor, reference: Tensor) -> Tensor:
    """Return the mean slope of SiLU between `reference` and `values`."""
    step = values - reference
    step = step.where(step.abs() > _MIN_SECANT, _MIN_SECANT)
    return (silu(reference + step) - silu(reference)) / step


def make_actor(settings: AgentSettings, hidden_size: int) -> Actor:
    """Return a new actor for the env's strategy."""
    strategy = settings.env.action_strategy
    if isinstance(strategy, Slate):
        return Ranker(strategy, settings.actor_width)
    if strategy.features:
        outputs = strategy.action_size(hidden_size)
        return FeatureActor(len(strategy.features), settings.actor_width, outputs)
    return GatedActor(hidden_size, settings)
