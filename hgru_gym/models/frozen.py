"""A trained backbone whose weights no longer change."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from hgru_gym.data.log import Log
from hgru_gym.models.backbone import Backbone, Recurrent, backbone_class
from hgru_gym.models.ranking import Catalogue
from hgru_gym.models.rules import RuleTables
from hgru_gym.models.settings import ModelSettings

Derived = TypeVar("Derived")
_DIRECTION_GAIN = 3  # how far a direction raises its item's score
_RIDGE = 0.05  # as a share of the embeddings' mean variance


class FrozenModel:
    """A backbone in eval mode, with the sequential rules of its training sessions.

    Attributes:
        split: The split of the sessions that it was trained on.
        n_items: How many items it knows. They are the first ones of the log's catalogue.
    """

    split = "environment"

    def __init__(self, network: Backbone, rules: RuleTables | None = None) -> None:
        self.network = self._freeze(network)
        self.device = network.output_bias.device
        self.hidden_size = network.hidden_size
        self.n_items = len(network.output_bias)
        self.rules = rules and RuleTables(*(table.to(self.device) for table in rules))
        self._derived: dict[tuple, Any] = {}

    def _freeze(self, network: Backbone) -> Backbone:
        return network.requires_grad_(False).eval()

    @classmethod
    def from_state(
        cls, state: Mapping[str, np.ndarray], settings: ModelSettings, device: str | torch.device
    ) -> "FrozenModel":
        """Rebuild a model from the arrays that `state` returned."""
        tensors = {key: torch.from_numpy(value) for key, value in state.items()}
        rules = RuleTables(*(tensors.pop(f"rules.{name}") for name in RuleTables._fields))
        network = backbone_class(settings).restore(len(rules.after_items), settings, tensors)
        return cls(network.to(device), rules)

    def state(self) -> dict[str, Tensor]:
        """Return the weights and the rules, as a run stores them."""
        assert self.rules is not None
        rules = {f"rules.{name}": table for name, table in self.rules._asdict().items()}
        return self.network.state_dict() | rules

    @cached_property
    def catalogue(self) -> Catalogue:
        """The output layer, which scores and ranks items."""
        return Catalogue(self.network.output_embeddings, self.network.output_bias)

    @cached_property
    def directions(self) -> Tensor:
        """[items, H] For each item, the change of state that raises its score.

        In the least-squares sense, it changes the other items' scores as little as it can. Popular
        items count for more in that sum.
        """
        assert self.rules is not None
        embeddings = self.network.output_embeddings
        weights = (1 + self.rules.before_counts.sum(1, keepdim=True)).sqrt()
        weights /= weights.sum()
        centred = embeddings - weights.T @ embeddings
        covariance = (centred.T @ (weights * centred)).double()
        covariance.diagonal().add_(_RIDGE * covariance.diagonal().mean() + 1e-12)
        directions = centred @ covariance.inverse().float()
        raised = (directions * centred).sum(1, keepdim=True).clamp(min=1e-6)
        return directions.mul_(_DIRECTION_GAIN / raised)

    def derived(self, make: Callable[["FrozenModel", Log], Derived], log: Log) -> Derived:
        """Return `make(self, log)`, which is computed once and then cached."""
        if (make, log) not in self._derived:
            self._derived[make, log] = make(self, log)
        return self._derived[make, log]

    def step(self, items: Tensor, states: Tensor, users: Tensor) -> Tensor:
        """Return a recurrent model's states after `items`. An unknown item, or -1, changes none."""
        assert isinstance(self.network, Recurrent)
        known = items.clamp(0, self.n_items - 1)
        return self.network.step(known, states, users).where((known == items)[:, None], states)

    def all_scores(self, states: Tensor, n_items: int) -> Tensor:
        """Return scores [rows, n_items], with minus infinity for the items it does not know."""
        scores = self.catalogue.scores(states)
        return torch.nn.functional.pad(scores, (0, n_items - self.n_items), value=-torch.inf)

    def zeros(self, *shape: int) -> Tensor:
        """Return zeros with the model's dtype, on its device."""
        return self.network.output_bias.new_zeros(shape)

    def empty(self, *shape: int) -> Tensor:
        """Return an uninitialised tensor with the model's dtype, on its device."""
        return self.network.output_bias.new_empty(shape)

    def tensor(self, values: np.ndarray) -> Tensor:
        """Return an array as a tensor on the model's device."""
        return torch.from_numpy(values).to(self.device)


class Borrowed(FrozenModel):
    """Lets a `Trace` run a network that is being trained, in its own mode and with gradients."""

    def _freeze(self, network: Backbone) -> Backbone:
        return network
