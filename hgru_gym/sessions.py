"""Sessions in progress, as replay, simulation and serving all follow them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hgru_gym.data.log import Histories, Log, Split, offsets, ranges
from hgru_gym.models.backbone import Recurrent
from hgru_gym.models.trace import Trace

# A session that starts while more of the user's sessions are open starts unperturbed.
_MAX_OPEN_SESSIONS = 15


class SessionSource:
    """The sessions that the rows of a `SessionBatch` start from, with their users' histories.

    Args:
        trace: The model's states over the histories that hold `sessions`.
        sessions: Indices into those histories. A *slot* is a position in this array.
        read: Computes a strategy's inputs, by name, for a batch.
        log: The run's log, if the histories come from requests and not from that log.
        times: The time in each session, which then stands still. By default it is the log's.
        state_cache: A place to keep the states of earlier sessions, if they are read often.
    """

    def __init__(
        self,
        trace: Trace,
        sessions: np.ndarray,
        read: Callable[["SessionBatch"], dict[str, Tensor]],
        log: Log | None = None,
        times: np.ndarray | None = None,
        state_cache: dict[int, Tensor] | None = None,
    ) -> None:
        self.trace = trace
        self.model = trace.model
        self.histories: Histories = trace.log
        self.sessions = sessions
        self.read = read
        self.log: Log = log or trace.log
        self.times = times
        self.state_cache = state_cache
        self.first_states, self.user_states = trace.starts(sessions)
        self.lengths = self.model.tensor(self.histories.session_lengths[sessions])

    @cached_property
    def first_rows(self) -> Tensor:
        """Each session's first row, in a table that lists every prefix of every session."""
        return (self.lengths + 1).cumsum(0) - self.lengths - 1

    @cached_property
    def next_items(self) -> Tensor:
        """The item that follows each row of that table, or -1 after a session's last."""
        log = self.histories
        ends = log.session_lengths[self.sessions].cumsum()
        return self.model.tensor(np.insert(log.items[log.events(self.sessions)], ends, -1))

    @cached_property
    def history_sizes(self) -> Tensor:
        """[slots, 2] The number of sessions in each session's history, and their mean length."""
        firsts, stops = self.histories.past(self.sessions)
        events = self.histories.session_offsets[stops] - self.histories.session_offsets[firsts]
        counts = stops - firsts
        return self.model.tensor(np.column_stack([counts, events / np.maximum(counts, 1)])).float()

    @cached_property
    def crowd_log(self) -> Log:
        """The log in which other users' events may be read.

        Under the `last-session` split, test events can be earlier than the ones that an agent
        learns from, so they are hidden from every other split.
        """
        log = self.log
        if log.is_forward or log is not self.histories:
            return log
        return log if Split.TEST in log.session_splits[self.sessions] else log.without_test

    def at_end(self) -> "SessionBatch":
        """Return every session after all of its events."""
        slots = torch.arange(len(self.sessions), device=self.model.device)
        log, starts = self.histories, (self.first_states, self.user_states)
        items, lengths = log.items[log.events(self.sessions)], log.session_lengths[self.sessions]
        states = self.trace.states_of(self.sessions, items, lengths, starts)
        return SessionBatch(self, slots, self.lengths, self.last_states(starts[0], states, lengths))

    def last_states(self, first: Tensor, states: Tensor, lengths: np.ndarray) -> Tensor:
        """Return the last of each session's `states`, or its `first` state if it is empty."""
        rows = np.where(lengths, len(first) + lengths.cumsum() - 1, np.arange(len(first)))
        return torch.cat([first, states]).index_select(0, self.model.tensor(rows))

    def lookup(self, batch: "SessionBatch", name: str) -> Tensor | None:
        """Return one of the strategy's inputs for `batch`, or None if it has no such input."""
        return batch.inputs.get(name)

    def locate(self, batch: "SessionBatch", name: str) -> tuple[Tensor, Tensor]:
        """Return a table that holds an input and the rows of `batch` in it, without a copy."""
        return batch.inputs[name], torch.arange(len(batch), device=batch.slot.device)

    def past_states(self, sessions: np.ndarray) -> Tensor:
        """Return the state after each event of some of the histories' `sessions`."""
        if (cache := self.state_cache) is None:
            return self.trace.states(sessions)
        missing = sessions[[session not in cache for session in sessions.tolist()]]
        states = self.trace.states(missing)
        parts = states.split(self.histories.session_lengths[missing].tolist())
        for session, part in zip(missing.tolist(), parts, strict=False):
            cache[session] = part.clone()
        return torch.cat([states[:0], *(cache[session] for session in sessions.tolist())])

    def logged_user_states(self, slot: Tensor) -> Tensor:
        """Return the unperturbed `SessionBatch.users` of some slots."""
        return self.trace.user_states[self._earlier_sessions[slot]]

    @cached_property
    def num_open(self) -> Tensor:
        """How many of the user's earlier sessions are still open as each session starts."""
        counts = self.histories.session_numbers - self.histories.past_counts
        return self.model.tensor(counts[self.sessions])

    @cached_property
    def _earlier_sessions(self) -> Tensor:
        numbers = self.histories.session_numbers
        # The depth is the whole log's, so that it stays the same from one replay to the next.
        depth = min(int((numbers - self.histories.past_counts).max()), _MAX_OPEN_SESSIONS) + 1
        lags = np.minimum(np.arange(depth), numbers[self.sessions, None])
        return self.model.tensor(self.trace.rows(self.sessions[:, None] - lags))


@dataclass(frozen=True, eq=False)
class SessionBatch:
    """Sessions in progress, one in each row. A batch never changes: its methods return new ones.

    `batch[name]` is one of the strategy's inputs, such as `features`.

    Attributes:
        source: The sessions that the rows started from.
        slot: [rows] Each row's session, as an index into `source.sessions`.
        length: [rows] The number of events so far.
        state: [rows, H] The model's session state, with any perturbation that was carried.
        users: [rows, depth, H] If episodes span sessions, the user state before this session,
            before the previous one, and so on.
        items: [rows, width] The items taken so far, padded with -1. It is None if the rows follow
            their sessions in `source`.
        slates: [rows, steps, slate size] The latest slates shown, newest first, padded with -1.
        misses: [rows] How many slates in a row have lacked the item that the user took next.
        unclicked: [rows] How many slates in a row the simulated user has not clicked. This also
            counts one whose item they overlooked and then found alone, which no server can see.
        hidden: The simulated user's private state, which no observation reads.
    """

    source: SessionSource
    slot: Tensor
    length: Tensor
    state: Tensor
    users: Tensor | None = None
    items: Tensor | None = None
    slates: Tensor | None = None
    misses: Tensor | None = None
    unclicked: Tensor | None = None
    hidden: Tensor | None = None

    def __len__(self) -> int:
        return len(self.slot)

    def __getitem__(self, name: str) -> Tensor:
        if (values := self.get(name)) is None:
            raise KeyError(name)
        return values

    def get(self, name: str) -> Tensor | None:
        """Return the strategy's input of this name, or None if it has none."""
        return self.source.lookup(self, name)

    @cached_property
    def inputs(self) -> dict[str, Tensor]:
        """The strategy's inputs, computed for these rows."""
        return self.source.read(self)

    def with_inputs(self, inputs: dict[str, Tensor]) -> "SessionBatch":
        """Return the same sessions with another strategy's inputs. A replay would ignore them."""
        batch = replace(self)
        vars(batch)["inputs"] = inputs
        return batch

    @cached_property
    def row(self) -> Tensor:
        """Each row's index in a table that lists every prefix of the source's sessions."""
        return self.source.first_rows[self.slot] + self.length

    @cached_property
    def sessions(self) -> np.ndarray:
        """Each row's session, as an index into the source's histories."""
        return self.source.sessions[self.slot.numpy(force=True)]

    @cached_property
    def starts(self) -> tuple[Tensor, Tensor]:
        """Each session's initial state, and the user state that the session reads."""
        source, network = self.source, self.source.model.network
        first = source.first_states.index_select(0, self.slot)
        logged = source.user_states.index_select(0, self.slot)
        if self.users is None or not isinstance(network, Recurrent):
            return first, logged
        # A session reads the user state from before those sessions that are still open.
        num_open, depth = source.num_open[self.slot, None], self.users.shape[1]
        user = self.users.take_along_dim(num_open[..., None].clamp(max=depth - 1), 1)[:, 0]
        user = user.where(num_open < depth, logged)
        unperturbed = (user == logged).all(1, keepdim=True)
        return first.where(unperturbed, network.start_session(user)), user

    @cached_property
    def current(self) -> tuple[Histories, np.ndarray, np.ndarray]:
        """Histories that hold the items so far, and where each row's items start and stop there."""
        histories, lengths = self.source.histories, self.length.numpy(force=True)
        if self.items is None:
            starts = histories.session_offsets[self.sessions]
        else:
            items, bounds = self.items.numpy(force=True), offsets(lengths)
            users = np.arange(len(bounds))
            histories = Histories(items[items >= 0], bounds, users, histories.n_items)
            starts = bounds[:-1]
        return histories, starts, starts + lengths

    @cached_property
    def times(self) -> np.ndarray:
        """The time of each row's latest event or, if it has none, of its session's start."""
        if self.source.times is not None:
            return self.source.times[self.slot.numpy(force=True)]
        _, starts, stops = self.current
        return self.source.log.times[np.maximum(stops - 1, starts)]

    def latest_items(self, count: int) -> np.ndarray:
        """Return each row's last items [rows, count], newest first and padded with -1."""
        histories, starts, stops = self.current
        return histories.latest_items(starts, stops, count)

    def recent_items(self, count: int) -> Tensor:
        """Return `latest_items` as a tensor, without waiting for the device."""
        places = self.length[:, None] - torch.arange(1, count + 1, device=self.slot.device)
        if self.items is None:
            first_rows = self.source.first_rows[self.slot, None]
            items = self.source.next_items[first_rows + places.clamp(min=0)]
        else:
            items = self.items.gather(1, places.clamp(min=0))
        return items.masked_fill_(places < 0, -1)

    def encode(self) -> tuple[np.ndarray, Tensor]:
        """Return the rows' items end to end, and the unperturbed state after each of them."""
        histories, starts, stops = self.current
        lengths = stops - starts
        items = histories.items[ranges(starts, lengths)]
        return items, self.source.trace.states_of(self.sessions, items, lengths, self.starts)

    def predicted_state(self) -> Tensor:
        """Return the state that each user's next session would start from, if this one ended."""
        network = self.source.model.network
        if not isinstance(network, Recurrent):
            return self.state
        return network.start_session(network.end_session(self.state, self.starts[1]))

    def append(self, items: Tensor) -> "SessionBatch":
        """Return the sessions after one more event each. A row whose item is -1 stays as it is."""
        model, taken = self.source.model, self.items
        if taken is not None:
            columns = torch.arange(taken.shape[1], device=taken.device)
            taken = items[:, None].int().where(columns == self.length[:, None], taken)
        moved = replace(self, length=self.length + (items >= 0), items=taken)
        if isinstance(model.network, Recurrent):
            return replace(moved, state=model.step(items, self.state, self.starts[1]))
        encoded = moved.starts[0], moved.encode()[1], moved.length.numpy(force=True)
        return replace(moved, state=self.source.last_states(*encoded))

    def next_session(self, has_known_items: Tensor) -> "SessionBatch":
        """Return each user's next session, before its first event.

        As in training, only a session that `has_known_items` changes the user state.
        """
        network = self.source.model.network
        assert self.users is not None and isinstance(network, Recurrent)
        before = self.users[:, 0]
        after = network.end_session(self.state, before).where(has_known_items[:, None], before)
        users = torch.cat([after[:, None], self.users[:, :-1]], 1)
        moved = replace(self, slot=self.slot + 1, length=torch.zeros_like(self.slot), users=users)
        return replace(moved, state=moved.starts[0])

    def tensors(self) -> dict[str, Any]:
        """Return the fields that hold a tensor, by name."""
        return {name: value for name in _FIELDS if (value := getattr(self, name)) is not None}

    def take(self, rows: Tensor | slice) -> "SessionBatch":
        """Return some of the rows."""
        if isinstance(rows, Tensor) and rows.dtype != torch.bool:  # this is faster than indexing
            return _combine(lambda values: values.index_select(0, rows), self)
        return _combine(lambda values: values[rows], self)

    def put(self, rows: Tensor, other: "SessionBatch") -> "SessionBatch":
        """Return the batch with the rows of `other` at these indices."""
        return _combine(lambda ours, theirs: ours.index_copy(0, rows, theirs), self, other)

    def where(self, mask: Tensor, other: "SessionBatch") -> "SessionBatch":
        """Return this batch's rows where `mask` is true, and those of `other` elsewhere."""
        return _combine(partial(choose_rows, mask), self, other)

    @staticmethod
    def cat(batches: Sequence["SessionBatch"]) -> "SessionBatch":
        """Return the rows of several batches as one batch."""
        return batches[0] if len(batches) == 1 else _combine(lambda *x: torch.cat(x), *batches)


_FIELDS = [field.name for field in fields(SessionBatch)[1:]]


def choose_rows(mask: Tensor, ours: Tensor, theirs: Tensor) -> Tensor:
    """Return the rows of `ours` where `mask` [rows] is true, and those of `theirs` elsewhere."""
    return ours.where(mask.view(-1, *[1] * (ours.ndim - 1)), theirs)


def _combine(function: Callable[..., Tensor], *batches: SessionBatch) -> SessionBatch:
    """Apply `function` to the matching tensors of `batches`, field by field."""
    combined = {
        name: function(*(getattr(batch, name) for batch in batches))
        for name in batches[0].tensors()
    }
    return SessionBatch(batches[0].source, **combined)
