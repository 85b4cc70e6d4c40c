"""Backbones that read a window of a user's latest events, as transformers do."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from hgru_gym.data.log import Histories, chunks, offsets, ranges
from hgru_gym.model.backbone import Backbone, require_shape

_FORWARD_EVENTS = 1 << 13  # the most events, with padding, in one call of `forward`
_MIN_WIDTH = 5
_BUCKET_RATIO = 4  # windows share a call if their lengths are within this ratio


class Windowed(Backbone):
    """A backbone that needs only `forward`, over a window of a user's latest events.

    A user's sessions are read as one sequence, in windows of `context` events that overlap by
    half. So a state has seen at least half a window, and does not depend on what came after it.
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
