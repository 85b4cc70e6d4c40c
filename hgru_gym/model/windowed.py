"""Backbones that read a window of a user's latest events, as transformers do."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from hgru_gym.data.log import Log, chunks, offsets, ranges
from hgru_gym.model.backbone import Backbone, require_shape

_CALL_EVENTS = 1 << 13
_LEAST_WIDTH, _LENGTH_RATIO = 5, 4  # rows share a call if their lengths are within this ratio


class Windowed(Backbone):
    """A backbone that needs only `forward`.

    A user's sessions are read as one line, in windows of `context` events that overlap by half.
    So a state has seen at least half a window, and is the same whatever came after it.
    """

    def forward(self, items: Tensor, opens: Tensor) -> Tensor:
        """The state [rows, T, H] after each of `items` [rows, T], which are padded on the right.
        `opens` [rows, T] is true at the first event of a row or a session."""
        raise NotImplementedError

    def encode(self, log: Log, sessions: np.ndarray) -> tuple[Tensor, Tensor]:
        starts, stops = (log.session_offsets[bound] for bound in log.past(sessions))
        before, lengths = stops - starts, log.session_lengths[sessions]
        skipped = log.session_offsets[sessions] - stops  # of sessions that were still going on
        # The places on the line whose states are asked for: each past's last, then each event.
        each, with_past = np.arange(len(sessions)), np.flatnonzero(before)
        owners = np.concatenate([with_past, np.repeat(each, lengths)])
        places = np.concatenate([before[with_past] - 1, ranges(before, lengths)])
        stride = max(1, self.context // 2)
        begins = ((places - self.context) // stride + 1).clip(min=0) * stride
        # A user's sessions share their windows, but for one that skips some.
        lines = np.where(skipped > 0, -1 - each, starts)[owners]
        keys = lines * (places.max(initial=0) + 1) + begins
        _, one, windows = np.unique(keys, return_index=True, return_inverse=True)
        sizes = np.zeros(len(one), np.int64)
        np.maximum.at(sizes, windows, places - begins + 1)
        read, owner = ranges(begins[one], sizes), np.repeat(owners[one], sizes)
        events = starts[owner] + read + skipped[owner] * (read >= before[owner])
        states, rows = self._read(log, events, sizes)
        rows, first_rows = rows[windows] + places - begins, np.zeros(len(sessions), np.int64)
        first_rows[with_past] = rows[: len(with_past)]
        tensor = partial(torch.as_tensor, device=states.device)
        firsts = states.index_select(0, tensor(first_rows))
        return firsts, states.index_select(0, tensor(rows[len(with_past) :]))

    def _read(self, log: Log, events: np.ndarray, sizes: np.ndarray) -> tuple[Tensor, np.ndarray]:
        """The states of windows that `events` lists end to end, and the row at which each window
        begins. Row 0 is zeros: the state of a user with no past."""
        parts = [self.output_bias.new_zeros(1, self.hidden_size)]
        tensor = partial(torch.as_tensor, device=parts[0].device)
        opens = log.session_offsets[log.session_of_event[events]] == events
        starts, rows, filled = offsets(sizes)[:-1], np.zeros(len(sizes), np.int64), 1
        opens[starts] = True
        widths = sizes.clip(min=min(_LEAST_WIDTH, self.context))
        kinds = np.emath.logn(_LENGTH_RATIO, self.context / widths).astype(int)
        for alike in (np.flatnonzero(kinds == kind) for kind in np.unique(kinds)):
            width = widths[alike].max()
            for part in chunks(np.full(len(alike), width), _CALL_EVENTS):
                windows = alike[part]
                real = np.arange(width) < sizes[windows, None]
                at = (starts[windows, None] + np.arange(width)) * real
                states = self(tensor(log.items[events[at]] * real).long(), tensor(opens[at] & real))
                require_shape("forward", states, (*real.shape, self.hidden_size))
                parts.append(states.flatten(0, 1).to(parts[0].dtype))
                rows[windows] = filled + width * np.arange(len(windows))
                filled += real.size
        return torch.cat(parts), rows
