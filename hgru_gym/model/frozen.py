"""A trained backbone, and what follows from its weights."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from hgru_gym.data.log import Log
from hgru_gym.model.backbone import Backbone, Recurrent, backbone_class
from hgru_gym.model.rule_tables import RuleTables
from hgru_gym.model.settings import ModelSettings
from hgru_gym.ranking import Catalogue

Derived = TypeVar("Derived")
_DIRECTION_GAIN = 3  # how far a direction raises its item's score
_RIDGE = 0.05  # of the embeddings' mean variance


class FrozenModel:
    """Weights that no longer change, the rules of the sessions that they were trained on, and
    what follows from the weights alone."""

    split = "environment"  # the sessions that it was fitted on

    def __init__(self, network: Backbone, rules: RuleTables | None = None) -> None:
        self.network = self._held(network)
        self.device, self.hidden_size = network.output_bias.device, network.hidden_size
        self.n_items = len(network.output_bias)  # it knows none of a log's later items
        self._derived: dict[tuple, Any] = {}
        self.rules = rules and RuleTables(*(table.to(self.device) for table in rules))

    def _held(self, network: Backbone) -> Backbone:
        return network.requires_grad_(False).eval()

    @classmethod
    def from_state(
        cls, state: Mapping[str, np.ndarray], settings: ModelSettings, device: str | torch.device
    ) -> "FrozenModel":
        tensors = {key: torch.from_numpy(value) for key, value in state.items()}
        rules = RuleTables(*(tensors.pop(f"rules.{name}") for name in RuleTables._fields))
        network = backbone_class(settings).restore(len(rules.after_items), settings, tensors)
        return cls(network.to(device), rules)

    def state(self) -> dict[str, Tensor]:
        assert self.rules is not None
        rules = {f"rules.{name}": table for name, table in self.rules._asdict().items()}
        return self.network.state_dict() | rules

    @cached_property
    def catalogue(self) -> Catalogue:
        return Catalogue(self.network.output_embeddings, self.network.output_bias)

    @cached_property
    def directions(self) -> Tensor:
        """[items, H] The change of state that raises an item's score and, in the
        least-squares sense, moves the others' little. Likely rivals count for more."""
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
        """`make(self, log)`, made once."""
        if (make, log) not in self._derived:
            self._derived[make, log] = make(self, log)
        return self._derived[make, log]

    def predicted(self, states: Tensor, users: Tensor) -> Tensor:
        """The states that the next sessions would start from. With no user state, `states`."""
        if not isinstance(self.network, Recurrent):
            return states
        return self.network.start_session(self.network.end_session(states, users))

    def all_scores(self, states: Tensor, n_items: int) -> Tensor:
        """[rows, n_items], with minus infinity for the items that it does not know."""
        scores = self.catalogue.scores(states)
        return torch.nn.functional.pad(scores, (0, n_items - self.n_items), value=-torch.inf)

    def zeros(self, *shape: int) -> Tensor:
        return self.network.output_bias.new_zeros(shape)

    def tensor(self, values: np.ndarray) -> Tensor:
        return torch.as_tensor(values, device=self.device)


class Borrowed(FrozenModel):
    """For a `Trace` of a network that is left as it is, in its mode and with its gradients."""

    def _held(self, network: Backbone) -> Backbone:
        return network
