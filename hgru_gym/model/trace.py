"""A frozen model's states over a log."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from hgru_gym._support.devices import batch_size
from hgru_gym.data.log import Log, chunks, offsets
from hgru_gym.model.backbone import Recurrent
from hgru_gym.model.frozen import FrozenModel
from hgru_gym.ranking import CUTOFF, require_finite

CHUNK_EVENTS = 1 << 14


def bare_log(items: np.ndarray, sessions: np.ndarray, users: np.ndarray, n_items: int) -> Log:
    """All that a backbone is shown: items, and the offsets of sessions and users. Times and ids
    could not be given in service, and an event's outcome lies in its future."""
    blank = np.zeros(len(sessions) - 1)
    return Log(items, sessions, users, blank, blank, [], [""] * n_items)


class Trace:
    """The unperturbed states of a log's sessions. Each user is run once, when first needed.

    An item that the model does not know leaves the state as it is, and so does a session of them.
    """

    def __init__(self, model: FrozenModel, log: Log) -> None:
        self.model, self.log = model, log
        self.everyone = log  # where other users' events are read
        self._chunk = batch_size(CHUNK_EVENTS, model.device)
        self.user_states = model.network.output_bias.new_empty(
            len(log.session_users), model.hidden_size
        )
        self.user_states[model.tensor(log.user_offsets[:-1])] = 0
        self.known = np.zeros(log.n_users, np.int64)  # the user's last session with a known state

    def starts(self, sessions: np.ndarray) -> tuple[Tensor, Tensor]:
        """The first session state and the user state [sessions, H] of each session."""
        network = self.model.network
        if not isinstance(network, Recurrent):
            parts = chunks(self.log.session_lengths[sessions], self._chunk)
            states = [network.encode(self.shown, sessions[part])[0] for part in parts]
            return (torch.cat([self.user_states[:0], *states]),) * 2
        self._catch_up(network, sessions)
        firsts, stops = self.log.past(sessions)
        users = self.user_states.index_select(0, self.model.tensor(stops))
        has_past = self.model.tensor(self._known_before[stops] > self._known_before[firsts])
        return network.start_session(users) * has_past[:, None], users

    def states(self, sessions: np.ndarray) -> Tensor:
        """The state [events, H] after each event of `sessions`."""
        lengths = self.log.session_lengths[sessions]
        if isinstance(self.model.network, Recurrent):
            self._catch_up(self.model.network, sessions)  # all users together, not chunk by chunk
        parts = [self._run(sessions[part]) for part in chunks(lengths, self._chunk)]
        return torch.cat([self.user_states[:0], *parts])

    def target_states(self, sessions: np.ndarray) -> Tensor:
        """The state [targets, H] from which each target of `sessions` is ranked."""
        last = offsets(self.log.session_lengths[sessions])[1:] - 1
        states = self.states(sessions)
        return states.index_select(0, self.model.tensor(np.delete(np.arange(len(states)), last)))

    def ranks(self, sessions: np.ndarray) -> Tensor:
        """The frozen model's rank of each target of `sessions`."""
        require_finite(self.model.network.output_embeddings)
        ranks = [self.model.tensor(np.zeros(0, np.int64))]
        for part in chunks(self.log.session_lengths[sessions], 16 * CHUNK_EVENTS):
            targets = self.model.tensor(self.log.items[self.log.targets(sessions[part])]).long()
            states = self.target_states(sessions[part])
            require_finite(states)
            ranks.append(self.model.catalogue.rank(states, targets))
        return torch.cat(ranks)

    def opening_ranks(self, sessions: np.ndarray, cutoff: int = CUTOFF) -> Tensor:
        """The frozen model's rank of each session's first item."""
        items = self.model.tensor(self.log.items[self.log.session_offsets[sessions]]).long()
        return self.model.catalogue.rank(self.starts(sessions)[0], items, cutoff)

    def _run(self, sessions: np.ndarray) -> Tensor:
        log, network, tensor = self.log, self.model.network, self.model.tensor
        items, lengths = log.items[log.events(sessions)], log.session_lengths[sessions]
        known = items < self.model.n_items
        bounds = offsets(known)[offsets(lengths)]
        if not isinstance(network, Recurrent):
            first, states = network.encode(self.shown, sessions)
        else:
            first, user = self.starts(sessions)
            some = np.flatnonzero(np.diff(bounds))
            starts = [first, user]
            if len(some) < len(sessions):
                starts = [one[tensor(some)] for one in starts]
            states = (
                network.run_sessions(items[known], np.diff(bounds)[some], *starts)
                if len(some)
                else first[:0]
            )
        if known.all():
            return states
        # Each event takes the row of the latest known event, or else its session's first state.
        rows, owners = np.cumsum(known), np.repeat(np.arange(len(lengths)), lengths)
        rows = np.where(rows > bounds[owners], len(lengths) + rows - 1, owners)
        return torch.cat([first, states]).index_select(0, tensor(rows))

    @cached_property
    def shown(self) -> Log:
        """What a backbone is given of the log."""
        log, n_items = self.log, self.model.n_items
        items = log.items[log.items < n_items]
        shown = bare_log(items, self._known_before, log.user_offsets, n_items)
        shown.past_counts[:] = log.past_counts
        return shown

    @cached_property
    def _known_before(self) -> np.ndarray:
        """How many events of known items come before each session."""
        return offsets(self.log.items < self.model.n_items)[self.log.session_offsets]

    def _catch_up(self, network: Recurrent, sessions: np.ndarray) -> None:
        """Run, one session of every lagging user at a time, all that precedes `sessions`."""
        log = self.log
        users, numbers = log.session_users[sessions], log.session_numbers[sessions]
        while (lagging := numbers > self.known[users]).any():
            users, numbers = users[lagging], numbers[lagging]
            distinct = np.unique(users)
            due = log.user_offsets[distinct] + self.known[distinct]
            for part in chunks(log.session_lengths[due], self._chunk):
                rows = self.model.tensor(due[part])
                ends = self.model.tensor(offsets(log.session_lengths[due[part]])[1:] - 1)
                before = self.user_states[rows]
                after = network.end_session(self._run(due[part])[ends], before)
                any_known = self._known_before[due[part] + 1] > self._known_before[due[part]]
                self.user_states[rows + 1] = after.where(
                    self.model.tensor(any_known)[:, None], before
                )
            self.known[distinct] += 1
