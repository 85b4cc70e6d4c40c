"""The hidden states that a frozen model computes over users' sessions."""

from functools import cached_property
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from hgru_gym._support.devices import batch_size
from hgru_gym.data.log import Histories, chunks, offsets
from hgru_gym.models.backbone import Recurrent
from hgru_gym.models.frozen import FrozenModel
from hgru_gym.models.ranking import require_finite

CHUNK_EVENTS = 1 << 14
LogType = TypeVar("LogType", bound=Histories)


class Trace(Generic[LogType]):
    """The unperturbed states of a log's sessions. Each user is encoded once, when first needed.

    An item that the model does not know leaves the session state as it is, and a session of such
    items leaves the user state as it is.

    Attributes:
        user_states: The user state [sessions, H] before each session, in the order of `rows`.
        num_encoded: How many of each user's sessions have gone into `user_states` so far.
    """

    def __init__(self, model: FrozenModel, log: LogType) -> None:
        self.model = model
        self.log = log
        self.user_states = model.empty(len(log.session_users), model.hidden_size)
        self._first_rows = np.full(log.n_users, -1)
        self._num_rows = 0
        self.num_encoded = np.zeros(log.n_users, np.int64)
        self._chunk = batch_size(CHUNK_EVENTS, model.device)

    def rows(self, sessions: np.ndarray) -> np.ndarray:
        """Return the rows of `user_states` that belong to `sessions`.

        Users get their rows on first use, from the front, so that the others take no memory.
        """
        log = self.log
        users = log.session_users[sessions]
        is_new = self._first_rows[users] < 0
        if is_new.any():
            new = np.unique(users[is_new])
            bounds = self._num_rows + offsets(log.user_offsets[new + 1] - log.user_offsets[new])
            self._first_rows[new] = bounds[:-1]
            self._num_rows = bounds[-1]
            self.user_states[self.model.tensor(bounds[:-1])] = 0
        return self._first_rows[users] + log.session_numbers[sessions]

    def starts(self, sessions: np.ndarray) -> tuple[Tensor, Tensor]:
        """Return the initial session state and the user state [sessions, H] of each session."""
        network, tensor = self.model.network, self.model.tensor
        if not isinstance(network, Recurrent):
            parts = chunks(self.log.session_lengths[sessions], self._chunk)
            states = [network.encode(self._known, sessions[part])[0] for part in parts]
            return (torch.cat([self.user_states[:0], *states]),) * 2
        self._encode_users(sessions)
        firsts, stops = self.log.past(sessions)
        users = self.user_states.index_select(0, tensor(self.rows(stops)))
        has_past = tensor(self._known_offsets[stops] > self._known_offsets[firsts])
        return network.start_session(users) * has_past[:, None], users

    def states(self, sessions: np.ndarray) -> Tensor:
        """Return the state [events, H] after each event of `sessions`."""
        self._encode_users(sessions)  # all users together, which is faster than chunk by chunk
        parts = chunks(self.log.session_lengths[sessions], self._chunk)
        return torch.cat([self.user_states[:0], *(self._encode(sessions[part]) for part in parts)])

    def states_of(
        self,
        sessions: np.ndarray,
        items: np.ndarray,
        lengths: np.ndarray,
        starts: tuple[Tensor, Tensor],
    ) -> Tensor:
        """Return the state after each of `items`, as if `sessions` held those and not their own.

        A recurrent model runs from `starts`. Any other reads each user's past again.
        """
        network = self.model.network
        if not isinstance(network, Recurrent):
            other = self.log.continued(*self.log.past(sessions), items, lengths)
            return Trace(self.model, other).states(other.user_offsets[1:] - 1)
        known = items < self.model.n_items
        counts = np.diff(offsets(known)[offsets(lengths)])
        first, user = starts
        if not counts.all():
            first, user = (part[self.model.tensor(counts > 0)] for part in starts)
        states = first[:0]
        if len(first):
            states = network.run_sessions(items[known], counts[counts > 0], first, user)
        return self._fill_unknown(starts[0], states, known, lengths)

    def target_states(self, sessions: np.ndarray) -> Tensor:
        """Return the state [targets, H] from which each target of `sessions` is ranked."""
        last = offsets(self.log.session_lengths[sessions])[1:] - 1
        states = self.states(sessions)
        return states.index_select(0, self.model.tensor(np.delete(np.arange(len(states)), last)))

    def ranks(self, sessions: np.ndarray) -> Tensor:
        """Return the frozen model's rank of each target of `sessions`."""
        require_finite(self.model.network.output_embeddings)
        ranks = [self.model.tensor(np.zeros(0, np.int64))]
        for part in chunks(self.log.session_lengths[sessions], 16 * CHUNK_EVENTS):
            targets = self.model.tensor(self.log.items[self.log.targets(sessions[part])]).long()
            states = self.target_states(sessions[part])
            require_finite(states)
            ranks.append(self.model.catalogue.rank(states, targets))
        return torch.cat(ranks)

    def has_known_items(self, sessions: np.ndarray) -> Tensor:
        """Return whether each session holds an item that the model knows."""
        return self.model.tensor(self._known_offsets[sessions + 1] > self._known_offsets[sessions])

    @cached_property
    def _known_offsets(self) -> np.ndarray:
        """How many events of known items come before each session."""
        return offsets(self.log.items < self.model.n_items)[self.log.session_offsets]

    @cached_property
    def _known(self) -> Histories:
        """The log as a backbone is given it: only the items that the model knows."""
        log, n_items = self.log, self.model.n_items
        items = log.items[log.items < n_items]
        return Histories(items, self._known_offsets, log.user_offsets, n_items, log.past_counts)

    def _encode(self, sessions: np.ndarray) -> Tensor:
        log, network = self.log, self.model.network
        items, lengths = log.items[log.events(sessions)], log.session_lengths[sessions]
        if isinstance(network, Recurrent):
            return self.states_of(sessions, items, lengths, self.starts(sessions))
        first, states = network.encode(self._known, sessions)
        return self._fill_unknown(first, states, items < self.model.n_items, lengths)

    def _fill_unknown(
        self, first: Tensor, states: Tensor, known: np.ndarray, lengths: np.ndarray
    ) -> Tensor:
        """Give each event the state of its session's latest known event, or else the first."""
        if known.all():
            return states
        counts, owners = offsets(known), np.arange(len(lengths)).repeat(lengths)
        has_known = counts[1:] > counts[offsets(lengths)[owners]]
        rows = np.where(has_known, len(lengths) + counts[1:] - 1, owners)
        return torch.cat([first, states]).index_select(0, self.model.tensor(rows))

    def _encode_users(self, sessions: np.ndarray) -> None:
        """Compute the user states up to `sessions`, taking one session of every user at a time."""
        log, network, tensor = self.log, self.model.network, self.model.tensor
        users, numbers = log.session_users[sessions], log.session_numbers[sessions]
        while isinstance(network, Recurrent) and (lags := numbers > self.num_encoded[users]).any():
            users, numbers = users[lags], numbers[lags]
            distinct = np.unique(users)
            due = log.user_offsets[distinct] + self.num_encoded[distinct]
            for part in (due[some] for some in chunks(log.session_lengths[due], self._chunk)):
                last_states = self._encode(part)[tensor(log.session_lengths[part].cumsum() - 1)]
                rows = tensor(self.rows(part))
                before = self.user_states[rows]
                after = network.end_session(last_states, before)
                changed = self.has_known_items(part)[:, None]
                self.user_states[rows + 1] = after.where(changed, before)
            self.num_encoded[distinct] += 1
