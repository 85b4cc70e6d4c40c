"""The base classes of a sequence model that takes HGRU4REC's place."""

import inspect
import math
from collections.abc import Mapping
from functools import partial
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from hgru_gym._support.imports import allowed_import
from hgru_gym._support.seeding import seeded_init
from hgru_gym.data.log import Histories, chunks, offsets, ranges
from hgru_gym.errors import InputError, require
from hgru_gym.models.ops import Packing
from hgru_gym.models.settings import ModelSettings


class Backbone(nn.Module):
    """A causal sequence model with an output embedding for each item.

    Item j scores `state @ output_embeddings[j] + output_bias[j]`. A backbone is built as
    `cls(n_items, **init_args)`, and stored as its `state_dict`.

    Examples:
        ```python
        import torch
        from hgru_gym import Backbone, check_backbone

        class LastItem(Backbone):
            def __init__(self, n_items, hidden_size=16):
                super().__init__()
                self.hidden_size = hidden_size
                self.output_embeddings = torch.nn.Parameter(torch.randn(n_items, hidden_size))
                self.output_bias = torch.nn.Parameter(torch.zeros(n_items))

            def encode(self, log, sessions):
                items = torch.as_tensor(log.items[log.events(sessions)]).long()
                before = self.output_bias.new_zeros(len(sessions), self.hidden_size)
                return before, self.output_embeddings[items]

        check_backbone(LastItem(100))
        ```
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

    Examples:
        ```python
        import torch
        from hgru_gym import Recurrent, check_backbone

        class MovingAverage(Recurrent):
            def __init__(self, n_items, hidden_size=16):
                super().__init__()
                self.hidden_size = hidden_size
                self.output_embeddings = torch.nn.Parameter(torch.randn(n_items, hidden_size))
                self.output_bias = torch.nn.Parameter(torch.zeros(n_items))

            def step(self, items, state, user):
                return (state + self.output_embeddings[items]) / 2

            def end_session(self, state, user):
                return 0.2 * state + 0.8 * user

            def start_session(self, user):
                return user

        check_backbone(MovingAverage(100))
        ```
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
        packing = Packing(lengths)
        events = packing.positions(offsets(lengths))
        packed = torch.as_tensor(items[events], device=first.device).long()
        user = user[packing.order]
        states = [first[packing.order]]
        for step in packed.split(packing.batch_sizes.tolist()):
            states.append(self.step(step, states[-1][: len(step)], user[: len(step)]))
        return torch.cat(states[1:])[events.argsort()]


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


_FORWARD_EVENTS = 1 << 13  # the most events, with padding, in one call of `forward`
_MIN_WIDTH = 5
_BUCKET_RATIO = 4  # windows share a call if their lengths are within this ratio


class Windowed(Backbone):
    """A backbone that needs only `forward`, over a window of a user's latest events.

    A user's sessions are read as one sequence, in windows of `context` events that overlap by
    half. So a state has seen at least half a window, and does not depend on what came after it.

    Examples:
        ```python
        import torch
        from hgru_gym import Windowed, check_backbone

        class Lstm(Windowed):
            def __init__(self, n_items, hidden_size=16):
                super().__init__()
                self.hidden_size = hidden_size
                self.output_embeddings = torch.nn.Parameter(torch.randn(n_items, hidden_size))
                self.output_bias = torch.nn.Parameter(torch.zeros(n_items))
                self.lstm = torch.nn.LSTM(hidden_size, hidden_size, batch_first=True)

            def forward(self, items, opens):
                return self.lstm(self.output_embeddings[items])[0]

        check_backbone(Lstm(100))
        ```
    """

    def forward(self, items: Tensor, opens: Tensor) -> Tensor:
        """Return the state [rows, T, H] after each of `items` [rows, T].

        Rows are padded on the right. `opens` [rows, T] is true at the first event of a row or of
        a session.
        """
        raise NotImplementedError("A Windowed lacks a method: forward.")

    def encode(self, log: Histories, sessions: np.ndarray) -> tuple[Tensor, Tensor]:
        # A session's sequence is its user's past, followed by its own events. In the log, a gap
        # lies between the two if an earlier session had not yet ended.
        past_starts, past_stops = (log.session_offsets[bound] for bound in log.past(sessions))
        past_lengths = past_stops - past_starts
        gaps = log.session_offsets[sessions] - past_stops
        lengths = log.session_lengths[sessions]

        # The states that are wanted: those at the end of each past, and then those of each event.
        numbers = np.arange(len(sessions))
        with_past = np.flatnonzero(past_lengths)
        owners = np.concatenate([with_past, numbers.repeat(lengths)])
        positions = np.concatenate([past_lengths[with_past] - 1, ranges(past_lengths, lengths)])

        # Each is read from one window. A user's sessions share windows, unless there is a gap.
        stride = max(1, self.context // 2)
        begins = ((positions - self.context) // stride + 1).clip(min=0) * stride
        sequences = np.where(gaps, -1 - numbers, past_starts)[owners]
        keys = sequences * (positions.max(initial=0) + 1) + begins
        _, examples, windows = np.unique(keys, return_index=True, return_inverse=True)
        columns = positions - begins
        sizes = np.zeros_like(examples)
        np.maximum.at(sizes, windows, columns + 1)

        read = ranges(begins[examples], sizes)
        reader = owners[examples].repeat(sizes)
        events = past_starts[reader] + read + gaps[reader] * (read >= past_lengths[reader])
        states, window_rows = self._encode_windows(log, events, sizes)

        past_rows, event_rows = np.split(window_rows[windows] + columns, [len(with_past)])
        first_rows = np.zeros_like(numbers)
        first_rows[with_past] = past_rows
        tensor = partial(torch.as_tensor, device=states.device)
        first_states = states.index_select(0, tensor(first_rows))
        return first_states, states.index_select(0, tensor(event_rows))

    def _encode_windows(
        self, log: Histories, events: np.ndarray, sizes: np.ndarray
    ) -> tuple[Tensor, np.ndarray]:
        """Return the states of the concatenated windows `events`, and each window's first row.

        Row 0 is zeros, which is the state of a user with no past.
        """
        zeros = self.output_bias.new_zeros(1, self.hidden_size)
        tensor = partial(torch.as_tensor, device=zeros.device)
        starts = offsets(sizes)[:-1]
        opens = log.session_offsets[log.session_of_event[events]] == events
        opens[starts] = True
        widths = sizes.clip(min=min(_MIN_WIDTH, self.context))
        buckets = np.emath.logn(_BUCKET_RATIO, self.context / widths).astype(int)
        parts = [zeros]
        window_rows = np.zeros_like(sizes)
        n_rows = 1
        for bucket in np.unique(buckets):
            members = np.flatnonzero(buckets == bucket)
            width = widths[members].max()
            for part in chunks(np.full_like(members, width), _FORWARD_EVENTS):
                windows = members[part]
                mask = np.arange(width) < sizes[windows, None]
                indices = (starts[windows, None] + np.arange(width)) * mask
                items = tensor(log.items[events[indices]] * mask).long()
                states = self(items, tensor(opens[indices] & mask))
                require_shape("forward", states, (*mask.shape, self.hidden_size))
                parts.append(states.flatten(0, 1).to(zeros))
                window_rows[windows] = n_rows + width * np.arange(len(windows))
                n_rows += mask.size
        return torch.cat(parts), window_rows
