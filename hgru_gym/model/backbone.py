"""The interface that a sequence model implements to take HGRU4REC's place."""

import inspect
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Self

import numpy as np
import torch
from torch import Tensor, nn

from hgru_gym._support.imports import allowed_import
from hgru_gym._support.seeding import seeded_init
from hgru_gym.data.log import Histories, offsets
from hgru_gym.errors import InputError, require
from hgru_gym.model.settings import ModelSettings

if TYPE_CHECKING:
    from hgru_gym.model.training import Training


class Backbone(nn.Module):
    """A causal sequence model with an output embedding for each item.

    Item j scores `state @ output_embeddings[j] + output_bias[j]`. A backbone is built as
    `cls(n_items, **init_args)`, and stored as its `state_dict`.
    """

    hidden_size: int
    output_embeddings: Tensor  # [items, H]
    output_bias: Tensor  # [items]
    state_bound: float = math.inf  # the largest absolute value that a state can hold
    capturable: bool = False  # no call synchronises with the device, so CUDA graphs can be used
    context: int = 64  # training cuts a user's events into pieces of at most this many
    step_events: int = 1024  # about how many events a training step takes
    settings: ModelSettings  # set by `build`, and stored with the weights

    def encode(self, log: Histories, sessions: np.ndarray) -> tuple[Tensor, Tensor]:
        """Return the state before each session [sessions, H], and after each event [events, H].

        A state may depend on the sessions of `log.past(sessions)`, and on its own session so far.
        `log` has no times, and only the items that the model knows, so a session may be empty.
        """
        raise NotImplementedError("A Backbone lacks a method: encode.")

    def make_optimizer(self) -> torch.optim.Optimizer:
        """Return the optimiser that trains this backbone."""
        return torch.optim.AdamW(self.parameters(), 2e-3)

    def item_tables(self) -> dict[str, int]:
        """Return the `state_dict` keys of the tensors that are indexed by item, with that axis.

        Extra rows, such as padding, must come before the items. By default these are the tensors
        that grow when the backbone is built with one more item.
        """
        larger = self.build(len(self.output_bias) + 1, self.settings, 0).state_dict()
        return {
            name: axis
            for name, tensor in self.state_dict().items()
            for axis, size in enumerate(tensor.shape)
            if size != larger[name].shape[axis]
        }

    @classmethod
    def training_scheme(cls) -> "type[Training]":
        """Return the class that makes this backbone's batches and takes its training steps."""
        from hgru_gym.model.training import PieceTraining

        return PieceTraining

    @classmethod
    def build(cls, n_items: int, settings: ModelSettings, seed: int) -> Self:
        """Return a new float32 backbone whose initial weights depend on `seed` alone."""
        try:
            inspect.signature(cls).bind(n_items, **settings.init_args)
        except TypeError as error:
            raise InputError(
                f"{settings.class_path}(n_items, **init_args) cannot be called ({error}): "
                "give init_args that its constructor takes after the number of items."
            ) from None
        with seeded_init(seed):
            network = cls(n_items, **settings.init_args)
        network.settings = settings
        # The constructor followed the host program's default dtype.
        return network if torch.get_default_dtype() == torch.float32 else network.float()

    @classmethod
    def restore(cls, n_items: int, settings: ModelSettings, weights: Mapping[str, Tensor]) -> Self:
        """Return a backbone with stored `weights`."""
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
    """A backbone with a session state and a user state, which is stepped in place of `encode`.

    Only this kind can continue a session from a perturbed state.
    """

    def step(self, items: Tensor, state: Tensor, user: Tensor) -> Tensor:
        """Return the session states [rows, H] after one more item in each row."""
        raise NotImplementedError("A Recurrent lacks a method: step.")

    def end_session(self, state: Tensor, user: Tensor) -> Tensor:
        """Return the user states after sessions that end in `state`."""
        raise NotImplementedError("A Recurrent lacks a method: end_session.")

    def start_session(self, user: Tensor) -> Tensor:
        """Return the initial session states of users who have had a session before."""
        raise NotImplementedError("A Recurrent lacks a method: start_session.")

    def run_sessions(
        self, items: np.ndarray, lengths: np.ndarray, first: Tensor, user: Tensor
    ) -> Tensor:
        """Return the state [events, H] after each of `items`, which are concatenated sessions.

        `first` and `user` [sessions, H] are their initial states. Override this only for speed.
        """
        order = np.argsort(-lengths, kind="stable")
        starts = offsets(lengths)[order]
        state = first[order]
        user = user[order]
        events = []
        states = []
        for position in range(lengths.max()):
            running = np.count_nonzero(lengths > position)
            events.append(starts[:running] + position)
            step_items = torch.as_tensor(items[events[-1]], device=first.device).long()
            state = self.step(step_items, state[:running], user[:running])
            states.append(state)
        return torch.cat(states)[np.concatenate(events).argsort()]


def backbone_class(settings: ModelSettings) -> type[Backbone]:
    """Import and return the class that `settings` name, if the user has allowed that import."""
    cls = allowed_import(settings.class_path)
    require(
        isinstance(cls, type) and issubclass(cls, Backbone),
        f"{settings.class_path} is no backbone: subclass hgru_gym.Windowed, Recurrent or Backbone.",
    )
    return cls


def require_shape(name: str, value: Tensor, shape: tuple[int, ...]) -> None:
    """Raise an `InputError` if the backbone's member `name` gave a tensor of another shape."""
    if value.shape != shape:
        raise InputError(f"The backbone's {name} gave {value.shape}: give the shape {shape}.")
