"""What the rest of the library needs from a sequence model."""

import inspect
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Self

import numpy as np
import torch
from torch import Tensor, nn

from hgru_gym._support.imports import allowed_import
from hgru_gym._support.seeding import seeded_init
from hgru_gym.data.log import Log, offsets
from hgru_gym.errors import InputError, require
from hgru_gym.model.settings import ModelSettings

if TYPE_CHECKING:
    from hgru_gym.model.training.base import Training


class Backbone(nn.Module):
    """Causal states and an item table: item j scores `state @ output_embeddings[j] + bias[j]`.

    It is built as `cls(n_items, **init_args)`, and stored as its `state_dict`.
    """

    hidden_size: int
    output_embeddings: Tensor  # [items, H]
    output_bias: Tensor  # [items]
    state_bound: float = math.inf  # no value of a state lies further from zero
    capturable: bool = False  # no call waits for the device, so a CUDA graph can hold it
    context: int = 64  # training cuts a user's events into pieces of at most this many
    step_events: int = 1024  # about how many events a training step takes
    settings: ModelSettings  # set as it is built, and stored with the weights

    def encode(self, log: Log, sessions: np.ndarray) -> tuple[Tensor, Tensor]:
        """The state before each session [sessions, H], and after each event [events, H].

        A state may depend on the sessions of `log.past(sessions)`, and on its own so far. `log`
        has no times, and only items that the model knows, so a session may be empty.
        """
        raise NotImplementedError

    def make_optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 2e-3)

    @classmethod
    def training_scheme(cls) -> "type[Training]":
        from hgru_gym.model.training.pieces import PieceTraining  # which runs backbones

        return PieceTraining

    @classmethod
    def build(cls, n_items: int, settings: ModelSettings, seed: int) -> Self:
        arguments = settings.init_args
        try:
            inspect.signature(cls).bind(n_items, **arguments)
        except TypeError as error:
            raise InputError(
                f"{settings.class_path}(n_items, **init_args) cannot be called ({error}): "
                "give init_args that its constructor takes after the number of items."
            ) from None
        with seeded_init(seed):
            network = cls(n_items, **arguments)
        network.settings = settings
        # The constructor followed the host program's default dtype.
        return network if torch.get_default_dtype() == torch.float32 else network.float()

    @classmethod
    def restore(cls, n_items: int, settings: ModelSettings, weights: Mapping[str, Tensor]) -> Self:
        network = cls.build(n_items, settings, 0)
        try:
            network.load_state_dict(weights)
        except RuntimeError as error:
            raise InputError(
                f"The weights do not fit {settings.class_path}: use the code and the "
                f"init_args that they were trained with. {' '.join(str(error).split())}"
            ) from None
        return network


class Recurrent(Backbone):
    """A backbone with a session state and a user state, which `Trace` steps in place of
    `encode`. Only such a one can carry a perturbed state on."""

    def step(self, items: Tensor, state: Tensor, user: Tensor) -> Tensor:
        """The states [rows, H] after one more event in each row."""
        raise NotImplementedError

    def end_session(self, state: Tensor, user: Tensor) -> Tensor:
        """The user state after a session that ends in `state`."""
        raise NotImplementedError

    def start_session(self, user: Tensor) -> Tensor:
        """The first state of a session that is not the user's first."""
        raise NotImplementedError

    def run_sessions(
        self, items: np.ndarray, lengths: np.ndarray, first: Tensor, user: Tensor
    ) -> Tensor:
        """The state [events, H] after each of `items`, which are sessions laid end to end."""
        order = np.argsort(-lengths, kind="stable")
        starts, state, user = offsets(lengths)[order], first[order], user[order]
        places, states = [], []
        for position in range(lengths.max()):
            rows = np.count_nonzero(lengths > position)
            places.append(starts[:rows] + position)
            now = torch.as_tensor(items[places[-1]], device=first.device).long()
            states.append(state := self.step(now, state[:rows], user[:rows]))
        return torch.cat(states)[np.argsort(np.concatenate(places))]


def backbone_class(settings: ModelSettings) -> type[Backbone]:
    path = settings.class_path
    kind = allowed_import(path)
    require(
        isinstance(kind, type) and issubclass(kind, Backbone),
        f"{path} is no backbone: subclass hgru_gym.Windowed, Recurrent or Backbone.",
    )
    return kind


def require_shape(name: str, value: object, shape: tuple[int, ...]) -> None:
    """Check what a backbone's attribute or method of this `name` gave."""
    found = tuple(value.shape) if isinstance(value, Tensor) else type(value).__name__
    if found != shape:
        raise InputError(f"The backbone's {name} gave {found}: give a tensor of shape {shape}.")
